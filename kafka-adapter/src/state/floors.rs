use std::collections::BTreeMap;

use super::entry::Location;
use super::notes::Starts;

/// Entries are counted by blocks of this many offsets, so that millions of them need little memory.
const BLOCK: i64 = 256;

/// Where in the retry topic a partition's live entries begin.
pub(super) struct Floors {
    /// The log partition that new entries go to.
    home: i32,
    /// An offset in it that no later write can be below.
    end: i64,
    live: BTreeMap<(i32, i64), u32>,
}

impl Floors {
    pub fn new(home: i32, end: i64) -> Self {
        Self { home, end, live: BTreeMap::new() }
    }

    pub fn end(&self) -> Location {
        Location { log_partition: self.home, offset: self.end }
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub fn wrote(&mut self, at: Location) {
        if at.log_partition == self.home {
            self.end = at.offset.max(0);
        }
    }

    pub fn add(&mut self, at: Location) {
        *self.live.entry((at.log_partition, at.offset / BLOCK)).or_default() += 1;
    }

    pub fn remove(&mut self, at: Location) {
        let block = (at.log_partition, at.offset / BLOCK);
        match self.live.get_mut(&block) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.live.remove(&block)),
        }
    }

    pub fn starts(&self) -> Starts {
        let floor = |partition| {
            let (&(_, block), _) = self.live.range((partition, 0)..=(partition, i64::MAX)).next()?;
            Some((partition, block * BLOCK))
        };
        floor(0).into_iter().chain([floor(self.home).unwrap_or((self.home, self.end))]).collect()
    }
}
