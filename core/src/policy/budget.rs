use super::rate::Rate;
use crate::settings::BudgetSettings;
use crate::time::Time;

/// What first calls have earned fades over about this many seconds, so that a quiet hour buys no storm.
const MEMORY: f64 = 10.0;

/// Holds retries to a share of first calls, plus a floor.
#[derive(Debug)]
pub(crate) struct Budget {
    share: f64,
    earned: f64,
    faded: Time,
    floor: Option<Rate>,
}

impl Budget {
    pub fn new(BudgetSettings { share, floor }: BudgetSettings, now: Time) -> Self {
        Self { share, earned: 0.0, faded: now, floor: Rate::new(floor, now) }
    }

    pub fn count_first_call(&mut self, now: Time) {
        self.fade(now);
        self.earned += self.share;
    }

    /// Takes one retry's allowance, or says when the floor will give one.
    pub fn take(&mut self, now: Time) -> Result<(), Time> {
        self.fade(now);
        if self.earned >= 1.0 {
            self.earned -= 1.0;
            return Ok(());
        }
        self.floor.as_mut().map_or(Ok(()), |floor| floor.take(now))
    }

    fn fade(&mut self, now: Time) {
        if now > self.faded {
            self.earned *= (-now.since(self.faded).as_secs_f64() / MEMORY).exp();
            self.faded = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn spend(budget: &mut Budget, now: Time) -> usize {
        std::iter::from_fn(|| budget.take(now).ok()).count()
    }

    #[test]
    fn first_calls_earn_retries_which_fade_and_the_floor_remains() {
        let mut budget = Budget::new(BudgetSettings { share: 0.25, floor: 1.0 }, Time(0));
        (0..100).for_each(|_| budget.count_first_call(Time(0)));
        assert_eq!(spend(&mut budget, Time(0)), 26);
        assert_eq!(budget.take(Time(0)), Err(Time(0) + Duration::from_secs(1)));
        (0..100).for_each(|_| budget.count_first_call(Time(0)));
        assert_eq!(spend(&mut budget, Time(0) + Duration::from_secs(60)), 1);
    }
}
