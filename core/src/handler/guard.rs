use std::any::Any;
use std::fmt::{Display, Write};
use std::future::{Future, poll_fn};
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, Sleep};

use crate::adapter::Reason;
use crate::engine::Outcome;
use crate::failure::Kind;
use crate::policy::pace::MAX_PAUSE;
use crate::settings::Classifier;
use crate::{ErrorClass, Failure};

const MAX_ERROR_BYTES: usize = 1024;

/// The worker's side of a call.
pub(crate) trait Watch: Send {
    /// Called each time the call has to wait. Returns false if it has been cancelled.
    fn may_wait(&mut self) -> bool;

    /// How long the call was given.
    fn timeout(&self) -> Duration;
}

/// Runs the user's code so that it cannot panic, hang or outstay its epoch. One timer serves all of a worker's calls.
pub(crate) struct Guard {
    pub classifier: Option<Classifier>,
    timer: Pin<Box<Sleep>>,
}

impl Guard {
    pub fn new(classifier: Option<Classifier>) -> Self {
        Self { classifier, timer: Box::pin(tokio::time::sleep(Duration::ZERO)) }
    }

    /// Runs work that has a bound of its own, or whose waiting is no failure.
    pub async fn wait<T>(&mut self, watch: &mut impl Watch, work: impl Future<Output = T>) -> Result<T, Outcome> {
        let mut work = pin!(AssertUnwindSafe(work).catch_unwind());
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.map_err(|panic| panicked(&*panic))),
            Poll::Pending if watch.may_wait() => Poll::Pending,
            Poll::Pending => Poll::Ready(Err(Outcome::Cancelled)),
        })
        .await
    }

    /// Returns the work's value, or the outcome that its failure amounts to.
    pub async fn run<T>(
        &mut self,
        watch: &mut impl Watch,
        deadline: Instant,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Outcome> {
        let guarded = async {
            let mut work = pin!(work);
            let mut timing = false;
            poll_fn(|cx| {
                if let Poll::Ready(result) = work.as_mut().poll(cx) {
                    return Poll::Ready(result.map_err(|failure| outcome_of(failure, self.classifier.as_ref())));
                }
                if !watch.may_wait() {
                    return Poll::Ready(Err(Outcome::Cancelled));
                }
                if !std::mem::replace(&mut timing, true) {
                    self.timer.as_mut().reset(deadline);
                }
                // Work that never stops being busy uses up the task's budget, which would starve the timer.
                pin!(tokio::task::coop::unconstrained(self.timer.as_mut())).poll(cx).map(|()| {
                    Err(failed(Reason::Timeout, format_args!("no result within the timeout of {:?}", watch.timeout())))
                })
            })
            .await
        };
        AssertUnwindSafe(guarded).catch_unwind().await.unwrap_or_else(|panic| Err(panicked(&*panic)))
    }
}

pub(super) fn outcome_of(failure: Failure, classifier: Option<&Classifier>) -> Outcome {
    let failure = Failure(match (failure.0, classifier) {
        (Kind::Error(error), Some(Classifier(classify))) => match classify(&*error) {
            ErrorClass::Retry => Kind::Error(error),
            ErrorClass::Unavailable => Kind::Unavailable(error),
            ErrorClass::Reject => Kind::Rejected(error),
        },
        (kind, _) => kind,
    });
    match failure.0 {
        Kind::RetryAfter(delay) => Outcome::Deferred(delay),
        Kind::SlowDown(pause) => Outcome::Throttled(pause.min(MAX_PAUSE)),
        Kind::Error(_) => failed(Reason::Exhausted, failure),
        Kind::Unavailable(_) => {
            Outcome::Failed { reason: Reason::Exhausted, error: one_line(failure), unavailable: true }
        }
        Kind::Rejected(_) => Outcome::Refused { reason: Reason::Rejected, error: one_line(failure) },
        Kind::Malformed(_) => Outcome::Refused { reason: Reason::Malformed, error: one_line(failure) },
        Kind::Unrouted(_) => Outcome::Refused { reason: Reason::Unrouted, error: one_line(failure) },
        Kind::Skipped => Outcome::Skipped,
        Kind::Busy => Outcome::Unclaimed { is_store_down: false },
        Kind::StoreDown => Outcome::Unclaimed { is_store_down: true },
        Kind::Duplicate => Outcome::Duplicate,
    }
}

fn failed(reason: Reason, error: impl Display) -> Outcome {
    Outcome::Failed { reason, error: one_line(error), unavailable: false }
}

fn panicked(panic: &(dyn Any + Send)) -> Outcome {
    let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    failed(Reason::Panic, format_args!("panicked: {}", text.unwrap_or("no message")))
}

/// Error text goes into headers and logs, so it is cut short and loses its control characters.
pub(super) fn one_line(error: impl Display) -> String {
    let mut text = String::new();
    // A `Display` that fails leaves what it had written.
    let _ = write!(text, "{error}");
    text[..text.floor_char_boundary(MAX_ERROR_BYTES)].replace(char::is_control, " ")
}
