use std::time::Duration;

/// Why a consumer could not start, or stopped early. Messages that it had not settled stay with the broker.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot work.
    #[error("`{key}` {problem}")]
    Setting {
        /// The setting's dotted name, as in the config file.
        key: String,
        /// What is wrong, and what to write instead.
        problem: String,
    },
    /// The broker refused something that trying again would not change.
    #[error("{0}")]
    Broker(String),
    /// The broker did not confirm the last results before the deadline for stopping.
    #[error(
        "the broker did not confirm the last results within {0:?} of stopping, so some finished messages may run \
         again; check that the broker is reachable"
    )]
    Unconfirmed(Duration),
    /// The dedup store did not take this many successes before the deadline for stopping.
    #[error(
        "the dedup store did not record {0} of the last successes, so their duplicates would run; check that it is reachable"
    )]
    Unmarked(usize),
    /// A handler's [result](crate::Message::set_result) of this many bytes was not kept.
    #[error("a result of {0} bytes is over the limit of 64 KiB; store it elsewhere, and leave a reference to it")]
    ResultTooLarge(usize),
    /// The process could not give the consumer what it needs, such as a thread.
    #[error("{0}")]
    Runtime(String),
}

impl Error {
    /// An [`Error::Setting`]. The problem reads on from the key: "must be at least 1".
    pub fn setting(key: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Setting { key: key.into(), problem: problem.into() }
    }

    /// The same error, about a setting within `table`.
    pub(crate) fn under(self, table: &str) -> Self {
        match self {
            Self::Setting { key, problem } => Self::Setting { key: format!("{table}.{key}"), problem },
            other => other,
        }
    }
}
