//! One partition, its retry log and the outbox, a step at a time.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use steadfast::Order;
use steadfast::adapter::{Command, Event, Flow, Intake, RetryState};

use super::entry::{self, Key, Location};
use super::notes::Notes;
use super::outbox::{Number, Outbox, RESEND_AFTER};
use super::output::{Purpose, Write};
use super::partition::{Commit, Mode, Partition, Start};
use super::partitions::Partitions;
use super::reading::Reading;
use super::retry_log::RetryLog;
use super::scan::Scan;
use crate::record::{Content, KafkaRecord};

struct Rig {
    partitions: Partitions,
    outbox: Outbox,
    now: Instant,
    records: Vec<Arc<KafkaRecord>>,
}

fn content(offset: i64) -> Content {
    Content { offset, ..Content::default() }
}

fn start(number: i32, offset: i64) -> Start {
    Start { route: Arc::default(), number, offset, notes: Notes::default() }
}

impl Rig {
    /// Owns a partition from the first of `offsets`, reads those, and then finds `entries` in the log.
    fn new(entries: &[Content], offsets: &[i64]) -> Self {
        let mut partitions = Partitions::new(Mode::Log, 0);
        let epoch = partitions.own(start(0, offsets[0]));
        let mut scan = Scan::new("", 0, Order::Key, [(0, 0)].into());
        for (offset, content) in (0..).zip(entries) {
            let key = Key { partition: 0, offset: content.offset, unique: 0 };
            let value = entry::encode(RetryState::default(), content).unwrap();
            scan.read(Location { log_partition: 0, offset }, key, Some(&value));
        }
        for &offset in offsets {
            partitions.read("", 0, content(offset));
        }
        assert_eq!(partitions.output.backlog().0, 0, "nothing runs before the log is read");
        partitions.restore(epoch, scan.finish((0, 100), offsets[0], 0..100).unwrap());
        Self { partitions, outbox: Outbox::default(), now: Instant::now(), records: Vec::new() }
    }

    /// Records 0 and 1 are on their way to the log, as stragglers below record 2. Record 3 is open.
    fn with_two_puts() -> (Self, [(Number, Write); 2]) {
        let mut rig = Self::new(&[], &[0, 1, 2, 3]);
        rig.deliver();
        rig.ack(2);
        rig.partitions.obey(Command::Close, SystemTime::UNIX_EPOCH);
        let puts = [rig.next().unwrap(), rig.next().unwrap()];
        (rig, puts)
    }

    fn deliver(&mut self) -> Vec<String> {
        let output = &mut self.partitions.output;
        output.deliver(
            &mut Flow { intake: Intake::Open, messages: 100, bytes: 100, concurrency: 1 },
            SystemTime::UNIX_EPOCH,
        );
        let describe = |event| match event {
            Event::Found(parked) => format!("entry {}", Location::of_ticket(parked.ticket, 0).offset),
            Event::Delivered(delivery) => {
                self.records.push(Arc::clone(&delivery.record));
                format!("record {}", delivery.record.content.offset)
            }
            other => format!("{other:?}"),
        };
        output.events.drain(..).map(describe).collect()
    }

    fn ack(&mut self, record: usize) {
        self.partitions.obey(Command::Ack(Arc::clone(&self.records[record])), SystemTime::UNIX_EPOCH);
    }

    fn next(&mut self) -> Option<(Number, Write)> {
        self.outbox.next(self.now, &mut self.partitions)
    }

    fn store(&mut self, (number, write): (Number, Write), offset: i64) {
        self.outbox.stored(self.now, number, write, offset, &mut self.partitions);
    }

    fn fail(&mut self, (number, write): (Number, Write)) {
        self.outbox.failed(self.now, number, write);
    }

    fn commit(&self) -> Commit {
        self.partitions.iter().next().unwrap().last_commit()
    }
}

#[test]
fn entries_and_source_records_merge_by_offset() {
    let other_record = Content { payload: Some(vec![1]), ..content(8) };
    let mut rig = Rig::new(&[content(2), content(5), content(6), other_record], &[4, 5, 7, 8]);
    assert_eq!(rig.deliver(), ["entry 0", "record 4", "entry 1", "entry 2", "record 7", "entry 3", "record 8"]);
}

#[test]
fn a_repeat_of_the_last_record_is_dropped_but_another_at_its_offset_is_not() {
    let mut rig = Rig::new(&[], &[4]);
    for timestamp in [1, 1, 2] {
        rig.partitions.read("", 0, Content { timestamp: Some(timestamp), ..content(5) });
    }
    assert_eq!(rig.deliver(), ["record 4", "record 5", "record 5"]);
}

#[test]
fn a_handover_stores_only_what_pins_a_finished_record_and_the_commit_waits_for_that() {
    let (mut rig, [first, second]) = Rig::with_two_puts();
    assert!(rig.next().is_none());
    rig.store(second, 100);
    assert_eq!(rig.commit().offset, 0);
    rig.store(first, 101);
    assert_eq!(rig.commit().offset, 3);
}

#[test]
fn a_successor_is_not_committed_before_the_tombstone() {
    let (mut rig, puts) = Rig::with_two_puts();
    puts.into_iter().zip(100..).for_each(|(put, offset)| rig.store(put, offset));
    rig.ack(0);
    rig.ack(3);
    assert_eq!(rig.commit().offset, 3);
    let tombstone = rig.next().unwrap();
    rig.store(tombstone, 102);
    assert_eq!(rig.commit().offset, 4);
}

#[test]
fn a_failed_put_is_not_repeated_after_its_tombstone() {
    let (mut rig, [first, second]) = Rig::with_two_puts();
    rig.fail(first);
    rig.store(second, 100);
    rig.ack(0);
    let tombstone = rig.next().unwrap();
    rig.store(tombstone, 101);
    rig.now += RESEND_AFTER;
    assert!(rig.next().is_none());
    assert!(rig.partitions.iter().all(Partition::is_flushed));
}

#[test]
fn the_notes_do_not_pass_a_put_that_may_have_been_stored() {
    let (mut rig, [first, second]) = Rig::with_two_puts();
    rig.store(first, -1);
    rig.store(second, 5000);
    assert!(rig.commit().notes.starts[&0] <= 100, "{:?}", rig.commit());
}

#[test]
fn a_tombstone_does_not_overtake_one_that_failed() {
    let (mut rig, puts) = Rig::with_two_puts();
    puts.into_iter().zip(100..).for_each(|(put, offset)| rig.store(put, offset));
    rig.ack(0);
    let tombstone = rig.next().unwrap();
    rig.fail(tombstone);
    rig.ack(1);
    assert!(rig.next().is_none());
    rig.now += RESEND_AFTER;
    for offset in [0, 1] {
        let (_, Write { record, purpose }) = rig.next().unwrap();
        assert!(matches!(purpose, Purpose::Tombstone { .. }) && record.content.offset == offset);
    }
}

#[test]
fn a_restore_waits_for_the_writes_of_its_own_partition_only() {
    let (mut rig, [put, _]) = Rig::with_two_puts();
    rig.store(put, 100);
    rig.ack(0);
    let tombstone = rig.next().unwrap();
    rig.fail(tombstone);
    rig.partitions.lose(vec![1]);
    let epochs = [0, 1].map(|number| rig.partitions.own(start(number, 0)));
    let restorable = |rig: &Rig| Vec::from_iter(rig.outbox.restorable(&rig.partitions).into_iter().map(|it| it.0));
    assert_eq!(restorable(&rig), epochs[1..]);
    rig.now += RESEND_AFTER;
    let tombstone = rig.next().unwrap();
    rig.store(tombstone, 101);
    assert_eq!(restorable(&rig), epochs);
}

#[test]
fn a_failed_tombstone_is_not_sent_again_while_a_later_one_is_on_its_way() {
    let (mut rig, puts) = Rig::with_two_puts();
    puts.into_iter().zip(100..).for_each(|(put, offset)| rig.store(put, offset));
    rig.ack(0);
    rig.ack(1);
    let (first, (number, second)) = (rig.next().unwrap(), rig.next().unwrap());
    rig.outbox.sent(rig.now, number, second);
    rig.fail(first);
    rig.now += RESEND_AFTER;
    assert!(rig.next().is_none());
}

#[test]
fn a_tombstone_waits_for_those_on_their_way_to_another_log_partition() {
    let mut rig = Rig::new(&[], &[0, 1]);
    rig.deliver();
    let places = [0, 3].map(|log_partition| Location { log_partition, offset: 7 });
    let (mut log, output) = (RetryLog::new(3, 8, places.into_iter(), 0), &mut rig.partitions.output);
    for (record, at) in rig.records.iter().zip(places) {
        log.loaded(record, at, 0);
        log.end(record, 0, output);
    }
    assert_eq!(output.writes.len(), 1);
    log.confirm_tombstone(&rig.records[0], Location { log_partition: 0, offset: 8 }, output);
    assert_eq!(output.writes.len(), 2);
}

#[test]
fn a_log_partition_without_a_leader_holds_up_only_the_partition_that_needs_it() {
    let wanted = [(1, start(0, 0)), (2, start(1, 0))];
    let reading = Reading::new(("t", "g"), Order::Key, &wanted, 2, |_| Ok::<_, ()>([(0, 0..0)].into())).unwrap();
    let outcomes: Vec<_> = reading.finish(&[].into()).map(|outcome| outcome.map(|(epoch, _)| epoch).ok()).collect();
    assert_eq!(outcomes, [Some(1), None]);
}
