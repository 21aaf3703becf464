use std::time::Duration;

/// How often backlogs are reviewed.
pub(crate) const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// A backlog that is worked through within this many intervals is in nobody's way.
const INTERVALS_IN_HAND: usize = 2;

/// Tells when a route or tenant has more runnable messages than it will soon get through, and how many to keep in hand.
#[derive(Debug)]
pub(crate) struct Backlog {
    started: usize,
    /// How many started in the last interval.
    pace: usize,
    keep: usize,
    was_over: bool,
    is_behind: bool,
}

/// What a review is given.
#[derive(Clone, Copy)]
pub(crate) struct Review {
    /// How many to keep in hand however slow the pace, and however fast.
    pub least: usize,
    pub most: usize,
    /// Whether anything else could run if this backlog were out of the way.
    pub others_want_more: bool,
}

impl Default for Backlog {
    fn default() -> Self {
        Self { started: 0, pace: 0, keep: 1, was_over: false, is_behind: false }
    }
}

impl Backlog {
    pub fn count_start(&mut self) {
        self.started += 1;
    }

    pub fn review(&mut self, in_hand: usize, set_aside: usize, Review { least, most, others_want_more }: Review) {
        self.pace = std::mem::take(&mut self.started);
        let soon_done = (self.pace * INTERVALS_IN_HAND).max(least.min(most.max(1)));
        self.keep = soon_done.min(most).max(1);
        let is_over = in_hand > soon_done;
        let stayed_over = std::mem::replace(&mut self.was_over, is_over) && is_over;
        self.is_behind =
            if self.is_behind { set_aside > 0 || in_hand * 2 > self.keep } else { stayed_over && others_want_more };
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Whether nothing started in the last interval.
    pub fn is_still(&self) -> bool {
        self.pace == 0
    }

    pub fn keep(&self) -> usize {
        self.keep
    }

    /// Whether one more should be set aside.
    pub fn is_full(&self, in_hand: usize) -> bool {
        self.is_behind && in_hand >= self.keep
    }

    /// How many of those in hand should be set aside now. A pace that wavers moves none, nor does a probe.
    pub fn surplus(&self, in_hand: usize) -> usize {
        if self.is_behind && in_hand > self.keep + self.pace + 1 { in_hand - self.keep } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REVIEW: Review = Review { least: 10, most: 1000, others_want_more: true };

    fn after(starts: usize, in_hand: usize, review: Review) -> Backlog {
        let mut backlog = Backlog::default();
        for _ in 0..2 {
            assert!(!backlog.is_behind(), "a burst gets one interval to start");
            (0..starts).for_each(|_| backlog.count_start());
            backlog.review(in_hand, 0, review);
        }
        backlog
    }

    #[test]
    fn only_a_slow_backlog_that_is_in_the_way_is_behind() {
        assert_eq!(after(0, 2000, REVIEW).surplus(2000), 1990);
        assert_eq!(after(100, 2000, REVIEW).surplus(2000), 1800);
        assert!(!after(1000, 2000, REVIEW).is_behind());
        assert!(!after(0, 2000, Review { others_want_more: false, ..REVIEW }).is_behind());
    }

    #[test]
    fn it_stays_behind_until_all_that_was_set_aside_is_back() {
        let mut backlog = after(0, 2000, REVIEW);
        backlog.review(0, 1, REVIEW);
        assert!(backlog.is_full(10) && !backlog.is_full(9));
        backlog.review(0, 0, REVIEW);
        assert!(!backlog.is_full(5000));
    }
}
