//! Lends Weir's own HTTP client to the ACME crate.

use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};

use super::Account;
use crate::upstream::{Fetch, UpstreamTls};

const PATIENCE: Duration = Duration::from_secs(20);

pub struct Transport(UpstreamTls);

impl Transport {
    pub fn to(account: &Account) -> Box<Transport> {
        Box::new(Transport(UpstreamTls {
            authorities: account.ca.clone(),
            ..UpstreamTls::default()
        }))
    }
}

impl HttpClient for Transport {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let tls = self.0.clone();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let Ok(body) = body.collect().await;
            let headers = head
                .headers
                .iter()
                .map(|(name, value)| (name.clone(), value.clone()));
            let fetch = Fetch {
                method: head.method,
                headers: headers.collect(),
                body: body.to_bytes(),
                tls,
                ..Fetch::get(PATIENCE)
            };
            let fetched = fetch.to(&head.uri.to_string()).await;
            let fetched = fetched.map_err(|cause| {
                Error::Other(format!("the authority cannot be reached: {cause}").into())
            })?;

            let (mut parts, ()) = http::Response::builder()
                .status(fetched.status)
                .body(())?
                .into_parts();
            parts.headers = fetched.headers;
            Ok(BytesResponse {
                parts,
                body: Box::new(Bytes::from(fetched.body)),
            })
        })
    }
}
