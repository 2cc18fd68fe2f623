//! The response of a route with `files`: finds the file, and sends the head.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tracing::warn;

use super::compression::{Encoder, Encoders};
use super::content_encoding::{self, Coding};
use super::context::{Decided, Origin, RequestContext};
use super::error_response;
use super::file_body::{FileBody, content_range};
use super::file_conditions::{Selection, Validators};
use super::local_reply::Response;
use crate::engine::Permit;
use crate::limit::Time;
use crate::policy::Files;
use crate::request::Head;
use crate::server::Downstream;
use crate::static_files::{Lookup, OpenFile};
use crate::telemetry::log::Throttle;
use crate::wire::HeaderBuf;

/// A browser reads a backslash as a slash, so `/\host` in a `Location` would lead to another site.
const NOT_IN_A_LOCATION: &AsciiSet = &CONTROLS.add(b'\\');

static DISK_WARNINGS: Throttle = Throttle::new();

/// One admitted request on a route with `files`.
pub struct FileResponder<'a, 'e> {
    pub context: RequestContext<'a>,
    pub encoders: &'a Arc<Encoders>,
    pub client: &'a mut Downstream,
    pub permit: &'a mut Permit<'e>,
    pub now: Time,
}

/// A response whose head has been sent.
pub struct Begun {
    pub status: u16,
    /// What is still to be sent.
    pub body: Option<FileBody>,
}

impl FileResponder<'_, '_> {
    /// Returns `None`, and sends nothing, if the request is for the route's upstream.
    pub async fn begin(mut self, files: &Arc<Files>) -> Option<Begun> {
        // A request that was admitted for its file has no slot at the upstream.
        let may_forward = files.has_upstream && !self.permit.info().has_file;
        let is_read = matches!(self.client.request().method, Method::GET | Method::HEAD);
        if may_forward && (!is_read || self.permit.has_slot()) {
            return None;
        }
        if !is_read {
            return Some(
                self.fail(
                    405,
                    "files can only be read",
                    Some(("Allow", "GET, HEAD".into())),
                )
                .await,
            );
        }
        let vars = self.context.decided(self.client, self.permit.info()).vars();
        let target = vars.upstream_target(self.permit.route()).into_owned();
        let path = Head {
            target: &target,
            ..vars.head
        }
        .path();
        let accepted = content_encoding::accepted_precompressed(vars.head.headers);
        let found = self
            .context
            .engine
            .state
            .files
            .find(files, path, &accepted, self.now)
            .await;
        Some(match found {
            Lookup::File(file) => self.send_file(file).await,
            Lookup::NeedsSlash => self.redirect_to_folder().await,
            _ if may_forward => return None,
            Lookup::Missing => self.fail(404, "there is no such file", None).await,
            Lookup::Forbidden => {
                self.fail(403, "this file or folder is not served", None)
                    .await
            }
            Lookup::Failed(error) => {
                if DISK_WARNINGS.allows(Duration::from_secs(10), self.now) {
                    warn!("cannot read a file under {}: {error}", files.root.display());
                }
                self.fail(503, "the file cannot be read at the moment", None)
                    .await
            }
        })
    }

    /// Tells the limits of the response's status.
    async fn settle(&mut self, status: u16) {
        let scheme = self.context.caller.scheme;
        self.permit
            .responded_locally(status, scheme, self.now)
            .await;
    }

    async fn respond(&mut self, status: u16, make: impl FnOnce(&Decided<'_>) -> Response) -> Begun {
        self.settle(status).await;
        self.context
            .respond(self.client, self.permit.info(), make, self.now)
            .await;
        Begun { status, body: None }
    }

    async fn fail(
        &mut self,
        status: u16,
        detail: &str,
        header: Option<(&'static str, String)>,
    ) -> Begun {
        let make = |request: &Decided<'_>| {
            let mut response = error_response::of_status(request, status, detail);
            if let Some((name, value)) = header {
                response.headers.add(name, value);
            }
            response
        };
        Box::pin(self.respond(status, make)).await
    }

    async fn redirect_to_folder(&mut self) -> Begun {
        let make = |request: &Decided<'_>| {
            let (path, query) = request.head.target.split_at(request.head.path().len());
            let path = percent_encode(path, NOT_IN_A_LOCATION).to_string();
            let path = path.trim_matches('/').as_bytes();
            let slash: &[u8] = if path.is_empty() { b"" } else { b"/" };
            let mut response = Response::new(301, Origin::Route(None));
            response
                .headers
                .add_chunks("Location", &[slash, path, b"/", query]);
            response
        };
        Box::pin(self.respond(301, make)).await
    }

    async fn send_file(&mut self, file: Arc<OpenFile>) -> Begun {
        let (validators, length) = (Validators::of(&file), file.length);
        let mut headers = self.describe(&file, &validators);
        let (status, body) = match validators.select(&self.client.request().headers, length) {
            Selection::PreconditionFailed => {
                return self
                    .fail(
                        412,
                        "the file is not the version that the request names",
                        None,
                    )
                    .await;
            }
            Selection::Unsatisfiable => {
                let header = ("Content-Range", format!("bytes */{length}"));
                return self
                    .fail(416, "the file has no such range", Some(header))
                    .await;
            }
            Selection::NotModified => (StatusCode::NOT_MODIFIED, None),
            Selection::Whole => {
                headers.add_spelled("Content-Type", file.media_type.as_bytes());
                headers.add_spelled("Accept-Ranges", b"bytes");
                (StatusCode::OK, Some(FileBody::of_range(file, 0..length)))
            }
            Selection::Ranges(ranges) if ranges.len() == 1 => {
                headers.add("Content-Type", file.media_type);
                headers.add("Content-Range", content_range(&ranges[0], length));
                (
                    StatusCode::PARTIAL_CONTENT,
                    Some(FileBody::of_range(file, ranges[0].clone())),
                )
            }
            Selection::Ranges(ranges) => {
                let boundary = format!("{:032x}", fastrand::u128(..));
                headers.add(
                    "Content-Type",
                    format!("multipart/byteranges; boundary={boundary}"),
                );
                (
                    StatusCode::PARTIAL_CONTENT,
                    Some(FileBody::of_ranges(file, ranges, &boundary)),
                )
            }
        };
        self.send_head(status, headers, body).await
    }

    /// The headers that every successful response for the file has.
    fn describe(&self, file: &OpenFile, validators: &Validators) -> HeaderBuf {
        let mut headers = HeaderBuf::default();
        headers.add_spelled(
            "Last-Modified",
            httpdate::fmt_http_date(validators.modified).as_bytes(),
        );
        headers.add_spelled("ETag", validators.etag.as_bytes());
        if let Some(variant) = file.precompressed {
            headers.add("Content-Encoding", variant.coding);
        }
        if file.has_precompressed {
            content_encoding::vary(&mut headers);
        }
        // A shared cache would otherwise give a protected file to anyone. The route that protects it may not be
        // the one that serves it, so this goes by the client's credentials.
        if self.permit.info().identity.is_authenticated() {
            headers.add("Cache-Control", "private");
        }
        headers
    }

    async fn send_head(
        &mut self,
        status: StatusCode,
        mut headers: HeaderBuf,
        mut body: Option<FileBody>,
    ) -> Begun {
        self.settle(status.as_u16()).await;
        headers.framing.length = body.as_ref().map(FileBody::length);
        let request = self.context.decided(self.client, self.permit.info());
        request.add_headers(
            &mut headers,
            Origin::Route(None),
            (status.as_u16(), None),
            self.now,
        );
        if self.permit.route().options.compress {
            self.compress(status, &mut headers, body.as_mut());
        }
        body =
            body.filter(|body| body.length() > 0 && self.client.request().method != Method::HEAD);
        let written = self
            .client
            .write_head(status, None, headers, body.is_none())
            .await;
        Begun {
            status: status.as_u16(),
            body: body.filter(|_| written.is_ok()),
        }
    }

    /// Has the body compressed if it is fit for that, and makes `headers` say so.
    fn compress(&self, status: StatusCode, headers: &mut HeaderBuf, body: Option<&mut FileBody>) {
        let request = self.client.request();
        let is_small = headers
            .framing
            .length
            .is_some_and(|length| length < content_encoding::LEAST);
        if is_small || !content_encoding::is_compressible(status, headers) {
            return;
        }
        content_encoding::vary(headers);
        let Some(body) = body else {
            return content_encoding::confirm_copy(headers, request);
        };
        if let Some(coding) = Coding::wanted_by(request) {
            let client = self.context.policy().client_ip.id(self.context.caller.ip);
            body.encoder = Encoder::start(self.encoders, client, self.client.guard(), coding);
            if body.encoder.is_some() {
                coding.announce(headers, request.version);
            }
        }
    }
}
