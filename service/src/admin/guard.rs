//! Keeps the controls from other machines, and from web pages that a browser on this one has open.

use std::net::{IpAddr, SocketAddr};

use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use super::json::Refusal;

pub(super) async fn controls(State(at): State<SocketAddr>, request: Request, next: Next) -> Result<Response, Refusal> {
    if !is_loopback(at.ip()) {
        return Err(forbidden(
            "controls and held keys are served only on loopback; set `admin.listen` to an address such as \
             \"127.0.0.1:9464\"",
        ));
    }
    check_caller(request.headers())?;
    Ok(next.run(request).await)
}

/// The status tells no more than metrics and readiness do, so it is as open as they are to a cluster.
pub(super) async fn status(State(at): State<SocketAddr>, request: Request, next: Next) -> Result<Response, Refusal> {
    if is_loopback(at.ip()) {
        check_caller(request.headers())?;
    }
    Ok(next.run(request).await)
}

fn check_caller(headers: &HeaderMap) -> Result<(), Refusal> {
    // A page whose name has been pointed at this machine is of the same origin to the browser, but still sends its name.
    let Some(host) = headers.get(HOST).and_then(|host| host.to_str().ok()).filter(|host| names_loopback(host)) else {
        return Err(forbidden("the Host header does not name this machine; use localhost, 127.0.0.1 or [::1]"));
    };
    let own_origin = format!("http://{host}");
    // A browser sends no Origin when a page embeds a URL.
    let is_embedded = headers.get_all("sec-fetch-site").iter().any(|site| site != "same-origin" && site != "none");
    if is_embedded || headers.get_all(ORIGIN).iter().any(|origin| *origin != own_origin) {
        return Err(forbidden("the request comes from a web page of another origin; use a client such as curl"));
    }
    Ok(())
}

/// The port may be any, since a tunnel changes it.
fn names_loopback(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host();
    name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

fn forbidden(why: &str) -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, why)
}
