//! A handler that POSTs each message to an HTTP service.

mod batch;
mod client;
mod endpoint;
mod request;
mod response;
mod statuses;

use std::fmt;
use std::sync::Arc;

use hyper::Response;
use hyper::body::Incoming;
use steadfast::{Error, Failure, Message};

use client::Client;
use endpoint::Endpoint;
pub use statuses::StatusClass;
use statuses::Statuses;

/// POSTs each message's payload to one URL. Clones share a pool of connections.
///
/// | Answer | Result |
/// |---|---|
/// | 2xx | done |
/// | 400, 409, 410, 413, 415, 422 | [`Failure::reject`] |
/// | 429 | [`Failure::slow_down`], by `Retry-After` and at least 1 s |
/// | no connection, 3xx, 401, 403, 404, 405, 502, 503, 504 | [`Failure::unavailable`] |
/// | any other, or a connection that breaks | [`Failure::retry`] |
///
/// ```
/// # use steadfast::{Consumer, testing::MemoryBroker};
/// # use steadfast_service::HttpHandler;
/// # let source = MemoryBroker::log();
/// let http = HttpHandler::new("http://127.0.0.1:8080/orders")?;
/// let runner = Consumer::new("billing", source).raw(|message| http.post(message));
/// # Ok::<(), steadfast::Error>(())
/// ```
#[derive(Clone)]
pub struct HttpHandler(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    endpoint: Endpoint,
    client: Client,
    /// The setting that holds the URL, for errors to name.
    setting: &'static str,
    statuses: Statuses,
    is_fallback: bool,
    max_batch_bytes: usize,
}

impl HttpHandler {
    /// A handler for an `http` or `https` URL. A user and password in it are sent as Basic authentication.
    ///
    /// It opens no connection. For `https` it reads the system's root certificates, which blocks.
    pub fn new(url: &str) -> Result<Self, Error> {
        Self::for_setting("http.url", url)
    }

    pub(crate) fn for_setting(setting: &'static str, url: &str) -> Result<Self, Error> {
        let bad_url = |problem| Error::setting(setting, problem);
        let endpoint = Endpoint::parse(url).map_err(bad_url)?;
        let client = client::build(endpoint.uses_tls()).map_err(bad_url)?;
        let (statuses, max_batch_bytes) = (Statuses::default(), batch::DEFAULT_MAX_BYTES);
        Ok(Self(Arc::new(Inner { endpoint, client, setting, statuses, is_fallback: false, max_batch_bytes })))
    }

    /// Gives a status another meaning than the usual one.
    #[must_use]
    pub fn treat(mut self, status: u16, class: StatusClass) -> Self {
        Arc::make_mut(&mut self.0).statuses.0.insert(status, class);
        self
    }

    /// The largest request that [`post_batch`](Self::post_batch) makes of several messages; 1 MiB by default.
    #[must_use]
    pub fn max_batch_bytes(mut self, bytes: usize) -> Self {
        Arc::make_mut(&mut self.0).max_batch_bytes = bytes;
        self
    }

    /// For a [`Fallback`](steadfast::Fallback): a message that has no cause is sent with the reason `breaker_open`.
    #[must_use]
    pub fn for_fallback(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_fallback = true;
        self
    }

    /// Sends one message. The consumer's downstream sets the timeout.
    pub async fn post(self, message: Message) -> Result<(), Failure> {
        let response = self.send(request::single(&self.0.endpoint, message, self.0.is_fallback)).await?;
        response::judge(&self.0.statuses, response).await
    }

    /// Sends messages as one JSON array, for [`Handler::batch`](steadfast::Handler::batch). The answer's status is for
    /// all of them, unless it is 207 or a success with a JSON array, which holds a result for each.
    pub async fn post_batch(self, messages: Vec<Message>) -> Result<Vec<Result<(), Failure>>, Failure> {
        let Inner { endpoint, statuses, is_fallback, max_batch_bytes, .. } = &*self.0;
        let json = batch::encode(&messages, *is_fallback, *max_batch_bytes)?;
        let time_left = messages.first().map(Message::time_left).unwrap_or_default();
        let response = self.send(request::batch(endpoint, messages.len(), time_left, json)).await?;
        batch::judge(statuses, response, messages.len()).await
    }

    /// Sends a message and its cause, for a [dead-letter hook](steadfast::DeadLetters::hook). Any answer but 2xx is
    /// a plain error, since a slow-down would hold up the dead letters.
    pub async fn notify(self, message: Message) -> Result<(), Failure> {
        response::expect_success(self.send(request::single(&self.0.endpoint, message, false)).await?).await
    }

    /// GETs the URL, for a [health check](steadfast::Downstream::health_check). Only 2xx passes.
    pub async fn check_health(self) -> Result<(), Failure> {
        response::expect_success(self.send(request::health_check(&self.0.endpoint)).await?).await
    }

    async fn send(&self, request: request::Built) -> Result<Response<Incoming>, Failure> {
        let Inner { endpoint: Endpoint { server, .. }, client, setting, .. } = &*self.0;
        match client.request(request?).await {
            Ok(response) => Ok(response),
            Err(error) if error.is_connect() => {
                let cause = root_cause(&error).to_string();
                let remedy = if cause.contains("certificate") {
                    "check the server's certificate, or set SSL_CERT_FILE to trust a private CA".to_owned()
                } else {
                    format!("check `{setting}`, and that the service is running")
                };
                Err(Failure::unavailable(format!("cannot connect to {server}: {cause}; {remedy}")))
            }
            // The request may be what broke the connection, so it is not free of blame.
            Err(error) => Err(Failure::retry(format!("no answer from {server}: {}", root_cause(&error)))),
        }
    }
}

fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a dyn std::error::Error {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error)
}

/// The URL without its user, password and query.
impl fmt::Display for HttpHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0.endpoint.server, self.0.endpoint.uri.path())
    }
}

impl fmt::Debug for HttpHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HttpHandler({self})")
    }
}
