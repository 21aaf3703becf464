//! Reads a TLS client's authorities and certificate from PEM files.

use std::path::Path;
use std::sync::Arc;

use rustls::client::WantsClientCert;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};

/// A client's PEM files. Its methods read them, and so block. Read them for each connection, to pick up renewed ones.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    /// The authorities to trust in place of the system's.
    pub ca: Setting<'a>,
    /// The client's certificate chain, which is presented only if there is a key too.
    pub certificate: Setting<'a>,
    /// The certificate's private key.
    pub key: Setting<'a>,
}

/// A setting that may name a file. Errors give its name but never its value, which may be a pasted key.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    name: &'static str,
    path: Option<&'a Path>,
}

/// Starts a config, for a client that checks servers in its own way. End it with [`Files::identify`].
pub fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, String> {
    // Named, because rustls panics over its default in a program that has two providers.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
    let provider = rustls::crypto::ring::default_provider();
    ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .map_err(|error| format!("TLS could not be set up: {error}"))
}

impl Files<'_> {
    /// A config that checks the server's authority and name.
    pub fn load(&self) -> Result<ClientConfig, String> {
        self.identify(builder()?.with_root_certificates(self.roots()?))
    }

    /// The authorities to trust, of which there is at least one.
    pub fn roots(&self) -> Result<RootCertStore, String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match self.ca.path {
            Some(path) => certificates(self.ca.name, path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            let ca = self.ca.name;
            return Err(format!("no authority is trusted; set `{ca}` to the server's, or install ca-certificates"));
        }
        Ok(roots)
    }

    /// Ends a config with the client's certificate, if it has one.
    pub fn identify(&self, builder: ConfigBuilder<ClientConfig, WantsClientCert>) -> Result<ClientConfig, String> {
        let (Some(certificate_path), Some(key_path)) = (self.certificate.path, self.key.path) else {
            return Ok(builder.with_no_client_auth());
        };
        let (certificate, key) = (self.certificate.name, self.key.name);
        let chain = certificates(certificate, certificate_path)?;
        let secret =
            PrivateKeyDer::from_pem_file(key_path).map_err(|error| unusable(key, "unencrypted key", &error))?;
        builder
            .with_client_auth_cert(chain, secret)
            .map_err(|error| format!("`{key}` cannot be used with `{certificate}` ({error}); give a matching pair"))
    }
}

impl<'a> Setting<'a> {
    /// The name is as the user writes it, such as `tls.ca`.
    pub fn new(name: &'static str, path: Option<&'a impl AsRef<Path>>) -> Self {
        Self { name, path: path.map(AsRef::as_ref) }
    }
}

fn certificates(setting: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    found
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| unusable(setting, "certificate", &error))
}

/// Does not quote the parser, which can show a line of a key.
fn unusable(setting: &str, wanted: &str, error: &pem::Error) -> String {
    match error {
        pem::Error::Io(error) => format!("`{setting}` cannot be read ({error}); give the path of a PEM file"),
        _ => format!("`{setting}` holds no {wanted} in PEM form; check that it is the right file"),
    }
}
