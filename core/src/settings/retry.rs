use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use humantime_serde::Serde;
use serde::Deserialize;

use super::{Jitter, check_cap, check_duration, check_range};
use crate::Error;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const MOST_DELAYS: usize = 1000;

/// How often, and how soon, a failed message is tried again.
///
/// The default is 10 attempts, with delays that start at 1 s and double up to 5 minutes. Whatever the schedule, each
/// delay is moved by up to ±25% unless [`jitter`](Self::jitter) says otherwise.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { attempts = 10, delay = \"1s\" }")]
pub struct Retry {
    attempts: Option<u32>,
    schedule: Option<Schedule>,
    #[serde(with = "humantime_serde")]
    delay: Option<Duration>,
    delays: Option<Vec<Serde<Duration>>>,
    #[serde(with = "humantime_serde")]
    max_delay: Option<Duration>,
    multiplier: Option<f64>,
    pub(crate) jitter: Jitter,
    #[serde(with = "humantime_serde")]
    pub(crate) max_age: Option<Duration>,
    pub(crate) budget: Option<BudgetSettings>,
    #[serde(skip)]
    pub(crate) classifier: Option<Classifier>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Schedule {
    Fixed,
    Exponential,
    Fibonacci,
}

/// How delays follow from one another.
pub(crate) enum Growth<'a> {
    Times(f64),
    Fibonacci,
    Listed(&'a [Serde<Duration>]),
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { share = 0.2, floor = 10 }")]
pub(crate) struct BudgetSettings {
    pub share: f64,
    pub floor: f64,
}

impl Default for BudgetSettings {
    fn default() -> Self {
        Self { share: 0.2, floor: 10.0 }
    }
}

/// What a plain error means; see [`Retry::classify`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    /// As [`Failure::retry`](crate::Failure::retry).
    Retry,
    /// As [`Failure::unavailable`](crate::Failure::unavailable).
    Unavailable,
    /// As [`Failure::reject`](crate::Failure::reject).
    Reject,
}

type Classify = dyn Fn(&(dyn StdError + 'static)) -> ErrorClass + Send + Sync;

#[derive(Clone)]
pub(crate) struct Classifier(pub Arc<Classify>);

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Classifier")
    }
}

impl Retry {
    /// Delays that start at `delay` and double.
    pub fn exponential(delay: Duration) -> Self {
        Self { delay: Some(delay), ..Self::default() }
    }

    /// The same delay each time.
    pub fn fixed(delay: Duration) -> Self {
        Self { schedule: Some(Schedule::Fixed), ..Self::exponential(delay) }
    }

    /// Delays of 1, 1, 2, 3, 5, 8… times `delay`.
    pub fn fibonacci(delay: Duration) -> Self {
        Self { schedule: Some(Schedule::Fibonacci), ..Self::exponential(delay) }
    }

    /// One retry after each of these delays. If [`attempts`](Self::attempts) allows more, the last delay repeats.
    pub fn delays(delays: impl IntoIterator<Item = Duration>) -> Self {
        Self { delays: Some(delays.into_iter().take(MOST_DELAYS + 1).map(Serde::from).collect()), ..Self::default() }
    }

    /// Calls before the message is dead-lettered, counting the first.
    #[must_use]
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts: Some(attempts), ..self }
    }

    /// The longest delay. The default is 5 minutes, or the longest that was given if that is more.
    #[must_use]
    pub fn max_delay(self, max_delay: Duration) -> Self {
        Self { max_delay: Some(max_delay), ..self }
    }

    /// How many times longer each exponential delay is than the last.
    #[must_use]
    pub fn multiplier(self, multiplier: f64) -> Self {
        Self { multiplier: Some(multiplier), ..self }
    }

    /// How delays are moved at random: a [`Jitter`], or a share from 0 to 1. Without it, what failed together
    /// retries together.
    #[must_use]
    pub fn jitter(self, jitter: impl Into<Jitter>) -> Self {
        Self { jitter: jitter.into(), ..self }
    }

    /// No call starts later than this after a message's first. It is then dead-lettered as expired, whatever attempts
    /// it has left. This is a deadline, so outages and deferrals count toward it.
    #[must_use]
    pub fn max_age(self, max_age: Duration) -> Self {
        Self { max_age: Some(max_age), ..self }
    }

    /// Holds retries to a `share` of the recent first calls, plus a `floor` per second. The rest wait their turn, and
    /// none is dropped.
    #[must_use]
    pub fn budget(self, share: f64, floor: f64) -> Self {
        Self { budget: Some(BudgetSettings { share, floor }), ..self }
    }

    /// Decides what each error that the handler returns by `?` or [`Failure::retry`](crate::Failure::retry) means.
    /// `anyhow` hides the type of its outermost error from `downcast_ref`, though not those of its sources.
    #[must_use]
    pub fn classify(self, classify: impl Fn(&(dyn StdError + 'static)) -> ErrorClass + Send + Sync + 'static) -> Self {
        Self { classifier: Some(Classifier(Arc::new(classify))), ..self }
    }

    pub(crate) fn max_attempts(&self) -> u32 {
        self.attempts.unwrap_or_else(|| self.delays.as_ref().map_or(10, |delays| delays.len() as u32 + 1))
    }

    pub(crate) fn first_delay(&self) -> Duration {
        self.delay.unwrap_or(FIRST_DELAY)
    }

    pub(crate) fn growth(&self) -> Growth<'_> {
        match (&self.delays, self.schedule) {
            (Some(delays), _) => Growth::Listed(delays),
            (None, Some(Schedule::Fixed)) => Growth::Times(1.0),
            (None, Some(Schedule::Fibonacci)) => Growth::Fibonacci,
            (None, Some(Schedule::Exponential) | None) => Growth::Times(self.multiplier.unwrap_or(2.0)),
        }
    }

    fn longest_given(&self) -> Duration {
        self.delays.iter().flatten().map(|delay| **delay).max().unwrap_or(self.first_delay())
    }

    pub(crate) fn cap(&self) -> Duration {
        self.max_delay.unwrap_or(self.longest_given().max(Duration::from_secs(300)))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.refuse_conflicts()?;
        check_range("retry.attempts", self.max_attempts(), 1..=u32::MAX)?;
        check_duration("retry.delay", self.first_delay())?;
        if let Some(delays) = &self.delays {
            if !(1..=MOST_DELAYS).contains(&delays.len()) {
                return Err(Error::setting("retry.delays", "must list 1 to 1000 delays, such as [\"1s\", \"1m\"]"));
            }
            delays.iter().try_for_each(|delay| check_duration("retry.delays", **delay))?;
        }
        check_cap("retry.max_delay", self.max_delay, self.longest_given())?;
        self.multiplier.map_or(Ok(()), |multiplier| check_range("retry.multiplier", multiplier, 1.0..=1000.0))?;
        self.jitter.validate()?;
        self.max_age.map_or(Ok(()), |max_age| check_duration("retry.max_age", max_age))?;
        self.budget.map_or(Ok(()), |BudgetSettings { share, floor }| {
            check_range("retry.budget.share", share, 0.0..=1000.0)?;
            // With no floor, the last retries would wait for ever once traffic ends.
            check_range("retry.budget.floor", floor, 0.0001..=10_000_000.0)
        })
    }

    /// A setting that would be ignored is a mistake.
    fn refuse_conflicts(&self) -> Result<(), Error> {
        let is_listed = self.delays.is_some();
        let is_exponential = !is_listed && self.schedule.is_none_or(|schedule| schedule == Schedule::Exponential);
        let (key, problem) = if is_listed && (self.delay.is_some() || self.schedule.is_some()) {
            ("retry.delays", "is a schedule of its own; remove `delay` and `schedule`")
        } else if self.multiplier.is_some() && !is_exponential {
            ("retry.multiplier", "applies only to an exponential schedule; remove it")
        } else if self.jitter == Jitter::Decorrelated && (!is_exponential || self.multiplier.is_some()) {
            ("retry.jitter", "is decorrelated, which sets its own growth; give only `delay` and `max_delay` with it")
        } else {
            return Ok(());
        };
        Err(Error::setting(key, problem))
    }
}
