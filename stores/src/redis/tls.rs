//! Whom to trust and what to present, over `rediss`.

use rustls::ClientConfig;
use steadfast::adapter::tls::{Files, Setting};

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
        let files = Files {
            ca: Setting::new("ca=", self.ca.as_ref()),
            certificate: Setting::new("certificate=", self.certificate.as_ref()),
            key: Setting::new("key=", self.key.as_ref()),
        };
        files.load()
    }
}
