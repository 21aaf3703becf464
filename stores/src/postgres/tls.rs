//! Builds the TLS settings that a URL asks for.

use std::fmt::Display;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;

/// How much of the server's certificate is checked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Verify {
    Nothing,
    Authority,
    #[default]
    Name,
}

/// The files are read for each connection, so renewed certificates need no restart.
#[derive(Clone, Default)]
pub(super) struct Tls {
    pub verify: Verify,
    pub roots: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl Tls {
    /// This blocks.
    pub fn load(&self) -> Result<MakeRustlsConnect, String> {
        // Named, because rustls panics over its default in a program that has two providers.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
        let provider = Arc::new(ring::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| error.to_string())?;
        let any_name = |roots| Arc::new(AnyName { roots, algorithms });
        let builder = match self.verify {
            Verify::Name => builder.with_root_certificates(self.roots()?),
            Verify::Authority => builder.dangerous().with_custom_certificate_verifier(any_name(Some(self.roots()?))),
            Verify::Nothing => builder.dangerous().with_custom_certificate_verifier(any_name(None)),
        };
        let mut config = match self.certificate.as_ref().zip(self.key.as_ref()) {
            Some((certificate, path)) => {
                let key = PrivateKeyDer::from_pem_file(path).map_err(|error| unusable("sslkey", path, error))?;
                let config = builder.with_client_auth_cert(certificates("sslcert", certificate)?, key);
                config.map_err(|error| unusable("sslkey", path, error))?
            }
            None => builder.with_no_client_auth(),
        };
        // `sslnegotiation=direct` requires it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(MakeRustlsConnect::new(config))
    }

    fn roots(&self) -> Result<RootCertStore, String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.roots {
            Some(path) => certificates("sslrootcert", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err("no certificate authority was found; name a PEM file of them in `sslrootcert`".into());
        }
        Ok(roots)
    }
}

fn certificates(parameter: &str, path: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unusable(parameter, path, "it holds no certificate")),
        found => found.map_err(|error| unusable(parameter, path, error)),
    }
}

fn unusable(parameter: &str, path: &str, cause: impl Display) -> String {
    format!("`{parameter}` {path} cannot be used: {cause}; name a readable PEM file that is not encrypted")
}

/// Accepts a certificate for any name, and if there are no roots, from any authority.
#[derive(Debug)]
struct AnyName {
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&certificate, roots, intermediates, now, self.algorithms.all)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
