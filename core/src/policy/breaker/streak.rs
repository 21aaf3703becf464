use std::collections::VecDeque;

use crate::time::Time;

/// The voting calls that started after the newest call to succeed, in the order in which they started.
///
/// Start order matters because failures tend to return sooner than successes: in finishing order, a healthy mix
/// would show long runs of failures.
#[derive(Debug, Default)]
pub(super) struct Streak {
    calls: VecDeque<Call>,
    failed: usize,
}

#[derive(Debug)]
struct Call {
    started: Time,
    failed: bool,
}

impl Streak {
    pub fn start(&mut self, started: Time) {
        self.calls.push_back(Call { started, failed: false });
    }

    pub fn succeed(&mut self, started: Time) {
        while self.calls.front().is_some_and(|call| call.started <= started) {
            self.failed -= usize::from(self.calls.pop_front().is_some_and(|call| call.failed));
        }
    }

    /// Forgets a call that said nothing about the downstream.
    pub fn withdraw(&mut self, started: Time) {
        if let Ok(index) = self.find(started) {
            self.calls.remove(index);
        }
    }

    pub fn contains(&self, started: Time) -> bool {
        self.find(started).is_ok()
    }

    pub fn fail(&mut self, started: Time) {
        let index = self.find(started).unwrap_or_else(|index| {
            self.calls.insert(index, Call { started, failed: false });
            index
        });
        self.calls[index].failed = true;
        self.failed += 1;
    }

    /// The length of the unbroken run of failures around a failed call.
    pub fn run_around(&self, started: Time) -> usize {
        let Ok(index) = self.find(started) else { return 0 };
        let before = self.calls.range(..index).rev().take_while(|call| call.failed).count();
        before + self.calls.range(index..).take_while(|call| call.failed).count()
    }

    pub fn failed(&self) -> usize {
        self.failed
    }

    pub fn has_running(&self) -> bool {
        self.calls.len() > self.failed
    }

    fn find(&self, started: Time) -> Result<usize, usize> {
        self.calls.binary_search_by_key(&started, |call| call.started)
    }
}
