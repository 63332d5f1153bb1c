//! The level of this worker's log, which has one logger. Any name stands for it.

use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::{Answer, bad_request, body, ok};
use crate::worker::log;

fn level() -> Value {
    let (level, changed_at_ms) = log::level();
    json!({ "level": level.to_string().to_uppercase(), "last_modified": changed_at_ms })
}

pub async fn list() -> Answer {
    ok(json!({ "root": level() }))
}

pub async fn read() -> Answer {
    ok(level())
}

/// The names of Java's loggers mean nothing here, so only the root's level is taken.
pub async fn set(
    Path(logger): Path<String>,
    Query(query): Query<Vec<(String, String)>>,
    bytes: Bytes,
) -> Answer {
    let name = body(&bytes)?["level"].as_str().unwrap_or("?").to_ascii_lowercase().replace("fatal", "error");
    let level =
        name.parse().map_err(|_| bad_request("`level` is OFF, ERROR, WARN, INFO, DEBUG or TRACE."))?;
    let is_root = ["root", "outfall"].contains(&&*logger.to_ascii_lowercase());
    if is_root {
        log::set_level(level);
    }
    match query.iter().any(|(key, value)| key == "scope" && value.eq_ignore_ascii_case("cluster")) {
        true => Ok(StatusCode::NO_CONTENT.into_response()),
        false => ok(Vec::from_iter(is_root.then_some("root"))),
    }
}
