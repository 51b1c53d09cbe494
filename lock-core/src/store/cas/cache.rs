//! What a client remembers between calls. It only saves time, so any of it may be forgotten.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;

use super::{database::Record, store_clock::Reading};

/// About ten thousand idle keys. A key that is forgotten costs one more round trip.
const REMEMBERED_BYTES: usize = 2 << 20;

pub(super) struct Cache<V> {
    pub reading: Option<Reading>,
    pub random: fastrand::Rng,
    /// When `recent` has grown large it becomes `older`, which bounds both.
    recent: HashMap<Arc<str>, Note<V>>,
    older: HashMap<Arc<str>, Note<V>>,
    recent_bytes: usize,
}

/// How the last call on a key ended.
pub(super) enum Note<V> {
    /// It saw or wrote this record.
    Saw(Record<V>),
    /// It was cut short at this time, while backing off.
    Crowded { at: Duration, backoff: Backoff },
}

/// What carries over when a call is cut short.
#[derive(Clone, Copy, Default)]
pub(super) struct Backoff {
    pub window: Duration,
    /// When the present pause began, and how long it is.
    pub pause: Option<(Duration, Duration)>,
}

impl<V> Cache<V> {
    pub fn new(seed: u64) -> Self {
        Self {
            reading: None,
            random: fastrand::Rng::with_seed(seed),
            recent: HashMap::default(),
            older: HashMap::default(),
            recent_bytes: 0,
        }
    }

    pub fn take(&mut self, key: &str) -> Option<Note<V>> {
        self.recent.remove(key).or_else(|| self.older.remove(key))
    }

    pub fn put(&mut self, key: &Arc<str>, note: Note<V>) {
        if self.recent_bytes > REMEMBERED_BYTES {
            self.older = std::mem::take(&mut self.recent);
            self.recent_bytes = 0;
        }
        self.recent_bytes += key.len() + size_of::<(Arc<str>, Note<V>)>();
        if let Note::Saw(record) = &note {
            self.recent_bytes += record.state.len();
        }
        self.recent.insert(key.clone(), note);
    }
}
