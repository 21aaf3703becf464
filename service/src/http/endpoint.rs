use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use url::{Position, Url};

const EXAMPLE: &str = "\"http://127.0.0.1:8080/orders\"";

/// A URL, split into what is sent and what may be shown.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub uri: Uri,
    pub authorization: Option<HeaderValue>,
    /// The scheme, host and port, which hold no secret.
    pub server: String,
}

impl Endpoint {
    /// The error never repeats the URL, which may hold a password or a token.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let scheme = text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        if !matches!(scheme.as_deref(), Some("http" | "https")) {
            return Err(format!("must start with http:// or https://, as in {EXAMPLE}"));
        }
        if text.contains(|c: char| c.is_whitespace() || c.is_control() || c == '#') {
            return Err("holds a space, a control character or a `#`; remove it or percent-encode it".into());
        }
        let url = Url::parse(text).map_err(invalid)?;
        if url.port() == Some(0) {
            return Err(invalid("port 0"));
        }
        let server = url.origin().ascii_serialization();
        let uri = format!("{server}{}", &url[Position::BeforePath..]).parse().map_err(invalid)?;
        Ok(Self { uri, authorization: basic_authorization(&url)?, server })
    }

    pub fn uses_tls(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }
}

fn invalid(cause: impl std::fmt::Display) -> String {
    format!("is not a valid URL ({cause}); write it as in {EXAMPLE}, and percent-encode any password")
}

fn basic_authorization(url: &Url) -> Result<Option<HeaderValue>, String> {
    if url.username().is_empty() && url.password().is_none() {
        return Ok(None);
    }
    let encoded = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let credentials: Vec<u8> = percent_decode_str(&encoded).collect();
    let mut value = HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(credentials))).map_err(invalid)?;
    value.set_sensitive(true);
    Ok(Some(value))
}
