//! What really happened to each message, kept outside every member.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Arguments;
use std::time::Duration;

use steadfast::Stats;
use steadfast::testing::{DeadLetter, History, TestMessage};
use tokio::time::Instant;

use super::plan::Arrival;
use super::rare::Rare;

/// A message that was published. Its payload is its index.
pub struct Fate {
    pub arrival: Arrival,
    pub offset: i64,
    pub message: TestMessage,
    /// The first message of those that must run in order with it.
    pub lane: usize,
    pub predecessor: Option<usize>,
    /// It succeeded, reached the dead letters and holds no key, or was skipped.
    pub finished: bool,
    /// An operator moved the offset past it.
    pub skipped: bool,
    pub marked_kills: u32,
    /// The calls that returned a failure: when each started, and the delay if it asked for one.
    pub failures: Vec<(Instant, Option<Duration>)>,
}

pub struct Audit {
    pub began: Instant,
    pub fates: Vec<Fate>,
    pub history: History,
    pub dead_letters: Vec<DeadLetter>,
    /// The calls in progress, by process and message.
    pub running: BTreeSet<(usize, usize)>,
    /// A consumer's stats at the start of each call.
    pub samples: Vec<Stats>,
    /// The lanes in which a finished message may come again out of turn, and why.
    pub excused: BTreeMap<usize, Rare>,
    /// How often an owner lost a partition with its last writes unstored, other than by a killer.
    pub interruptions: u32,
    pub ran_in_place: bool,
    pub fault: Option<String>,
    pub reached: BTreeSet<Rare>,
    pub transcript: Option<Vec<String>>,
}

pub fn index_of(payload: &[u8]) -> usize {
    std::str::from_utf8(payload).unwrap().parse().unwrap()
}

impl Audit {
    pub fn new(transcribes: bool) -> Self {
        Self {
            began: Instant::now(),
            fates: Vec::new(),
            history: History::default(),
            dead_letters: Vec::new(),
            running: BTreeSet::new(),
            samples: Vec::new(),
            excused: BTreeMap::new(),
            interruptions: 0,
            ran_in_place: false,
            fault: None,
            reached: BTreeSet::new(),
            transcript: transcribes.then(Vec::new),
        }
    }

    pub fn note(&mut self, what: Arguments<'_>) {
        if let Some(transcript) = &mut self.transcript {
            transcript.push(format!("{:8.3} {what}", self.began.elapsed().as_secs_f64()));
        }
    }

    /// Keeps the first fault. A panic would be caught by the task or the call that it happened in.
    pub fn ensure(&mut self, holds: bool, fault: Arguments<'_>) {
        if !holds && self.fault.is_none() {
            self.note(format_args!("FAULT: {fault}"));
            self.fault = Some(fault.to_string());
        }
    }

    pub fn reach(&mut self, path: Rare) {
        self.reached.insert(path);
    }

    pub fn reach_if(&mut self, reached: bool, path: Rare) {
        self.reached.extend(reached.then_some(path));
    }

    pub fn excuse(&mut self, message: usize, why: Rare) {
        self.note(format_args!("the lane of m{message} is excused: {why:?}"));
        self.reach(why);
        self.excused.insert(self.fates[message].lane, why);
    }

    pub fn is_excused(&self, message: usize) -> bool {
        self.excused.contains_key(&self.fates[message].lane)
    }
}
