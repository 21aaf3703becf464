use std::fmt;
use std::future::Future;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::run::{self, Handles};
use super::{Control, shutdown_signal};
use crate::adapter::Source;
use crate::consumer::Rest;
use crate::{Consumer, Error, Monitor, Phase, Stats};

/// A consumer that is ready to run.
///
/// Dropping it while it runs is like a crash: nothing is lost, but finished messages may run again.
#[must_use = "a consumer does nothing until it is run"]
pub struct Runner {
    driver: BoxFuture<'static, Result<Stats, Error>>,
    stop: oneshot::Sender<()>,
    monitor: Monitor,
    control: Control,
    checked: Result<(), Error>,
}

impl Runner {
    pub(crate) fn new(consumer: Consumer<impl Source>, rest: Rest) -> Self {
        let ((stop, stopped), monitor, control) = (oneshot::channel(), Monitor::default(), Control::default());
        let handles = Handles { monitor: monitor.clone(), control: control.clone(), stop: stopped };
        let behaviour = consumer.check(&rest);
        let checked = behaviour.clone().map(drop);
        let driver = Box::pin(async move { run::run(consumer, rest, behaviour?, handles).await });
        Self { driver, stop, monitor, control, checked }
    }

    /// Whether the settings pass the checks that running begins with, and which need no network.
    pub fn validate(&self) -> Result<(), Error> {
        self.checked.clone()
    }

    /// A handle for reading the consumer's status and events while it runs.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// A handle for releasing held keys and changing the tenants' limits while it runs.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Runs until SIGTERM or Ctrl-C, then stops gracefully. See [`shutdown_signal`].
    pub async fn run(self) -> Result<Stats, Error> {
        self.run_until(shutdown_signal()?).await
    }

    /// Runs until `shutdown` ends, then stops gracefully: calls in progress finish, and their results are stored.
    ///
    /// An unreachable broker is waited for. A bad setting, or a broker's refusal at the start, is an error.
    pub async fn run_until(self, shutdown: impl Future) -> Result<Stats, Error> {
        // As a task it shares a thread with its workers, which the caller's `block_on` would not.
        let mut task = JoinSet::new();
        task.spawn(self.driver);
        let ended = tokio::select! {
            biased;
            ended = task.join_next() => ended,
            () = async { drop(shutdown.await) } => {
                drop(self.stop);
                task.join_next().await
            }
        };
        self.monitor.enter(Phase::Stopped);
        run::joined(ended)
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").finish_non_exhaustive()
    }
}
