//! What the names in a template stand for, in one request.

use std::borrow::Cow;
use std::net::IpAddr;

use http::HeaderValue;

use super::{Identity, Route, Template, Variable};
use crate::request::{Dots, Head, Invalid, RawPath, Target};

/// A name that has no value here stands for nothing.
#[derive(Clone, Copy)]
pub struct TemplateVars<'a> {
    pub head: Head<'a>,
    pub ip: IpAddr,
    pub identity: &'a Identity<'a>,
    /// The route, with the index of the path's reading that it matched.
    pub route: Option<(&'a Route, usize)>,
    pub request_id: &'a str,
    pub status: Option<u16>,
    /// The response's `Retry-After`, in seconds.
    pub retry_after: Option<u64>,
}

impl<'a> TemplateVars<'a> {
    pub fn fill(&self, template: &Template) -> Vec<u8> {
        template.fill(|variable| self.value_of(variable))
    }

    /// A redirect's `Location`.
    pub fn location(&self, template: &Template) -> Vec<u8> {
        let mut url = self.fill(template);
        // To a browser, what follows `//` is a host.
        if template.is_path() {
            let slashes = url.iter().take_while(|&&byte| byte == b'/').count();
            url.drain(..slashes.saturating_sub(1));
        }
        url
    }

    /// The path and query that the upstream gets.
    pub fn upstream_target(&self, route: &Route) -> Cow<'a, [u8]> {
        let head = self.head;
        if let Some(template) = &route.rewrite {
            // The pipeline has refused any request that cannot be rewritten.
            return Cow::Owned(self.rewritten(template).unwrap_or_else(|_| b"/".to_vec()));
        }
        let Some(prefix) = &route.strip_prefix else {
            return Cow::Borrowed(head.target);
        };
        let query = &head.target[head.path().len()..];
        Cow::Owned([&Target::strip(head.path(), &prefix.clean), query].concat())
    }

    /// The path and query that a `rewrite` gives.
    pub fn rewritten(&self, template: &Template) -> Result<Vec<u8>, Invalid> {
        let mut target = self.fill(template);
        let path_length = memchr::memchr(b'?', &target).unwrap_or(target.len());
        if Target::parse(&target[..path_length])?.dots == Dots::Double {
            return Err(Invalid::new(
                400,
                "the request's path has a `..` segment once it is rewritten",
            ));
        }
        if path_length == target.len() {
            target.extend_from_slice(&self.head.target[self.head.path().len()..]);
        } else if path_length + 1 == target.len() {
            target.pop();
        }
        Ok(target)
    }

    fn value_of(&self, variable: &Variable) -> Cow<'a, [u8]> {
        let text = |text: Option<&'a str>| Cow::Borrowed(text.unwrap_or_default().as_bytes());
        let number = |number: Option<u64>| {
            Cow::Owned(
                number
                    .map(|number| number.to_string())
                    .unwrap_or_default()
                    .into(),
            )
        };
        let TemplateVars { head, identity, .. } = *self;
        match variable {
            Variable::Ip => self.ip.to_string().into_bytes().into(),
            Variable::Scheme => text(Some(head.scheme.word())),
            Variable::Host => head.host().to_ascii_lowercase().into(),
            Variable::Method => text(Some(head.method)),
            // `OPTIONS *` has no path.
            Variable::Path | Variable::Uri if !head.target.starts_with(b"/") => text(Some("/")),
            Variable::Path => head.path().into(),
            Variable::Query => head.query().into(),
            Variable::Uri => head.target.into(),
            Variable::Rest | Variable::Param(_) => {
                self.part_of_path(variable).unwrap_or_default().into()
            }
            Variable::Header(name) => {
                let lines: Vec<&[u8]> = head
                    .headers
                    .get_all(name)
                    .iter()
                    .map(HeaderValue::as_bytes)
                    .collect();
                let separator = if name == "cookie" { b"; " } else { b", " };
                lines.join(&separator[..]).into()
            }
            Variable::RequestId => text(Some(self.request_id)),
            Variable::Route => text(self.route.map(|(route, _)| route.name.as_str())),
            Variable::ApiKey => text(identity.api_key()),
            Variable::Tenant => text(identity.tenant()),
            Variable::User => text(identity.user()),
            Variable::Plan => text(identity.plan()),
            Variable::Status => number(self.status.map(u64::from)),
            Variable::RetryAfter => number(self.retry_after),
        }
    }

    /// The client's own bytes for `rest` or for a parameter.
    fn part_of_path(&self, variable: &Variable) -> Option<&'a [u8]> {
        let (route, reading) = self.route?;
        let target = Target::parse(self.head.path()).ok()?;
        let path = target.readings().get(reading)?;
        let spelled = RawPath::new(self.head.path(), path);
        let pattern = route.matched(path).pattern();
        let Variable::Param(name) = variable else {
            return Some(spelled.rest(pattern?.segments.len()));
        };
        if let Some(position) = pattern.and_then(|pattern| pattern.position(name)) {
            return Some(spelled.segment(position));
        }
        route
            .regexes
            .iter()
            .find_map(|regex| regex.spelled_group(name, &spelled))
    }
}
