//! The JSON replies and errors that the guard, the Kafka Connect API and the console share.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;
use serde_json::{Value, json};

const UTF8_BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

pub type ApiResult = Result<Response, ApiError>;

/// An error reply in Kafka Connect's format, such as `{"error_code": 404, "message": "..."}`.
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> ApiError {
        ApiError { status, message: message.into() }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let body = json!({ "error_code": self.status.as_u16(), "message": self.message });
        (self.status, Json(body)).into_response()
    }
}

impl From<Fault> for ApiError {
    fn from(fault: Fault) -> ApiError {
        let status = match (fault.code, fault.class) {
            (Code::File, _) => StatusCode::BAD_REQUEST,
            (_, Class::Retry) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        ApiError::new(status, fault.for_file("FILE").to_string())
    }
}

pub fn bad_request(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, message)
}

/// Uses Kafka Connect's wording, as in "Connector orders not found".
pub fn not_found(kind: &str, name: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("{kind} {} not found", quoted(name).trim_matches('"')))
}

/// Replies with status 200 and `value` as JSON.
pub fn ok(value: impl Serialize) -> ApiResult {
    Ok(Json(value).into_response())
}

/// Parses a request's body as JSON, whatever its content type. An error gives only the line and column, because
/// serde's own message could quote a password.
pub fn parse_body(body: &[u8]) -> Result<Value, ApiError> {
    serde_json::from_slice(body.strip_prefix(UTF8_BYTE_ORDER_MARK).unwrap_or(body)).map_err(|error| {
        bad_request(format!("The body is not JSON, from line {}, column {}.", error.line(), error.column()))
    })
}
