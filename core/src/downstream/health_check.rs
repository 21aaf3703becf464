use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::Failure;

/// The user's way to ask whether a downstream is up.
#[derive(Clone)]
pub(super) struct HealthCheck(Arc<dyn Fn() -> BoxFuture<'static, Result<(), Failure>> + Send + Sync>);

impl HealthCheck {
    pub fn new<Fut>(check: impl Fn() -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self(Arc::new(move || check().boxed()))
    }

    /// Runs it so that it cannot panic or hang, and says why it did not pass.
    pub async fn run(self, timeout: Duration) -> Result<(), String> {
        let check = async { (self.0)().await.map_err(|failure| failure.to_string()) };
        match AssertUnwindSafe(tokio::time::timeout(timeout, check)).catch_unwind().await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(format!("no result within the timeout of {timeout:?}")),
            Err(_) => Err("it panicked".to_owned()),
        }
    }
}

impl fmt::Debug for HealthCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HealthCheck")
    }
}
