use std::collections::BTreeMap;
use std::fmt;
use std::future::Future;

use serde::Deserialize;

use crate::{Cause, Failure, Handler, Message, Reason};

/// What happens to the messages that a consumer gives up on, beyond their going to its dead-letter topic or queue.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { hold_keys = true }")]
pub struct DeadLetters {
    pub(crate) by_reason: BTreeMap<Reason, String>,
    pub(crate) hold_keys: bool,
    #[serde(skip)]
    pub(crate) hook: Option<Hook>,
}

/// Makes the hook's handler, once for each route.
pub(crate) struct Hook(pub Box<dyn Fn() -> Handler + Send>);

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}

impl DeadLetters {
    /// Sends those with this reason to another topic or queue.
    #[must_use]
    pub fn by_reason(mut self, reason: Reason, destination: impl Into<String>) -> Self {
        self.by_reason.insert(reason, destination.into());
        self
    }

    /// A dead letter keeps the later messages of its key waiting, across restarts too, until it is
    /// [released](crate::Control::release). This needs an [order](crate::Order).
    #[must_use]
    pub fn hold_keys(self) -> Self {
        Self { hold_keys: true, ..self }
    }

    /// Runs just before each dead letter is stored, so after a crash or handover it may run again. It has 10 s. If it
    /// fails, that is logged, and the dead letter is stored all the same. A slow one slows the route of its messages.
    #[must_use]
    pub fn hook<F, Fut>(self, hook: F) -> Self
    where
        F: FnOnce(Message, Cause) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let hook = async |message: Message| match message.cause().cloned() {
            Some(cause) => hook(message, cause).await,
            None => Ok(()),
        };
        Self { hook: Some(Hook(Box::new(move || Handler::raw(hook.clone())))), ..self }
    }
}
