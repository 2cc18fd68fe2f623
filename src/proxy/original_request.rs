//! Rebuilds a visitor's request from the headers that another proxy asks with.
//!
//! Those proxies also pass on the visitor's own headers. So only the ones that each proxy always overwrites are
//! read, and a missing one is an error that the operator sees at the first request.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, Method};

use super::client_info::X_FORWARDED_FOR;
use crate::request::{ClientIp, Head, Invalid, Scheme};
use crate::server::{Asker, OriginalRequest};

static X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
/// Has nginx's `$request_id`. It is not `X-Request-Id`, which a visitor's value may reach by a load balancer.
pub const NGINX_REQUEST_ID: &str = "x-weir-request-id";

/// The visitor's request, address and scheme. `head` is that of the proxy's own request.
pub fn rebuild(
    asker: Asker,
    head: &Head<'_>,
    client_ip: &ClientIp,
) -> Result<(OriginalRequest, IpAddr, Scheme), Invalid> {
    let only = |name| only(head.headers, name, asker);
    let (method, target, authority, address) = match asker {
        Asker::Nginx => {
            only(NGINX_REQUEST_ID)?;
            (
                only("x-original-method")?,
                only("x-original-uri")?,
                only("x-forwarded-host")?,
                &X_REAL_IP,
            )
        }
        Asker::Traefik | Asker::Caddy => (
            only("x-forwarded-method")?,
            only("x-forwarded-uri")?,
            only("x-forwarded-host")?,
            &X_FORWARDED_FOR,
        ),
        Asker::Envoy | Asker::Api => (
            head.method.as_bytes(),
            head.target,
            head.authority,
            &X_FORWARDED_FOR,
        ),
    };
    let ip = client_ip
        .listed_client(address, head.headers)
        .ok_or_else(|| missing(address.as_str(), asker))?;
    let scheme = match only("x-forwarded-proto")? {
        b"https" | b"wss" => Scheme::Https,
        _ => Scheme::Http,
    };
    let is_target = (target.starts_with(b"/") || target == b"*")
        && target.iter().all(|&byte| byte > b' ' && byte != b'#');
    let method = Method::from_bytes(method).ok().filter(|_| is_target);
    let method = method
        .ok_or_else(|| Invalid::new(400, "the original request's method or target is not valid"))?;
    Ok((
        OriginalRequest {
            method,
            target: target.to_vec(),
            authority: authority.to_vec(),
        },
        ip,
        scheme,
    ))
}

/// The value of a header that must have exactly one line.
fn only<'a>(headers: &'a HeaderMap, name: &str, asker: Asker) -> Result<&'a [u8], Invalid> {
    let mut lines = headers.get_all(name).iter();
    let line = lines.next().filter(|_| lines.next().is_none());
    Ok(line.ok_or_else(|| missing(name, asker))?.as_bytes())
}

fn missing(name: &str, asker: Asker) -> Invalid {
    let asker = <&str>::from(asker);
    Invalid::new(
        500,
        format!(
            "this listener has `decide: {asker}`, so the proxy must send one valid {name} header"
        ),
    )
}
