use std::sync::Arc;

use super::{Monitor, Phase};

/// Where an adapter reports on the broker. Each change is logged once, and shows in the consumer's status.
#[derive(Clone, Debug)]
pub struct Health {
    consumer: Arc<str>,
    monitor: Monitor,
}

impl Health {
    pub(crate) fn new(consumer: &str, monitor: Monitor) -> Self {
        Self { consumer: consumer.into(), monitor }
    }

    /// The source is connected, and all that it needs exists.
    pub fn started(&self) {
        if self.monitor.enter(Phase::Running) {
            tracing::info!(consumer = &*self.consumer, "consuming");
        }
    }

    /// Something is wrong with `subject`. Say what, and the remedy.
    pub fn problem(&self, subject: &'static str, problem: impl Into<String>) {
        let problem = problem.into();
        let previous = self.monitor.lock().problems.insert(subject, problem.clone());
        if previous.as_ref() != Some(&problem) {
            tracing::warn!(consumer = &*self.consumer, subject, "{problem}");
        }
    }

    /// All is well with `subject`.
    pub fn resolved(&self, subject: &'static str) {
        let previous = self.monitor.lock().problems.remove(subject);
        if previous.is_some() {
            tracing::info!(consumer = &*self.consumer, subject, "working again");
        }
    }
}
