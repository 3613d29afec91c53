//! Who may ask: no page of another site, and with a key, only those who have it.

use super::error::{ApiError, ApiResult};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::uri::Authority;
use axum::middleware::Next;
use axum::response::Response;
use std::net::IpAddr;
use std::sync::Arc;
use subtle::ConstantTimeEq;

pub struct Guard {
    /// Whether the server listens on loopback alone.
    pub is_local: bool,
    pub key: Option<String>,
}

/// A page can point its own site's name at this machine, but the browser then still sends that name as the host.
fn is_loopback(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    let is_local =
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    is_local && !host.contains('@')
}

pub async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> ApiResult<Response> {
    let [host, origin, authorization] = ["host", "origin", "authorization"]
        .map(|name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default().to_owned()));
    let host = host.unwrap_or_default();
    if guard.is_local && !is_loopback(&host) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "the Host must be localhost or a loopback address"));
    } else if origin
        .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, site)| !site.eq_ignore_ascii_case(&host)))
    {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "pages of another Origin may not use this server"));
    }
    let given = authorization.as_deref().and_then(|value| value.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key);
    if guard.key.as_ref().is_some_and(|key| !bool::from(key.as_bytes().ct_eq(given.as_bytes()))) {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong").code("invalid_api_key"));
    }
    Ok(next.run(request).await)
}
