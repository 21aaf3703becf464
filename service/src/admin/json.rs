//! JSON bodies, in and out.

use std::time::Duration;

use axum::body::to_bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for the longest key that Kafka takes by default, in base64.
const MAX_BODY_BYTES: usize = 2 << 20;
const MAX_BODY_WAIT: Duration = Duration::from_secs(10);

pub(super) struct Json<T>(pub T);

/// Why a request changed nothing, and what to do instead.
pub(super) struct Refusal(StatusCode, String);

impl Refusal {
    pub fn new(status: StatusCode, why: impl Into<String>) -> Self {
        Self(status, why.into())
    }

    pub fn bad_request(why: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, why.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(serde_json::json!({ "error": self.1 }))).into_response()
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let Ok(json) = serde_json::to_string_pretty(&self.0) else {
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        };
        let headers =
            [(CONTENT_TYPE, "application/json"), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
        (headers, for_a_terminal(&json)).into_response()
    }
}

/// JSON lets these controls through, and a producer's key could use them to drive or reorder an operator's screen.
fn for_a_terminal(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                escaped += &format!("\\u{:04x}", u32::from(character));
            }
            _ => escaped.push(character),
        }
    }
    escaped + "\n"
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        // No page can send this type to another origin without asking first, and nothing here says yes.
        let declared = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        if !declared.is_some_and(|declared| declared.trim().eq_ignore_ascii_case("application/json")) {
            let why = "the body must be JSON; send the header `content-type: application/json`";
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, why));
        }
        let body = tokio::time::timeout(MAX_BODY_WAIT, to_bytes(request.into_body(), MAX_BODY_BYTES))
            .await
            .map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body took over 10 s; send it at once"))?
            .map_err(|_| Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is cut off or over 2 MiB; send less"))?;
        // Serde would fill the fields from an array too, by position.
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(Refusal::bad_request("the body is not a JSON object; send one, in { and }"));
        }
        let mut json = serde_json::Deserializer::from_slice(&body);
        let value = serde_path_to_error::deserialize(&mut json).map_err(Refusal::bad_request)?;
        json.end().map_err(Refusal::bad_request)?;
        Ok(Self(value))
    }
}
