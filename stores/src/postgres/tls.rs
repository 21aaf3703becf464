//! Builds the TLS settings that a URL asks for.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme};
use steadfast::adapter::tls::{self, Files, Setting};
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
        let files = Files {
            ca: Setting::new("sslrootcert", self.roots.as_ref()),
            certificate: Setting::new("sslcert", self.certificate.as_ref()),
            key: Setting::new("sslkey", self.key.as_ref()),
        };
        let builder = tls::builder()?;
        let algorithms = builder.crypto_provider().signature_verification_algorithms;
        let any_name = |roots| Arc::new(AnyName { roots, algorithms });
        let mut config = files.identify(match self.verify {
            Verify::Name => builder.with_root_certificates(files.roots()?),
            Verify::Authority => builder.dangerous().with_custom_certificate_verifier(any_name(Some(files.roots()?))),
            Verify::Nothing => builder.dangerous().with_custom_certificate_verifier(any_name(None)),
        })?;
        // `sslnegotiation=direct` requires it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(MakeRustlsConnect::new(config))
    }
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
