//! Hands the current token to every open client.
//!
//! librdkafka asks for tokens by an event that only a poll delivers. The admin client cannot be polled, and the others
//! make blocking calls between polls, so tokens are pushed to them instead.

use std::ffi::{CString, c_char};
use std::ops::Deref;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::admin::AdminClient;
use rdkafka::bindings::rd_kafka_oauthbearer_set_token;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::producer::{Producer, ProducerContext, ThreadedProducer};
use rdkafka::types::{RDKafka, RDKafkaRespErr};

use crate::token::Token;

/// librdkafka multiplies the expiry by 1000.
const LATEST_EXPIRY_MILLIS: i64 = i64::MAX / 2000;

/// A client, whose handle is valid for as long as it lives.
pub(crate) trait Native: Send + Sync + 'static {
    fn handle(&self) -> *mut RDKafka;
}

impl<C: ConsumerContext + 'static> Native for BaseConsumer<C> {
    fn handle(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl<C: ProducerContext + 'static> Native for ThreadedProducer<C> {
    fn handle(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl<C: ClientContext + 'static> Native for AdminClient<C> {
    fn handle(&self) -> *mut RDKafka {
        self.inner().native_ptr()
    }
}

#[derive(Default)]
pub(crate) struct Keyring(Mutex<Ring>);

#[derive(Default)]
struct Ring {
    token: Option<Token>,
    clients: Vec<Arc<dyn Native>>,
}

/// A client that gets each new token.
pub(crate) struct Enrolled<T> {
    client: Arc<T>,
    keyring: Arc<Keyring>,
}

impl Keyring {
    pub fn enrol<T: Native>(self: &Arc<Self>, client: T) -> Enrolled<T> {
        let (client, mut ring) = (Arc::new(client), self.0.lock());
        ring.token.iter().for_each(|token| give(&*client, token));
        ring.clients.push(Arc::clone(&client) as _);
        Enrolled { client, keyring: Arc::clone(self) }
    }

    pub fn renew(&self, token: Token) {
        let mut ring = self.0.lock();
        ring.clients.iter().for_each(|client| give(&**client, &token));
        ring.token = Some(token);
    }

    pub fn has_token(&self) -> bool {
        self.0.lock().token.is_some()
    }
}

impl<T> Deref for Enrolled<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.client
    }
}

/// The ring lets go first, so that the client closes outside the lock, on its owner's thread.
impl<T> Drop for Enrolled<T> {
    fn drop(&mut self) {
        self.keyring.0.lock().clients.retain(|client| !std::ptr::addr_eq(&**client, &*self.client));
    }
}

/// Does no I/O. A token that has expired is refused, and the client waits for the next.
#[allow(unsafe_code)]
fn give(client: &dyn Native, token: &Token) {
    let c_string = |text: &String| CString::new(text.as_str()).unwrap_or_default();
    let value = c_string(&token.value);
    let extensions: Vec<_> = token.extensions.iter().flat_map(|(name, value)| [name, value]).map(c_string).collect();
    let mut pointers: Vec<_> = extensions.iter().map(|text| text.as_ptr()).collect();
    let expiry = token.expires_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
    let mut complaint: [c_char; 256] = [0; 256];
    // SAFETY: the client is alive, each string ends in NUL and outlives the call, which copies it, and each length is
    // that of its array.
    let result = unsafe {
        rd_kafka_oauthbearer_set_token(
            client.handle(),
            value.as_ptr(),
            i64::try_from(expiry).unwrap_or(i64::MAX).min(LATEST_EXPIRY_MILLIS),
            c"steadfast".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            complaint.as_mut_ptr(),
            complaint.len(),
        )
    };
    if result != RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR {
        tracing::debug!(?result, "a client did not take the token");
    }
}
