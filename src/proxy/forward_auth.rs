//! Asks a sign-on service, such as oauth2-proxy, whether a request may go on.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::{CONTENT_TYPE, COOKIE, LOCATION, SET_COOKIE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use tracing::warn;

use super::forwarded_headers::is_forwarding_header;
use super::hop_by_hop::HopByHop;
use crate::clock;
use crate::engine::{AuthService, CappedWork, Refusal};
use crate::fair_cap::Cap;
use crate::policy::{AuthKind, AuthResponse, ForwardAuth, Policy, SignIn};
use crate::request::Request;
use crate::telemetry::log::Throttle;
use crate::upstream::{HttpCall, HttpResponse, Service};

/// The timeout for each of resolving, connecting and the exchange.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The most calls in progress to one service. Each takes a connection.
const MAX_CALLS: usize = 1_024;
/// The largest body of the service's response, in bytes.
const MAX_RESPONSE: usize = 256 << 10;
/// The longest name of a user, in bytes.
const MAX_USER: usize = 512;
/// The starts of the names of headers that the service does not get. They describe a body, which is not sent,
/// or would change the form of the service's response, or could pose as Weir's own.
const WITHHELD: [&str; 9] = [
    "host",
    "content-",
    "transfer-encoding",
    "expect",
    "accept-encoding",
    "if-",
    "range",
    "x-forwarded-",
    "x-original-",
];

/// The client of one service.
struct Client {
    name: String,
    settings: ForwardAuth,
    service: Service,
    calls: CappedWork<MAX_CALLS>,
    warnings: Throttle,
}

/// The client of all the services in a policy's `auth`. It keeps their connections open.
pub fn auth_service(policy: &Policy) -> AuthService {
    let clients = policy.auth.iter().map(|auth| match &auth.kind {
        AuthKind::Basic(_) => None,
        AuthKind::Forward(settings) => Some(Arc::new(Client {
            name: auth.name.clone(),
            settings: settings.clone(),
            service: Service::new(settings.url.clone()),
            calls: CappedWork::default(),
            warnings: Throttle::new(),
        })),
    });
    let clients: Vec<_> = clients.collect();
    let client_ip = policy.client_ip.clone();
    Arc::new(move |auth, request| {
        let Some(client) = clients[auth].clone() else {
            return std::future::ready(Err(Refusal::SignInDown)).boxed();
        };
        let call = HttpCall {
            headers: client.headers_for(request),
            max_response: MAX_RESPONSE,
            ..HttpCall::get(TIMEOUT)
        };
        let sign_in_page = client.sign_in_page(request);
        let address = client_ip.id(request.ip);
        async move {
            let asking = client.ask(auth, &call, sign_in_page);
            let asked = client.calls.run(address, asking).await;
            asked.unwrap_or(Err(Refusal::Full(Cap::SignIns)))
        }
        .boxed()
    })
}

impl Client {
    /// The request's own headers, and those that tell the service what was requested.
    fn headers_for(&self, request: &Request<'_>) -> Vec<(HeaderName, HeaderValue)> {
        let head = request.head;
        let hop_by_hop = HopByHop::of(head.headers);
        let is_passed = |name: &HeaderName| {
            let dashed = name.as_str().replace(['_', '.'], "-");
            let is_set_by_service = name != "authorization"
                && self.settings.copy_headers.iter().any(|own| *own == *dashed);
            !(name == COOKIE
                || hop_by_hop.contains(name)
                || is_forwarding_header(name)
                || is_set_by_service
                || WITHHELD.iter().any(|start| dashed.starts_with(start)))
        };
        let own = head.headers.iter().filter(|(name, _)| is_passed(name));
        // HTTP/2 may split the cookies over several lines.
        let cookies: Vec<&[u8]> = head
            .headers
            .get_all(COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        let (cookies, ip) = (cookies.join(&b"; "[..]), request.ip.to_string());
        let added = [
            ("cookie", &cookies[..]),
            ("x-forwarded-method", head.method.as_bytes()),
            ("x-forwarded-proto", head.scheme.word().as_bytes()),
            ("x-forwarded-host", head.authority),
            ("x-forwarded-uri", head.target),
            ("x-forwarded-for", ip.as_bytes()),
            ("x-real-ip", ip.as_bytes()),
        ];
        let added = added.into_iter().filter(|(_, value)| !value.is_empty());
        let added = added.filter_map(|(name, value)| {
            Some((
                HeaderName::from_static(name),
                HeaderValue::from_bytes(value).ok()?,
            ))
        });
        own.map(|(name, value)| (name.clone(), value.clone()))
            .chain(added)
            .collect()
    }

    /// Where the request is redirected after a 401. `None` unless it is a browser's, and the service needs that.
    fn sign_in_page(&self, request: &Request<'_>) -> Option<HeaderValue> {
        let start = self
            .settings
            .sign_in_url
            .filter(|_| request.head.is_page())?;
        format!(
            "{start}{}",
            percent_encode(request.head.target, NON_ALPHANUMERIC)
        )
        .try_into()
        .ok()
    }

    async fn ask(
        &self,
        auth: usize,
        call: &HttpCall,
        sign_in_page: Option<HeaderValue>,
    ) -> Result<SignIn, Refusal> {
        let response = self
            .service
            .call(call)
            .await
            .map_err(|cause| self.failure(&cause))?;
        match response.status {
            200..=299 => Ok(SignIn {
                auth,
                user: self.user(&response.headers)?,
                headers: picked(&response.headers, &self.settings.copy_headers),
                cookies: response
                    .headers
                    .get_all(SET_COOKIE)
                    .iter()
                    .cloned()
                    .collect(),
            }),
            301..=303 | 307 | 308 | 401 | 403 => Err(Refusal::NotSignedIn(Arc::new(relayed(
                response,
                sign_in_page,
            )))),
            status => Err(self.failure(&format!("it has responded with {status}"))),
        }
    }

    fn user(&self, headers: &HeaderMap) -> Result<Option<String>, Refusal> {
        let mut values = self
            .settings
            .user_headers
            .iter()
            .filter_map(|name| headers.get(name));
        let Some(value) = values.find(|value| !value.is_empty()) else {
            return Ok(None);
        };
        match str::from_utf8(value.as_bytes()) {
            Ok(user) if user.len() <= MAX_USER => Ok(Some(user.to_owned())),
            _ => Err(self.failure("the user's name is not UTF-8, or is too long")),
        }
    }

    fn failure(&self, cause: &str) -> Refusal {
        if self.warnings.allows(Duration::from_secs(10), clock::now()) {
            warn!(
                "the sign-on service `{}` has failed, so its routes respond with 503: {cause}",
                self.name
            );
        }
        Refusal::SignInDown
    }
}

/// Every line of each of the named headers.
fn picked(headers: &HeaderMap, names: &[HeaderName]) -> Vec<(HeaderName, HeaderValue)> {
    let wanted = headers.iter().filter(|(name, _)| names.contains(name));
    wanted
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// What the client gets when the service has said no.
fn relayed(response: HttpResponse, sign_in_page: Option<HeaderValue>) -> AuthResponse {
    if let Some(page) = sign_in_page.filter(|_| response.status == 401) {
        let mut headers = picked(&response.headers, &[SET_COOKIE]);
        headers.push((LOCATION, page));
        return AuthResponse {
            status: 302,
            headers,
            body: Default::default(),
        };
    }
    let mut headers = picked(
        &response.headers,
        &[LOCATION, SET_COOKIE, WWW_AUTHENTICATE, CONTENT_TYPE],
    );
    headers.retain(|(name, _)| name != CONTENT_TYPE || !response.body.is_empty());
    AuthResponse {
        status: response.status,
        headers,
        body: response.body.into(),
    }
}
