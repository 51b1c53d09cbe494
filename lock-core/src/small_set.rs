use std::{collections::BTreeSet, mem};

/// An ordered set whose least item needs no allocation. A `BTreeSet` of one item takes about 200
/// bytes, and the engine has sets for each key, most of which have one ticket.
#[derive(Debug)]
pub(crate) struct SmallSet<T> {
    first: Option<T>,
    rest: BTreeSet<T>,
}

impl<T> Default for SmallSet<T> {
    fn default() -> Self {
        Self { first: None, rest: BTreeSet::new() }
    }
}

impl<T: Ord + Copy> SmallSet<T> {
    pub fn insert(&mut self, item: T) {
        match &mut self.first {
            None => self.first = Some(item),
            Some(first) if item == *first => {}
            Some(first) if item < *first => _ = self.rest.insert(mem::replace(first, item)),
            Some(_) => _ = self.rest.insert(item),
        }
    }

    pub fn remove(&mut self, item: T) {
        if self.first == Some(item) {
            self.first = self.rest.pop_first();
        } else {
            self.rest.remove(&item);
        }
    }

    pub fn first(&self) -> Option<T> {
        self.first
    }

    /// The least item that is not below `from`.
    pub fn first_from(&self, from: T) -> Option<T> {
        self.first
            .filter(|&first| first >= from)
            .or_else(|| self.rest.range(from..).next().copied())
    }

    pub fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = T> {
        self.first.into_iter().chain(self.rest.iter().copied())
    }
}

#[test]
fn it_behaves_as_a_plain_set() {
    let (mut set, mut plain) = (SmallSet::default(), BTreeSet::new());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10_000 {
        let (item, from) = (random.u8(..4), random.u8(..5));
        if random.bool() {
            set.insert(item);
            plain.insert(item);
        } else {
            set.remove(item);
            plain.remove(&item);
        }
        assert!(set.iter().eq(plain.iter().copied()) && set.len() == plain.len());
        assert_eq!(set.first_from(from), plain.range(from..).next().copied());
    }
}
