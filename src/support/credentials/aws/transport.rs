//! Lets the AWS SDK send its requests through Outfall's HTTP client. The SDK's own client would add a second
//! TLS library to the binary.

use std::error::Error;
use std::time::Duration;

use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;

use crate::support::http_client::{Client, Options, Request};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: u64 = 1024 * 1024;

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
        HttpConnectorFuture::new(async move { connector.send(request).await.map_err(ConnectorError::io) })
    }
}

impl Connector {
    async fn send(self, sdk_request: HttpRequest) -> Result<HttpResponse, Box<dyn Error + Send + Sync>> {
        let client = Client::new(Options {
            connect_timeout: self.connect_timeout,
            // The SDK uses plain HTTP only for the instance's and the container's own endpoints. Their
            // replies hold credentials, which a proxy must not see.
            uses_proxy: sdk_request.uri().starts_with("https://"),
            ..Options::new(TIMEOUT, MAX_REPLY_BYTES)
        });
        let body = sdk_request.body().bytes().unwrap_or_default();
        let mut request = Request::new(sdk_request.method(), sdk_request.uri()).body(body);
        for (name, value) in sdk_request.headers() {
            request = request.header(name, value);
        }

        let reply = client.send(request).await?;
        let mut response = HttpResponse::new(reply.status.try_into()?, SdkBody::from(reply.body));
        *response.headers_mut() = reply.headers.try_into()?;
        Ok(response)
    }
}
