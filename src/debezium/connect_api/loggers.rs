//! The handlers that read and set this worker's log level. Outfall has one logger, which the API calls `root`.

use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::request::{Parameters, has_parameter};
use crate::http::api::{ApiResult, bad_request, ok, parse_body};
use crate::worker::log;

pub async fn list() -> ApiResult {
    ok(json!({ "root": current_level() }))
}

/// Replies with the root's level for any logger name.
pub async fn read() -> ApiResult {
    ok(current_level())
}

fn current_level() -> Value {
    let (level, changed_at_ms) = log::level();
    json!({ "level": level.to_string().to_uppercase(), "last_modified": changed_at_ms })
}

/// Sets the level of `root` or `outfall`, and replies with the loggers that changed. A request for any other
/// logger, such as `io.debezium`, succeeds and changes nothing.
pub async fn set(Path(logger): Path<String>, Query(parameters): Query<Parameters>, body: Bytes) -> ApiResult {
    let request = parse_body(&body)?;
    // Log4j's FATAL has no counterpart here. A missing level must not parse, and an empty string would.
    let level_name = request["level"].as_str().unwrap_or("?").to_ascii_lowercase().replace("fatal", "error");
    let level =
        level_name.parse().map_err(|_| bad_request("`level` is OFF, ERROR, WARN, INFO, DEBUG or TRACE."))?;
    let mut changed_loggers = Vec::new();
    if logger.eq_ignore_ascii_case("root") || logger.eq_ignore_ascii_case("outfall") {
        log::set_level(level);
        changed_loggers.push("root");
    }
    // With `scope=cluster` the reply has no body, as in Kafka Connect. Still, only this worker's level changes.
    if has_parameter(&parameters, "scope", "cluster") {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    ok(changed_loggers)
}
