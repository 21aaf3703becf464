//! A handler that POSTs each message to an HTTP service.

mod client;
mod endpoint;
mod request;
mod response;

use std::fmt;
use std::sync::Arc;

use steadfast::{Error, Failure, Message};

use client::Client;
use endpoint::Endpoint;

/// POSTs each message's payload to one URL. Clones share a pool of connections.
///
/// | Answer | Result |
/// |---|---|
/// | 2xx | done |
/// | 400, 409, 410, 413, 415, 422 | [`Failure::reject`] |
/// | 429 | [`Failure::retry_after`], by `Retry-After` and at least 1 s |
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

struct Inner {
    endpoint: Endpoint,
    client: Client,
}

impl HttpHandler {
    /// A handler for an `http` or `https` URL. A user and password in it are sent as Basic authentication.
    ///
    /// It opens no connection. For `https` it reads the system's root certificates, which blocks.
    pub fn new(url: &str) -> Result<Self, Error> {
        let bad_url = |problem| Error::setting("http.url", problem);
        let endpoint = Endpoint::parse(url).map_err(bad_url)?;
        let client = client::build(endpoint.uses_tls()).map_err(bad_url)?;
        Ok(Self(Arc::new(Inner { endpoint, client })))
    }

    /// Sends one message. The consumer's downstream sets the timeout.
    pub async fn post(self, message: Message) -> Result<(), Failure> {
        let Inner { endpoint, client } = &*self.0;
        let server = &endpoint.server;
        match client.request(request::build(endpoint, message)?).await {
            Ok(response) => response::judge(response).await,
            Err(error) if error.is_connect() => {
                let cause = root_cause(&error).to_string();
                let remedy = if cause.contains("certificate") {
                    "check the server's certificate, or set SSL_CERT_FILE to trust a private CA"
                } else {
                    "check `http.url`, and that the service is running"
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
