//! OAUTHBEARER tokens, and the task that fetches each before the last one expires.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Also bounds the harm of a clock that jumps.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// A bearer token for [`Kafka::oauth`](crate::Kafka::oauth).
#[derive(Clone)]
#[must_use]
pub struct Token {
    pub(crate) value: String,
    pub(crate) expires_at: SystemTime,
    pub(crate) extensions: Vec<(String, String)>,
}

impl Token {
    /// A token, and when the broker stops accepting it.
    pub fn new(value: impl Into<String>, expires_at: SystemTime) -> Self {
        Self { value: value.into().trim().to_owned(), expires_at, extensions: Vec::new() }
    }

    /// Adds a SASL extension, such as `logicalCluster`.
    pub fn extension(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.extensions.push((name.into(), value.into()));
        self
    }

    /// How long it can be used. librdkafka checks the same, but its complaints quote the token.
    fn lifetime(&self) -> Result<Duration, &'static str> {
        let is_printable = |text: &str| text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        let is_name = |name: &str| !["", "auth"].contains(&name) && name.bytes().all(|byte| byte.is_ascii_alphabetic());
        if self.value.is_empty() || !is_printable(&self.value) {
            return Err("returned a token that is empty or not printable ASCII");
        }
        if !self.extensions.iter().all(|(name, value)| is_name(name) && is_printable(value)) {
            return Err("returned a bad extension (names are letters and not `auth`; values are printable ASCII)");
        }
        self.expires_at.duration_since(SystemTime::now()).map_err(|_| "returned a token that has expired")
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("expires_at", &self.expires_at).finish_non_exhaustive()
    }
}

type Call = Pin<Box<dyn Future<Output = Result<Token, String>> + Send>>;

/// The user's callback.
#[derive(Clone)]
pub(crate) struct TokenSource(Arc<dyn Fn() -> Call + Send + Sync>);

impl TokenSource {
    pub fn new<Fut, E>(fetch: impl Fn() -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<Token, E>> + Send + 'static,
        E: fmt::Display,
    {
        Self(Arc::new(move || {
            let call = fetch();
            Box::pin(async move { call.await.map_err(|error| format!("failed ({error:#})")) })
        }))
    }

    /// Reports each token, or why there is none, until it is dropped.
    pub async fn keep_fresh(self, mut report: impl FnMut(Result<Token, String>)) {
        let mut backoff = SHORTEST_WAIT;
        loop {
            let wait = match self.fetch().await {
                Ok((token, lifetime)) => {
                    report(Ok(token));
                    backoff = SHORTEST_WAIT;
                    // The other half is for trying again.
                    (lifetime / 2).clamp(SHORTEST_WAIT, LONGEST_WAIT)
                }
                Err(cause) => {
                    report(Err(format!(
                        "the token callback {cause}; trying again. Check it and its identity provider"
                    )));
                    backoff = (backoff * 2).min(LONGEST_WAIT_AFTER_FAILURE);
                    backoff
                }
            };
            sleep(wait).await;
        }
    }

    async fn fetch(&self) -> Result<(Token, Duration), String> {
        // A task contains a panic, and the set cancels the task when it is dropped.
        let (mut call, fetch) = (JoinSet::new(), Arc::clone(&self.0));
        call.spawn(async move { fetch().await });
        let token = match timeout(CALL_TIMEOUT, call.join_next()).await {
            Ok(Some(Ok(result))) => result?,
            Ok(_) => return Err("panicked".into()),
            Err(_) => return Err(format!("did not return within {CALL_TIMEOUT:?}")),
        };
        let lifetime = token.lifetime()?;
        Ok((token, lifetime))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_callback_that_goes_wrong_is_reported_and_called_again() {
        let (calls, later) = (AtomicUsize::new(0), SystemTime::now() + Duration::from_secs(600));
        let source = TokenSource::new(move || {
            let call = calls.fetch_add(1, Ordering::Relaxed);
            assert_ne!(call, 0, "hunter2");
            async move {
                match call {
                    1 => Err("503"),
                    2 => std::future::pending().await,
                    3 => Ok(Token::new("hunter2", SystemTime::UNIX_EPOCH)),
                    4 => Ok(Token::new("hunter2\0", later)),
                    5 => Ok(Token::new("hunter2", later).extension("auth", "hunter2")),
                    _ => Ok(Token::new("hunter2\n", later)),
                }
            }
        });
        let mut reports = Vec::new();
        let _ = timeout(Duration::from_secs(400), source.keep_fresh(|it| reports.push(format!("{it:?}")))).await;
        let expected = ["panicked", "(503)", "within 10s", "expired", "ASCII", "extension", "Ok(", "Ok("];
        assert_eq!(reports.len(), expected.len(), "{reports:?}");
        for (report, expected) in reports.iter().zip(expected) {
            assert!(report.contains(expected) && !report.contains("hunter2"), "{report}");
        }
    }
}
