//! The config file: text, then typed tables, then consumers that are ready to run.

mod consumer;
mod document;
mod error;
mod schema;
mod wording;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;

use steadfast::Downstream;

use consumer::Configured;
use document::Document;
pub use error::ConfigError;
use error::Mistake;

use crate::Service;
use crate::text::printable;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A config file that has passed every check that needs no network. It displays as a summary without secrets.
#[derive(Debug)]
pub struct Config {
    admin: Option<SocketAddr>,
    consumers: Vec<Configured>,
}

impl Config {
    /// Reads and checks a TOML file of at most 1 MiB. This blocks.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        read(path).and_then(|text| Self::parse(&text)).map_err(|error| error.in_file(path))
    }

    /// Checks the text of a config file.
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let document = Document::parse(text)?;
        Self::build(document.deserialize()?, &document).map_err(|mistake| document.locate(mistake))
    }

    /// Like [`load`](Self::load), but with only the Kafka consumers, or the one that is named. Each finishes what
    /// waits in its retry topics, and then ends.
    #[cfg(feature = "kafka")]
    pub fn load_drain(path: impl AsRef<Path>, consumer: Option<&str>) -> Result<Self, ConfigError> {
        let parse = |text: String| {
            Self::parse(&text)?;
            let document = Document::parse(&text)?;
            let mut file: schema::File = document.deserialize()?;
            file.consumers.retain(|name, table| {
                table.kafka = table.kafka.take().map(steadfast_kafka::Kafka::drain);
                table.kafka.is_some() && consumer.is_none_or(|wanted| wanted == name)
            });
            if file.consumers.is_empty() {
                let named = consumer.map(|name| format!(" named {name:?}")).unwrap_or_default();
                return Err(ConfigError::new(format!("has no Kafka consumer{named} to drain; see `steadfast check`")));
            }
            file.downstreams.retain(|name, _| file.consumers.values().any(|it| it.downstream.as_ref() == Some(name)));
            Self::build(file, &document).map_err(|mistake| document.locate(mistake))
        };
        read(path.as_ref()).and_then(parse).map_err(|error| error.in_file(path.as_ref()))
    }

    /// The service that the file describes.
    pub fn into_service(self) -> Service {
        let service = self.admin.into_iter().fold(Service::new(), Service::admin);
        self.consumers.into_iter().fold(service, |service, consumer| service.consumer(consumer.name, consumer.runner))
    }

    fn build(file: schema::File, document: &Document<'_>) -> Result<Self, Mistake> {
        let admin = file.admin.as_ref().map(admin_address).transpose()?;
        let downstreams = named_downstreams(file.downstreams)?;
        if file.consumers.is_empty() {
            let problem =
                "has no consumer; add a table such as [consumers.billing], with `kafka` or `amqp`, and `http`";
            return Err(Mistake::new("consumers", problem));
        }
        let consumers = file.consumers.into_iter().map(|(name, table)| {
            Configured::new(&name, table, &downstreams, document).map_err(|mistake| mistake.under("consumers", &name))
        });
        let consumers = consumers.collect::<Result<Vec<_>, _>>()?;
        for downstream in downstreams.keys() {
            if !consumers.iter().any(|consumer| consumer.downstream.as_ref() == Some(downstream)) {
                tracing::warn!(downstream, "no consumer uses this downstream; name it in a consumer's `downstream`");
            }
        }
        Ok(Self { admin, consumers })
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Configured { name, route, downstream, .. } in &self.consumers {
            let downstream = downstream.as_ref().map(|name| format!(" (downstream {name})")).unwrap_or_default();
            writeln!(f, "{}", printable(&format!("consumer {name}: {route}{downstream}")))?;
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

fn named_downstreams(tables: BTreeMap<String, Downstream>) -> Result<BTreeMap<String, Downstream>, Mistake> {
    let named = tables.into_iter().map(|(name, downstream)| {
        downstream.validate().map_err(|error| Mistake::from(error).under("downstreams", &name))?;
        Ok((name.clone(), downstream.name(name)))
    });
    named.collect()
}
