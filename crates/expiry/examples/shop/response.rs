//! HTTP responses, and the conversion of errors to status codes.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

pub type ApiResult<T> = Result<Json<T>, ApiError>;

pub struct ApiError(StatusCode, String);

impl ApiError {
    pub fn invalid_input(cause: impl Display) -> Self {
        Self(StatusCode::UNPROCESSABLE_ENTITY, cause.to_string())
    }

    pub fn state_conflict(cause: impl Display) -> Self {
        Self(StatusCode::CONFLICT, cause.to_string())
    }
}

impl From<sqlx::Error> for ApiError {
    fn from(error: sqlx::Error) -> Self {
        if matches!(error, sqlx::Error::RowNotFound) {
            return Self(StatusCode::NOT_FOUND, "not found".to_owned());
        }
        tracing::error!(%error, "a request failed");
        Self(StatusCode::INTERNAL_SERVER_ERROR, "the database failed".to_owned())
    }
}

/// An invalid date, time or time zone.
impl From<jiff::Error> for ApiError {
    fn from(error: jiff::Error) -> Self {
        Self::invalid_input(error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(serde_json::json!({ "error": self.1 }))).into_response()
    }
}
