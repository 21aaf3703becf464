//! Keeps one partition's backlog from taking the buffer that the others need.

use std::collections::BTreeSet;
use std::time::Duration;

use super::slots::Usage;
use super::weight::Weight;
use crate::adapter::{Command, Epoch};
use crate::time::Time;

/// The pace is measured over this long, and a partition that drains within ten of them is not worth a pause.
const WINDOW: Duration = Duration::from_millis(100);
/// Up to this many epochs are reviewed on every turn.
const FEW: usize = 16;

/// An epoch is paused when its messages that cannot run outweigh a quarter of the free room. So one alone gets a
/// fifth of the buffer, each further one gets less, and there is room left. It resumes at a quarter of that, since a
/// pause costs the adapter what it has prefetched.
#[derive(Default)]
pub(super) struct Crowding {
    paused: BTreeSet<Epoch>,
    /// An epoch is over its share but draining fast, so all of them wait a moment instead.
    pub holds_intake: bool,
    window_ends: Time,
    drained_before: u64,
    drained_last_window: u64,
    /// The count of drained messages and the idle weight at the last review.
    reviewed: (u64, Weight),
    overdue: bool,
}

impl Crowding {
    pub fn review<T>(&mut self, now: Time, usage: &Usage, free: Weight, commands: &mut Vec<Command<T>>) {
        let new_window = now >= self.window_ends;
        if new_window {
            let drained = usage.drained - std::mem::replace(&mut self.drained_before, usage.drained);
            self.drained_last_window = if now < self.window_ends + WINDOW { drained } else { 0 };
            self.window_ends = now + WINDOW;
        }
        let share = free.part(4);
        if self.paused.is_empty() && !usage.idle.exceeds(share) {
            (self.holds_intake, self.overdue) = (false, false);
            return;
        }
        let (drained, idle) = self.reviewed;
        let much_changed = usage.idle.exceeds(idle) || usage.drained - drained > idle.messages as u64 / 64;
        if usage.idle_by_epoch.len() > FEW && !much_changed && !new_window {
            self.overdue = true;
            return;
        }
        (self.reviewed, self.holds_intake, self.overdue) = ((usage.drained, usage.idle), false, false);
        let pace = self.drained_last_window.max(usage.drained - self.drained_before);
        let idle_of = |epoch: &Epoch| usage.idle_by_epoch.get(epoch).copied().unwrap_or_default();
        commands
            .extend(self.paused.extract_if(.., |epoch| !idle_of(epoch).exceeds(share.part(4))).map(Command::Resume));
        let over =
            usage.idle_by_epoch.iter().filter(|(epoch, idle)| idle.exceeds(share) && !self.paused.contains(epoch));
        // Sorted, so that a run can be replayed.
        for epoch in over.map(|(&epoch, _)| epoch).collect::<BTreeSet<_>>() {
            if pace * 10 >= idle_of(&epoch).messages as u64 {
                self.holds_intake = true;
            } else {
                self.paused.insert(epoch);
                commands.push(Command::Pause(epoch));
            }
        }
    }

    pub fn has_paused(&self) -> bool {
        !self.paused.is_empty()
    }

    pub fn forget(&mut self, ending: impl Fn(Epoch) -> bool) {
        self.paused.retain(|&epoch| !ending(epoch));
    }

    pub fn next_wake(&self) -> Option<Time> {
        (self.holds_intake || self.overdue).then_some(self.window_ends)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUFFER: Weight = Weight { messages: 1000, bytes: 1 << 30 };

    /// Reviews epochs that have these many idle messages, and returns the commands as text.
    fn review(crowding: &mut Crowding, millis: u64, idle: &[usize], drained: u64) -> String {
        let mut usage = Usage { drained, ..Usage::default() };
        for (epoch, &messages) in (0..).zip(idle) {
            usage.idle_by_epoch.insert(epoch, Weight { messages, bytes: messages });
            usage.idle += Weight { messages, bytes: messages };
        }
        let mut commands = Vec::<Command<()>>::new();
        crowding.review(Time(0) + Duration::from_millis(millis), &usage, BUFFER - usage.idle, &mut commands);
        format!("{commands:?}")
    }

    #[test]
    fn only_the_epoch_over_its_share_pauses_and_it_resumes_well_below() {
        let crowding = &mut Crowding::default();
        assert_eq!(review(crowding, 0, &[190, 10], 0), "[]");
        assert_eq!(review(crowding, 1, &[210, 10], 0), "[Pause(0)]");
        assert_eq!(review(crowding, 9000, &[100, 10], 110), "[]");
        assert_eq!(review(crowding, 19000, &[50, 10], 160), "[Resume(0)]");
    }

    #[test]
    fn an_epoch_that_drains_fast_is_waited_for_until_it_stalls() {
        let crowding = &mut Crowding::default();
        review(crowding, 0, &[0], 0);
        assert_eq!((&*review(crowding, 50, &[300], 100), crowding.holds_intake), ("[]", true));
        assert_eq!((&*review(crowding, 100, &[300], 100), crowding.holds_intake), ("[]", true));
        assert_eq!((&*review(crowding, 200, &[300], 100), crowding.holds_intake), ("[Pause(0)]", false));
    }
}
