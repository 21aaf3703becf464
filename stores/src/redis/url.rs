//! Reads the URL. No error quotes any of it, since a mistyped one can have its password anywhere.

use std::fmt;
use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;

use super::tls::Tls;

const DEFAULT_PORT: u16 = 6379;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub host: String,
    pub port: u16,
}

/// It has no `Debug`, for the password's sake.
pub(super) struct Url {
    pub seeds: Vec<Address>,
    pub user: Vec<u8>,
    pub password: Vec<u8>,
    pub database: u32,
    pub tls: Option<Tls>,
    pub prefix: Option<String>,
}

impl Url {
    /// The problem reads on from the setting's name.
    pub fn parse(url: &str) -> Result<Self, &'static str> {
        let (is_tls, rest) = match url.trim().split_once("://") {
            Some(("redis", rest)) => (false, rest),
            Some(("rediss", rest)) => (true, rest),
            _ => return Err("must start with redis://, or rediss:// for TLS"),
        };
        let (account, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if account.contains(['/', '?', '#']) || rest.contains('#') {
            return Err(
                "is ambiguous; within a password or an option, write / as %2F, ? as %3F, # as %23 and @ as %40",
            );
        }
        let (user, password) = match account.split_once(':') {
            Some(both) => both,
            None if account.is_empty() => ("", ""),
            None => return Err("has no colon before its @; write user:password@, or :password@"),
        };
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
        let seeds = hosts.split(',').map(Address::parse).collect::<Option<Vec<_>>>();
        let seeds = seeds.ok_or("has a bad host or port; write host:6379, or several with commas between them")?;
        let database = if database.is_empty() { Ok(0) } else { database.parse() };
        let database = database.map_err(|_| "has a path that is not a database's number; write one such as /0")?;
        if database != 0 && seeds.len() > 1 {
            return Err("names several nodes and a database, but a cluster has only database 0; remove the number");
        }
        let (tls, prefix) = parse_options(options)?;
        if !is_tls && tls != Tls::default() {
            return Err("has TLS options, but starts with redis://; write rediss://");
        }
        let [user, password] = [user, password].map(|text| percent_decode_str(text).collect());
        Ok(Self { seeds, user, password, database, tls: is_tls.then_some(tls), prefix })
    }
}

fn parse_options(options: &str) -> Result<(Tls, Option<String>), &'static str> {
    const UNKNOWN: &str = "has an unknown option; there are prefix=, ca=, certificate=, key= and server_name=";
    let (mut tls, mut prefix) = (Tls::default(), None);
    for option in options.split('&').filter(|option| !option.is_empty()) {
        let (name, value) = option.split_once('=').ok_or(UNKNOWN)?;
        let value = percent_decode_str(value).decode_utf8().map_err(|_| "has an option that is not UTF-8")?;
        let setting = match name {
            "prefix" => &mut prefix,
            "ca" => &mut tls.ca,
            "certificate" => &mut tls.certificate,
            "key" => &mut tls.key,
            "server_name" => &mut tls.server_name,
            _ => return Err(UNKNOWN),
        };
        if setting.replace(value.into_owned()).is_some() {
            return Err("has an option twice; remove one");
        }
    }
    if tls.certificate.is_some() != tls.key.is_some() {
        return Err("has only one of certificate= and key=; give both");
    }
    if tls.server_name.as_deref().is_some_and(|name| ServerName::try_from(name).is_err()) {
        return Err("has a server_name= that is not a host name");
    }
    Ok((tls, prefix))
}

impl Address {
    fn parse(text: &str) -> Option<Self> {
        let (host, port) = match text.strip_prefix('[') {
            Some(rest) => rest.split_once(']').filter(|(host, _)| host.parse::<Ipv6Addr>().is_ok())?,
            None => text.split_at(text.find(':').unwrap_or(text.len())),
        };
        let port = if port.is_empty() { DEFAULT_PORT } else { port.strip_prefix(':')?.parse().ok()? };
        (port != 0 && ServerName::try_from(host).is_ok()).then(|| Self { host: host.to_owned(), port })
    }

    /// A node that this one names. One whose host is not given shares this one's.
    pub fn peer(&self, host: &str, port: u16) -> Self {
        Self { host: if host.is_empty() { &self.host } else { host }.to_owned(), port }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
