//! The config file: text, then typed tables, then consumers that are ready to run.

mod conditions;
mod consumer;
mod document;
mod downstreams;
mod error;
mod handler;
mod routes;
mod schema;
mod wording;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;

use steadfast::adapter::Source;

use consumer::{Configured, Parts, StandIn};
use document::Document;
use downstreams::Downstreams;
pub use error::ConfigError;
use error::{Mistake, Step};

use crate::Service;
use crate::text::printable;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A config file that has passed every check that needs no network. It displays as a summary without secrets.
#[derive(Debug)]
pub struct Config {
    admin: Option<SocketAddr>,
    consumers: Vec<Configured>,
    downstreams: Downstreams,
}

impl Config {
    /// Reads and checks a TOML file of at most 1 MiB. This blocks.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        read(path).and_then(|text| Self::parse(&text)).map_err(|error| error.in_file(path))
    }

    /// Checks the text of a config file.
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        Self::parse_whole(text, None)
    }

    /// Like [`parse`](Self::parse), but each consumer reads the source that `source` gives for its name, in place of
    /// its broker. With the in-memory broker, this tests a file's routes and policies.
    pub fn parse_with_sources<S: Source>(text: &str, source: impl Fn(&str) -> S) -> Result<Self, ConfigError> {
        Self::parse_whole(text, Some(&|name, parts: Parts| parts.runner(name, source(name))))
    }

    fn parse_whole(text: &str, stand_in: Option<StandIn<'_>>) -> Result<Self, ConfigError> {
        let document = Document::parse(text)?;
        let config = Self::build(document.file()?, &document, stand_in).map_err(|mistake| document.locate(mistake))?;
        for downstream in config.downstreams.unused() {
            let remedy = "name it in the `downstream` of a consumer, a route or a fallback";
            tracing::warn!(downstream, "no consumer uses this downstream; {remedy}");
        }
        Ok(config)
    }

    /// Like [`load`](Self::load), but with only the Kafka consumers, or the one that is named. Each finishes what
    /// waits in its retry topics, and then ends.
    #[cfg(feature = "kafka")]
    pub fn load_drain(path: impl AsRef<Path>, consumer: Option<&str>) -> Result<Self, ConfigError> {
        let parse = |text: String| {
            Self::parse(&text)?;
            let document = Document::parse(&text)?;
            let mut file = document.file()?;
            file.consumers.retain(|name, table| {
                table.kafka = table.kafka.take().map(steadfast_kafka::Kafka::drain);
                table.kafka.is_some() && consumer.is_none_or(|wanted| wanted == name)
            });
            if file.consumers.is_empty() {
                let named = consumer.map(|name| format!(" named {name:?}")).unwrap_or_default();
                return Err(ConfigError::new(format!("has no Kafka consumer{named} to drain; see `steadfast check`")));
            }
            Self::build(file, &document, None).map_err(|mistake| document.locate(mistake))
        };
        read(path.as_ref()).and_then(parse).map_err(|error| error.in_file(path.as_ref()))
    }

    /// The service that the file describes.
    pub fn into_service(self) -> Service {
        let service = self.admin.into_iter().fold(Service::new(), Service::admin);
        let service = self.downstreams.into_used().fold(service, |service, (name, it)| service.downstream(name, it));
        self.consumers.into_iter().map(|consumer| consumer.member).fold(service, Service::member)
    }

    fn build(file: schema::File, document: &Document<'_>, stand_in: Option<StandIn<'_>>) -> Result<Self, Mistake> {
        let admin = file.admin.as_ref().map(admin_address).transpose()?;
        let mut downstreams = Downstreams::new(file.downstreams, file.health_checks)?;
        if file.consumers.is_empty() {
            let problem =
                "has no consumer; add a table such as [consumers.billing], with `kafka` or `amqp`, and `http`";
            return Err(Mistake::new("consumers", problem));
        }
        let consumers = file.consumers.into_iter().map(|(name, table)| {
            let configured = Configured::new(&name, table, &mut downstreams, document, stand_in);
            configured.map_err(|mistake| mistake.under("consumers", &*name))
        });
        let consumers = consumers.collect::<Result<Vec<_>, _>>()?;
        Ok(Self { admin, consumers, downstreams })
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in self.consumers.iter().flat_map(|consumer| &consumer.summary).chain(&self.downstreams.summary) {
            writeln!(f, "{}", printable(line))?;
        }
        match self.admin {
            Some(address) => write!(f, "admin server: http://{address}"),
            None => write!(f, "admin server: off"),
        }
    }
}

fn read(path: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| ConfigError::new(format!("cannot be read: {error}; give the path of a readable TOML file")))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(ConfigError::new("is larger than 1 MiB, the most for a config file; check the path"));
    }
    String::from_utf8(bytes).map_err(|error| {
        ConfigError::new("is not UTF-8 text; save the file as UTF-8, not as UTF-16 or ANSI")
            .at(error.as_bytes(), Some(error.utf8_error().valid_up_to()))
    })
}

fn admin_address(admin: &schema::Admin) -> Result<SocketAddr, Mistake> {
    let problem = "must be an IP address and a port, such as \"127.0.0.1:9464\"";
    admin.listen.parse().map_err(|_| Mistake::new("admin.listen", problem))
}
