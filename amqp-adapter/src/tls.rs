//! Whom to trust and what to present, over `amqps`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lapin::uri::{AMQPScheme, SASLMechanism};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;
use steadfast::Error;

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
        // Named, because rustls panics over its default in a program that has two providers.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
        let provider = rustls::crypto::ring::default_provider();
        let builder = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(|error| format!("TLS could not be set up: {error}"))?
            .with_root_certificates(self.roots()?);
        let (Some(certificate), Some(key)) = (&self.certificate, &self.key) else {
            return Ok(builder.with_no_client_auth());
        };
        let chain = certificates("tls.certificate", certificate)?;
        let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable("tls.key", "unencrypted key", &error))?;
        builder
            .with_client_auth_cert(chain, key)
            .map_err(|error| format!("`tls.key` cannot be used with `tls.certificate` ({error}); give a matching pair"))
    }

    fn roots(&self) -> Result<RootCertStore, String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(path) => certificates("tls.ca", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err("no authority is trusted; set `tls.ca` to the broker's, or install ca-certificates".to_owned());
        }
        Ok(roots)
    }
}

fn certificates(setting: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    found
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| unusable(setting, "certificate", &error))
}

/// Quotes neither the parser nor the path: the one can show a line of a key, and the other may be a pasted key.
fn unusable(setting: &str, wanted: &str, error: &pem::Error) -> String {
    match error {
        pem::Error::Io(error) => format!("`{setting}` cannot be read ({error}); give the path of a PEM file"),
        _ => format!("`{setting}` holds no {wanted} in PEM form; check that it is the right file"),
    }
}
