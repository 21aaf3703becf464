use std::collections::VecDeque;

use crate::time::Time;

const REMEMBERED: usize = 1024;

/// What has become known about a failure since it happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Nothing yet.
    Pending,
    /// A later call succeeded, so the message was to blame.
    Charged,
    /// It fell in an outage. The outage is `doubtful` if it is over and nothing that failed in it has succeeded,
    /// which is how a run of bad messages looks.
    Refunded { doubtful: bool },
}

/// When a downstream was known to be up or down. Failures are judged against it later, by their time alone, so a
/// message can wait in the broker while its verdict comes in.
#[derive(Debug, Default)]
pub(crate) struct Outages {
    /// The start of the newest call that succeeded.
    last_success: Time,
    outages: VecDeque<Outage>,
}

#[derive(Debug)]
struct Outage {
    after: Time,
    until: Option<Time>,
    confirmed: bool,
}

impl Outages {
    pub fn succeed(&mut self, started: Time) {
        self.last_success = self.last_success.max(started);
    }

    /// Declares everything since the last success an outage, until it is ended.
    pub fn begin(&mut self) {
        if self.outages.back().is_some_and(|outage| outage.until.is_none()) {
            return;
        }
        if self.outages.len() == REMEMBERED {
            self.outages.pop_front();
        }
        self.outages.push_back(Outage { after: self.last_success, until: None, confirmed: false });
    }

    /// Ends the outage, if there is one. It is `confirmed` if it is already known to have been real.
    pub fn end(&mut self, now: Time, confirmed: bool) {
        if let Some(outage) = self.outages.back_mut().filter(|outage| outage.until.is_none()) {
            (outage.until, outage.confirmed) = (Some(now), confirmed);
        }
    }

    /// A message that failed at this time has now succeeded. Says whether that was in an outage.
    pub fn confirm(&mut self, failed: Time) -> bool {
        self.find(failed).inspect(|&index| self.outages[index].confirmed = true).is_some()
    }

    /// The time by which to judge a failed call: its end, unless it hung on from an outage that is over.
    pub fn date_failure(&self, started: Time, ended: Time) -> Time {
        self.outages.back().and_then(|outage| outage.until).filter(|&until| started < until).unwrap_or(ended)
    }

    pub fn verdict(&self, failed: Time) -> Verdict {
        match self.find(failed).map(|index| &self.outages[index]) {
            Some(outage) => Verdict::Refunded { doubtful: outage.until.is_some() && !outage.confirmed },
            None if failed < self.last_success => Verdict::Charged,
            None => Verdict::Pending,
        }
    }

    fn find(&self, failed: Time) -> Option<usize> {
        let index = self.outages.partition_point(|outage| outage.after < failed).checked_sub(1)?;
        self.outages[index].until.is_none_or(|until| failed <= until).then_some(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_are_judged_by_what_came_next() {
        let mut outages = Outages::default();
        outages.succeed(Time(10));
        assert_eq!([5, 15].map(|at| outages.verdict(Time(at))), [Verdict::Charged, Verdict::Pending]);
        outages.begin();
        assert_eq!(outages.verdict(Time(15)), Verdict::Refunded { doubtful: false });
        outages.end(Time(30), false);
        outages.succeed(Time(30));
        assert_eq!(outages.verdict(Time(15)), Verdict::Refunded { doubtful: true });
        outages.confirm(Time(20));
        assert_eq!(outages.verdict(Time(15)), Verdict::Refunded { doubtful: false });
        assert_eq!([5, 35].map(|at| outages.verdict(Time(at))), [Verdict::Charged, Verdict::Pending]);
    }

    #[test]
    fn a_call_that_hung_through_the_recovery_is_refunded() {
        let mut outages = Outages::default();
        outages.begin();
        outages.end(Time(30), false);
        outages.succeed(Time(60));
        assert!(matches!(outages.verdict(outages.date_failure(Time(20), Time(50))), Verdict::Refunded { .. }));
        assert_eq!(outages.verdict(outages.date_failure(Time(40), Time(50))), Verdict::Charged);
    }
}
