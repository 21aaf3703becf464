//! Whom to trust and what to present, over `rediss`.

use std::sync::Arc;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

/// The URL's options.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Tls {
    pub ca: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
    pub server_name: Option<String>,
}

impl Tls {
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
        let chain = certificates("certificate", certificate)?;
        let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable("key", "unencrypted key", &error))?;
        builder
            .with_client_auth_cert(chain, key)
            .map_err(|error| format!("`key=` cannot be used with `certificate=` ({error}); give a matching pair"))
    }

    fn roots(&self) -> Result<RootCertStore, String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(path) => certificates("ca", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err("no authority is trusted; set `ca=` to the server's, or install ca-certificates".to_owned());
        }
        Ok(roots)
    }
}

fn certificates(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    found
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| unusable(option, "certificate", &error))
}

/// Quotes neither the parser nor the path: the one can show a line of a key, and the other may be a pasted key.
fn unusable(option: &str, wanted: &str, error: &pem::Error) -> String {
    match error {
        pem::Error::Io(error) => format!("`{option}=` cannot be read ({error}); give the path of a PEM file"),
        _ => format!("`{option}=` holds no {wanted} in PEM form; check that it is the right file"),
    }
}
