//! The addresses of a cluster's nodes, and whose turn it is.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lapin::uri::AMQPUri;
use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use steadfast::Error;

/// With the broker's default of 60 s, a silent broker goes unnoticed for two minutes.
const HEARTBEAT_SECONDS: u16 = 15;

/// One URL or several, as written. They hold passwords, so there is no `Debug`.
#[derive(Clone)]
pub(crate) struct Urls(pub Vec<String>);

pub(crate) struct Nodes {
    uris: Vec<AMQPUri>,
    /// The one to try first, so that both of a consumer's connections go to a node that works.
    preferred: AtomicUsize,
}

impl Nodes {
    pub fn parse(urls: &Urls) -> Result<Self, Error> {
        let uris = urls.0.iter().map(|url| parse(url)).collect::<Result<Vec<_>, _>>()?;
        let Some(first) = uris.first() else { return Err(Error::setting("amqp.url", "must have at least one URL")) };
        if uris.iter().any(|uri| uri.vhost != first.vhost) {
            return Err(Error::setting("amqp.url", "names several virtual hosts; give each node the same one"));
        }
        Ok(Self { uris, preferred: AtomicUsize::new(0) })
    }

    /// Each node once, from the preferred one on, with its place in the list.
    pub fn in_turn(&self) -> impl Iterator<Item = (usize, &AMQPUri)> {
        self.uris.iter().enumerate().cycle().skip(self.preferred.load(Relaxed) % self.uris.len()).take(self.uris.len())
    }

    pub fn prefer(&self, place: usize) {
        self.preferred.store(place, Relaxed);
    }

    /// A node that is cut off from its cluster may still take connections, so a fault passes the turn on.
    pub fn pass_turn(&self) {
        self.preferred.fetch_add(1, Relaxed);
    }

    pub fn vhost(&self) -> &str {
        self.uris.first().map_or("/", |uri| &uri.vhost)
    }
}

/// The nodes' addresses.
impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.uris.iter().map(address).collect::<Vec<_>>().join(", "))
    }
}

/// A node's address, without the account.
pub(crate) fn address(uri: &AMQPUri) -> String {
    let (host, port) = (&uri.authority.host, uri.authority.port);
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn parse(url: &str) -> Result<AMQPUri, Error> {
    // A bare `/` or `?` in a password would turn the rest of it into a host or virtual host, which messages name.
    let after_host = url.split_once("://").and_then(|(_, rest)| rest.split_once(['/', '?']));
    let password_is_cut = after_host.is_some_and(|(_, rest)| rest.contains('@'));
    // The parser's own message could quote part of a password.
    let mut uri: AMQPUri = url.parse().ok().filter(|_| !password_is_cut).ok_or_else(|| {
        Error::setting(
            "amqp.url",
            "is not an AMQP URL; write amqp://user:password@host:5672/vhost, with special characters percent-encoded, \
             or a list of such URLs",
        )
    })?;
    // `amqp://host/` names the empty virtual host, which RabbitMQ cannot have.
    if uri.vhost.is_empty() {
        uri.vhost = "/".to_owned();
    }
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    Ok(uri)
}

impl<'de> Deserialize<'de> for Urls {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OneOrMany)
    }
}

struct OneOrMany;

impl<'de> Visitor<'de> for OneOrMany {
    type Value = Urls;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a URL such as \"amqp://localhost:5672\", or a list of them")
    }

    fn visit_str<E>(self, url: &str) -> Result<Urls, E> {
        Ok(Urls(vec![url.to_owned()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Urls, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Urls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_is_tried_once_from_the_preferred_one_on() {
        let nodes = Nodes::parse(&Urls(["amqp://a", "amqp://b:1", "amqps://[::1]"].map(Into::into).into())).unwrap();
        let turn = || nodes.in_turn().map(|(_, uri)| address(uri)).collect::<Vec<_>>();
        nodes.prefer(2);
        assert_eq!(turn(), ["[::1]:5671", "a:5672", "b:1"]);
        nodes.pass_turn();
        assert_eq!(turn(), ["a:5672", "b:1", "[::1]:5671"]);
    }
}
