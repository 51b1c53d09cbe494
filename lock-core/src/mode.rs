use serde::Serialize;

/// How a request shares its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(tag = "mode", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// The only holder: a mutex, or the write side of a read-write lock.
    #[default]
    Exclusive,
    /// One of any number of shared holders: the read side of a read-write lock.
    Shared,
    /// Part of a counting semaphore.
    Semaphore {
        /// How many permits this request takes.
        permits: u32,
        /// How many permits the semaphore has.
        size: u32,
    },
}

impl Mode {
    /// A lock is a semaphore too big for its readers to fill, of which a writer takes all.
    const LOCK_CAPACITY: u32 = i32::MAX as u32;

    /// How much of the key's capacity a ticket in this mode takes.
    pub fn weight(self) -> u32 {
        match self {
            Self::Exclusive => Self::LOCK_CAPACITY,
            Self::Shared => 1,
            Self::Semaphore { permits, .. } => permits,
        }
    }

    /// The key's capacity, as a ticket in this mode sees it.
    pub fn capacity(self) -> u32 {
        self.size().unwrap_or(Self::LOCK_CAPACITY)
    }

    /// The mode of a stored ticket.
    pub fn of(weight: u32, capacity: u32) -> Self {
        match (weight, capacity) {
            (Self::LOCK_CAPACITY, Self::LOCK_CAPACITY) => Self::Exclusive,
            (_, Self::LOCK_CAPACITY) => Self::Shared,
            (permits, size) => Self::Semaphore { permits, size },
        }
    }

    pub(crate) fn size(self) -> Option<u32> {
        match self {
            Self::Semaphore { size, .. } => Some(size),
            _ => None,
        }
    }

    pub(crate) fn describe(size: Option<u32>) -> String {
        size.map_or("a lock".to_owned(), |size| format!("a semaphore of size {size}"))
    }
}
