//! Whom to trust and what to present, over `amqps`.

use std::path::PathBuf;

use lapin::uri::{AMQPScheme, SASLMechanism};
use rustls::ClientConfig;
use serde::Deserialize;
use steadfast::Error;
use steadfast::adapter::tls::{Files, Setting};

use crate::nodes::Nodes;

/// Paths of PEM files.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { ca = \"ca.pem\" }")]
pub(crate) struct Tls {
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl Tls {
    pub fn check(&self, nodes: &Nodes) -> Result<(), Error> {
        match (&self.certificate, &self.key) {
            (Some(_), None) => return Err(Error::setting("amqp.tls.key", "is missing; a certificate needs its key")),
            (None, Some(_)) => return Err(Error::setting("amqp.tls.certificate", "is missing; a key needs one")),
            _ => {}
        }
        for (_, uri) in nodes.in_turn() {
            if uri.scheme == AMQPScheme::AMQP && (self.ca.is_some() || self.key.is_some()) {
                return Err(Error::setting("amqp.tls", "is set, but a URL starts with amqp://; write amqps://"));
            }
            if uri.query.auth_mechanism == Some(SASLMechanism::External) && self.certificate.is_none() {
                return Err(Error::setting("amqp.tls.certificate", "is missing; auth_mechanism=external needs one"));
            }
        }
        Ok(())
    }

    /// Reads the files, and so blocks. Each connection reads them anew, which picks up renewed certificates.
    pub fn load(&self) -> Result<ClientConfig, String> {
        let files = Files {
            ca: Setting::new("tls.ca", self.ca.as_ref()),
            certificate: Setting::new("tls.certificate", self.certificate.as_ref()),
            key: Setting::new("tls.key", self.key.as_ref()),
        };
        files.load()
    }
}
