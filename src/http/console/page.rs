//! Serves the console's HTML, CSS and JavaScript, which are compiled into the binary from `page/`.

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::Redirect;
use axum::routing::get;

/// The page may load from and call only this listener. The last directive makes the browser refuse any string
/// that a script tries to use as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Expands lines of `content type: file names;` into an array of (URL path, content type, contents).
macro_rules! files {
    ($($kind:literal: $($name:literal),*;)*) => {
        [$($((concat!("/console/", $name), $kind, include_str!(concat!("page/", $name))),)*)*]
    };
}

pub fn router() -> Router {
    let assets = files! {
        "image/svg+xml": "icon.svg";
        "text/css; charset=utf-8": "style.css";
        "text/javascript; charset=utf-8":
            "app.js", "api.js", "chart.js", "connector.js", "contracts.js", "dom.js", "format.js", "health.js",
            "letters.js", "overview.js", "sandboxes.js", "tables.js", "tail.js", "trace.js";
    };
    let index = ("/console", "text/html; charset=utf-8", include_str!("page/index.html"));
    // The page's URLs are relative, and resolve correctly only if its own URL has no trailing slash.
    let mut router = Router::new().route("/console/", get(async || Redirect::temporary("../console")));
    for (path, content_type, contents) in assets.into_iter().chain([index]) {
        let serve =
            async move || ([(CONTENT_TYPE, content_type), (CONTENT_SECURITY_POLICY, POLICY)], contents);
        router = router.route(path, get(serve));
    }
    router
}
