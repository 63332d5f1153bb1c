//! The HTTP client of AWS's credential chain. The SDK's own would bring a second TLS library.

use std::time::Duration;

use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use outfall_kit::http::agent_config;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 1024 * 1024;

pub fn client() -> SharedHttpClient {
    http_client_fn(|settings, _| {
        SharedHttpConnector::new(Connector { connect_timeout: settings.connect_timeout() })
    })
}

#[derive(Clone, Copy, Debug)]
struct Connector {
    connect_timeout: Option<Duration>,
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let connector = *self;
        HttpConnectorFuture::new(async move {
            let answer = tokio::task::spawn_blocking(move || connector.send(request)).await;
            answer.map_err(|error| ConnectorError::other(error.into(), None))?.map_err(ConnectorError::io)
        })
    }
}

impl Connector {
    fn send(self, request: HttpRequest) -> Result<HttpResponse, Box<dyn std::error::Error + Send + Sync>> {
        let request = request.try_into_http1x()?.map(|body| body.bytes().unwrap_or_default().to_vec());
        // Plain HTTP is for this machine's own endpoints, whose answers no proxy may see.
        let proxy = ureq::Proxy::try_from_env().filter(|_| request.uri().scheme_str() == Some("https"));
        let config =
            agent_config().proxy(proxy).timeout_connect(self.connect_timeout).timeout_global(Some(TIMEOUT));
        let agent = config.build().new_agent();
        let answer = match request.method() == "GET" {
            true => agent.run(request.map(drop))?,
            false => agent.run(request)?,
        };
        let (head, mut body) = answer.into_parts();
        let body = body.with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?;
        Ok(ureq::http::Response::from_parts(head, SdkBody::from(body)).try_into()?)
    }
}
