//! What can go wrong with a server, and the remedy.

use std::fmt::Display;

use redis::ServerError;

use super::url::Address;

pub(super) struct Fault {
    pub text: String,
    /// Whether a new connection may well succeed at once, as when the server closed an idle one.
    pub is_stale: bool,
}

impl Fault {
    pub fn new(node: &Address, problem: impl Display) -> Self {
        Self { text: format!("Redis at {node} {problem}"), is_stale: false }
    }

    pub fn stale(self) -> Self {
        Self { is_stale: true, ..self }
    }

    pub fn unintelligible(node: &Address) -> Self {
        Self::new(node, "does not answer as Redis does; check the port, and whether it needs rediss://")
    }

    pub fn refusal(node: &Address, error: &ServerError) -> Self {
        let said = format!("{} {}", error.code(), error.details().unwrap_or_default());
        // Redis 6 wraps what a script met in an error of its own.
        let is = |code: &str| error.code() == code || said.contains(&format!("-{code} "));
        let remedy = match () {
            () if is("NOAUTH") => "put the password in the URL, as redis://user:password@host",
            () if is("NOPERM") || said.contains("ACL") => {
                "allow this user the prefix's keys and +eval +evalsha +mget +set +del +select +asking +cluster|slots"
            }
            () if is("OOM") => "raise its `maxmemory`, or shorten `dedup.ttl`",
            () if is("READONLY") || is("MASTERDOWN") => "wait for the failover to end, or give the primary's address",
            () if is("MOVED") || is("ASK") => "it is in a cluster, so allow this user +cluster|slots",
            () if is("CLUSTERDOWN") => "wait for the failover to end, or bring the missing nodes back",
            () if is("LOADING") || is("BUSY") || is("TRYAGAIN") => "this should pass by itself",
            () if is("MISCONF") => "check that its disk is sound and has room",
            () if is("NOREPLICAS") => "bring its replicas back",
            () if is("DENIED") => "give the server a password, and put that in the URL",
            () if is_turned_away(error) => "raise its `maxclients`",
            () => "see the server's log",
        };
        let said = &said[..said.floor_char_boundary(200)];
        Self { is_stale: is("READONLY"), ..Self::new(node, format!("refused ({said}); {remedy}")) }
    }
}

pub(super) fn is_turned_away(error: &ServerError) -> bool {
    error.code() == "DENIED" || error.details().is_some_and(|details| details.starts_with("max number of clients"))
}
