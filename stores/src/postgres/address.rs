//! Reads a libpq URL. Nothing that this prints holds the password.

use std::error::Error as _;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

use super::tls::{Tls, Verify};

#[derive(Clone)]
pub(super) struct Address {
    pub config: Config,
    pub tls: Tls,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self, String> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err("is not a PostgreSQL URL; write postgres://user:password@host:5432/database".into());
        }
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        // Part of the password would be taken for a host or a user, and be shown in errors.
        if query.contains('@') || base.matches('@').count() > 1 {
            return Err("has a stray `@` or `?`; in a user, password or parameter, write them as %40 and %3F".into());
        }
        // The client library knows few of libpq's TLS parameters, so those are taken out.
        let (mut tls, mut mode, mut others) = (Tls::default(), None, Vec::new());
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let setting = match name {
                "sslmode" => &mut mode,
                "sslrootcert" => &mut tls.roots,
                "sslcert" => &mut tls.certificate,
                "sslkey" => &mut tls.key,
                _ => {
                    others.push(parameter);
                    continue;
                }
            };
            *setting = Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
        }
        let mut config: Config = format!("{base}?{}", others.join("&")).parse().map_err(|error| {
            match tokio_postgres::Error::source(&error) {
                // What follows an `&` in the password would be named as an unknown parameter.
                Some(cause) if !query.contains("password=") => format!("is not a valid URL: {cause}"),
                _ => "is not a valid URL; check its port and parameters, and write `&` in a password as %26".into(),
            }
        })?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err("names no host; write postgres://user:password@host:5432/database".into());
        }
        secure(&mut config, &mut tls, mode.as_deref())?;
        add_defaults(&mut config, query);
        Ok(Self { config, tls })
    }
}

fn secure(config: &mut Config, tls: &mut Tls, mode: Option<&str>) -> Result<(), String> {
    if tls.certificate.is_some() != tls.key.is_some() {
        return Err("has only one of `sslcert` and `sslkey`; give both".into());
    }
    let wants_tls = tls.roots.is_some() || tls.certificate.is_some();
    let trusts_system = tls.roots.take_if(|roots| roots == "system").is_some();
    let unless_roots_given = if tls.roots.is_some() { Verify::Authority } else { Verify::Nothing };
    let (mode, verify) = match mode {
        None if is_local(config) && !wants_tls => (SslMode::Disable, Verify::Nothing),
        None | Some("verify-full") => (SslMode::Require, Verify::Name),
        Some(_) if trusts_system => return Err("has `sslrootcert=system`, which needs `sslmode=verify-full`".into()),
        Some("verify-ca") if tls.roots.is_none() => {
            return Err("has `sslmode=verify-ca` and no authority; add `sslrootcert`, or use `verify-full`".into());
        }
        Some("require" | "verify-ca") => (SslMode::Require, unless_roots_given),
        Some("allow" | "prefer") => (SslMode::Prefer, unless_roots_given),
        Some("disable") => (SslMode::Disable, Verify::Nothing),
        Some(_) => {
            return Err("has an unknown `sslmode`; use verify-full, verify-ca, require, prefer or disable".into());
        }
    };
    // The server offers no TLS on a Unix socket, and libpq ignores `sslmode` there.
    let is_socket =
        config.get_hostaddrs().is_empty() && !config.get_hosts().iter().any(|it| matches!(it, Host::Tcp(_)));
    config.ssl_mode(if is_socket { SslMode::Disable } else { mode });
    tls.verify = verify;
    Ok(())
}

fn is_local(config: &Config) -> bool {
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
        #[cfg(unix)]
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

fn add_defaults(config: &mut Config, query: &str) {
    if config.get_application_name().is_none() {
        config.application_name("steadfast");
    }
    // Short enough to leave time for the next host.
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(Duration::from_secs(3));
    }
    // The library's two hours are longer than a firewall remembers an idle connection.
    if !query.contains("keepalives") {
        config.keepalives_idle(Duration::from_secs(30)).keepalives_interval(Duration::from_secs(5));
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |host: &Host| match host {
            Host::Tcp(name) => name.clone(),
            #[cfg(unix)]
            Host::Unix(folder) => folder.display().to_string(),
        };
        let hosts: Vec<_> = match self.config.get_hosts() {
            [] => self.config.get_hostaddrs().iter().map(IpAddr::to_string).collect(),
            hosts => hosts.iter().map(name).collect(),
        };
        let ports = self.config.get_ports();
        for (place, host) in hosts.iter().enumerate() {
            let port = ports.get(place).or(ports.first()).unwrap_or(&5432);
            write!(f, "{}{host}:{port}", if place == 0 { "" } else { "," })?;
        }
        self.config.get_dbname().map_or(Ok(()), |database| write!(f, "/{database}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_hosts_go_without_tls_unless_the_url_says_so() {
        for (rest, mode, verify) in [
            ("localhost", SslMode::Disable, Verify::Nothing),
            ("[::1]:5,127.0.0.1/db", SslMode::Disable, Verify::Nothing),
            ("%2Frun%2Fpostgresql?sslmode=require", SslMode::Disable, Verify::Nothing),
            ("db.example", SslMode::Require, Verify::Name),
            ("localhost,db.example", SslMode::Require, Verify::Name),
            ("localhost?hostaddr=192.0.2.1", SslMode::Require, Verify::Name),
            ("localhost?sslrootcert=system", SslMode::Require, Verify::Name),
            ("db.example?sslmode=require", SslMode::Require, Verify::Nothing),
            ("db.example?sslmode=require&sslrootcert=ca.pem", SslMode::Require, Verify::Authority),
            ("db.example?sslmode=disable", SslMode::Disable, Verify::Nothing),
        ] {
            let Address { config, tls } = Address::parse(&format!("postgres://{rest}")).unwrap();
            assert_eq!((config.get_ssl_mode(), tls.verify), (mode, verify), "{rest}");
        }
    }
}
