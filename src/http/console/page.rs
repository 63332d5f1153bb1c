//! The page's files. Its policy lets it load and call nothing but this listener, and has the browser
//! refuse any string that a script tries to use as markup.

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::Redirect;
use axum::routing::get;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($kind:literal: $($name:literal),*;)*) => {
        [$($((concat!("/console/", $name), $kind, include_str!(concat!("page/", $name))),)*)*]
    };
}

pub fn router() -> Router {
    let parts = files! {
        "image/svg+xml": "icon.svg";
        "text/css; charset=utf-8": "style.css";
        "text/javascript; charset=utf-8":
            "app.js", "api.js", "chart.js", "connector.js", "contracts.js", "dom.js", "format.js", "health.js",
            "letters.js", "overview.js", "sandboxes.js", "tail.js";
    };
    let start = Router::new().route("/console/", get(async || Redirect::temporary("../console")));
    let page = ("/console", "text/html; charset=utf-8", include_str!("page/index.html"));
    parts.into_iter().chain([page]).fold(start, |router, (path, kind, text)| {
        router
            .route(path, get(async move || ([(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY)], text)))
    })
}
