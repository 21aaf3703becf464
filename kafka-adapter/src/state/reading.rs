//! One pass over a retry topic, for all the partitions of its source that are being restored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use steadfast::Order;
use steadfast::adapter::Epoch;

use super::entry::{Key, Location};
use super::partition::Start;
use super::scan::{self, Restored, Scan};

/// The offsets that partitions of a topic hold.
pub(crate) type Held = BTreeMap<i32, Range<i64>>;

pub(crate) struct Reading<'a> {
    topic: &'a str,
    group: &'a str,
    readers: BTreeMap<i32, Reader<'a>>,
    /// For each log partition to read, where to start and how far it went when it was looked up.
    positions: Held,
    /// The source partitions that need a log partition which did not answer.
    unreachable: Vec<i32>,
}

struct Reader<'a> {
    epoch: Epoch,
    offset: i64,
    home: (i32, i64),
    scan: Scan<'a>,
}

impl<'a> Reading<'a> {
    /// `look_up` asks the cluster what these partitions of the retry topic hold.
    pub fn new<E>(
        (topic, group): (&'a str, &'a str),
        order: Order,
        wanted: &[(Epoch, Start)],
        log_partitions: i32,
        look_up: impl FnOnce(BTreeSet<i32>) -> Result<Held, E>,
    ) -> Result<Self, E> {
        let home = |number| scan::home(number, log_partitions);
        let held = look_up(wanted.iter().map(|(_, start)| home(start.number)).chain([0]).collect())?;
        let (answered, mut unreachable) = (|partition: &i32| held.contains_key(partition), Vec::new());
        let held = |partition| held.get(&partition).cloned().unwrap_or_default();
        let (mut readers, mut positions) = (BTreeMap::new(), Held::new());
        for &(epoch, Start { number, offset, ref notes, .. }) in wanted {
            let starts = scan::starts(number, home(number), &notes.starts, held);
            if !starts.keys().all(answered) {
                unreachable.push(number);
                continue;
            }
            for (&partition, &start) in starts.iter().filter(|&(&partition, &start)| start < held(partition).end) {
                let range = positions.entry(partition).or_insert(start..held(partition).end);
                range.start = range.start.min(start);
            }
            let (home, scan) = ((home(number), held(home(number)).end), Scan::new(topic, number, order, starts));
            readers.insert(number, Reader { epoch, offset, home, scan });
        }
        Ok(Self { topic, group, readers, positions, unreachable })
    }

    /// What to read of each log partition, at least. Read on to the end that it has by then.
    pub fn positions(&self) -> Held {
        self.positions.clone()
    }

    pub fn read(&mut self, at: Location, key: &[u8], value: Option<&[u8]>) {
        if let Some(key) = Key::parse(key, self.topic, self.group)
            && let Some(reader) = self.readers.get_mut(&key.partition)
        {
            reader.scan.read(at, key, value);
        }
    }

    /// The source partitions whose offsets [`Self::finish`] needs.
    pub fn with_entries(&self) -> impl Iterator<Item = i32> {
        self.readers.iter().filter(|(_, reader)| !reader.scan.is_empty()).map(|(&number, _)| number)
    }

    pub fn finish(self, source: &Held) -> impl Iterator<Item = Result<(Epoch, Restored), String>> {
        let read = self.readers.into_iter().map(|(number, Reader { epoch, offset, home, scan })| {
            let held = source.get(&number).cloned().or(scan.is_empty().then_some(0..0));
            Ok((epoch, scan.finish(home, offset, held.ok_or_else(|| no_leader(number))?)?))
        });
        read.chain(self.unreachable.into_iter().map(|number| Err(no_leader(number))))
    }
}

fn no_leader(partition: i32) -> String {
    format!("the entries of partition {partition}, or that partition itself, have no leader; check the brokers")
}
