//! Reads a route's `redirect`, `respond` and `rewrite`.

use http::HeaderMap;

use super::yaml_entry::{Entry, Fields};
use super::{schema, templates};
use crate::policy::{
    Action, Identity, Match, OutputContext, Policy, Reply, ReplyBody, Route, Template, Test,
    Variable,
};
use crate::request::{Head, Request, Scheme, Target, split_absolute};

const REDIRECTS: [u64; 5] = [301, 302, 303, 307, 308];
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

pub fn redirect(entry: Entry<'_>, route: &Route) -> Option<Reply> {
    let (mut place, mut status) = (entry, 308);
    if entry.is_map() {
        let fields = entry.fields(&schema::REDIRECT)?;
        if let Some(entry) = fields.get("status") {
            let listed = |text: &str| {
                text.parse()
                    .ok()
                    .filter(|status| REDIRECTS.contains(status))
            };
            status = entry.parse("a redirect's status", |text| {
                listed(text).ok_or("write 301, 302, 303, 307 or 308")
            })?;
        }
        place = fields.get("to")?;
    }
    let to = templates::read(place, &place.text()?, OutputContext::Url, Some(route))?;
    if !to.is_path() && !to.text.contains("://") {
        return place.error(
            "a redirect must go to a path or to a whole URL",
            "start it with `/` or `https://`",
        );
    }
    if to.text.starts_with("//") {
        return place.error(
            "this URL has no scheme",
            "start it with `https://` or `{{scheme}}://`",
        );
    }
    Some(Reply::Redirect {
        status: status as u16,
        to,
    })
}

pub fn respond(entry: Entry<'_>, route: &Route) -> Option<Reply> {
    if entry.is_one_of(&["usage"]) {
        return Some(Reply::Usage);
    }
    let empty = ReplyBody::Fixed(bytes::Bytes::new());
    if !entry.is_map() {
        let status = entry.count(200, 599)? as u16;
        return Some(Reply::Respond {
            status,
            content_type: PLAIN_TEXT.to_owned(),
            body: empty,
        });
    }
    let fields = entry.fields(&schema::RESPOND)?;
    let status = fields
        .get("status")
        .map_or(Some(200), |status| status.count(200, 599))? as u16;
    if matches!(status, 204 | 205 | 304) {
        fields.forbid(&["body", "file"], &format!("with status {status}"));
    }
    let content_type = content_type(&fields)?;
    let body = if let Some(file) = fields.get("file") {
        fields.forbid(&["body"], "with `file`");
        ReplyBody::Fixed(file.file_bytes()?.into())
    } else if let Some(body) = fields.get("body") {
        ReplyBody::Template(templates::read(
            body,
            &body.text_or_empty()?,
            medium(&content_type),
            Some(route),
        )?)
    } else {
        empty
    };
    Some(Reply::Respond {
        status,
        content_type,
        body,
    })
}

fn content_type(fields: &Fields<'_>) -> Option<String> {
    if let Some(entry) = fields.get("content_type") {
        let is_type = |text: &str| text.contains('/') && text.parse::<http::HeaderValue>().is_ok();
        return entry.parse("a content type", |text| {
            is_type(text)
                .then(|| text.to_owned())
                .ok_or("write it as `text/html`")
        });
    }
    let Some(file) = fields.get("file") else {
        return Some(PLAIN_TEXT.to_owned());
    };
    let guess = mime_guess::from_path(file.path()?).first_or_octet_stream();
    let charset = if guess.type_() == "text" {
        "; charset=utf-8"
    } else {
        ""
    };
    Some(format!("{guess}{charset}"))
}

fn medium(content_type: &str) -> OutputContext {
    let kind = content_type.to_ascii_lowercase();
    if kind.contains("html") || kind.contains("xml") {
        OutputContext::Html
    } else if kind.contains("json") || kind.contains("javascript") {
        OutputContext::Json
    } else {
        OutputContext::Text
    }
}

pub fn rewrite(entry: Entry<'_>, route: &Route) -> Option<Template> {
    let text = entry.text()?;
    let template = templates::read(entry, &text, OutputContext::Url, Some(route))?;
    if text.contains('#') {
        return entry.error(
            "a request's path cannot have a `#` fragment",
            "write `#` as `%23`",
        );
    }
    if !template.is_path() {
        return entry.error(
            "`rewrite` must be a path, with or without a query",
            "start it with `/`; to send clients elsewhere, use `redirect`",
        );
    }
    let path = Template::parse(
        text.split('?').next().unwrap_or_default(),
        OutputContext::Url,
    )
    .ok()?;
    if path
        .variables()
        .any(|variable| *variable == Variable::RequestId)
    {
        return entry.error(
            "the path cannot contain the request's id",
            "put `{{request_id}}` in the query, or in a header",
        );
    }
    let example = path.fill(|variable| {
        if matches!(variable, Variable::Path | Variable::Uri) {
            &b"/x"[..]
        } else {
            b"x"
        }
        .into()
    });
    match Target::parse(&example) {
        Ok(target) if target.dots != crate::request::Dots::Double => Some(template),
        _ => entry.error(
            "no valid request can have this path",
            "remove any `..`, and write a `%` as `%25`",
        ),
    }
}

/// Warns if the route at `index` would take the request that its own redirect asks for.
pub fn check_loop(policy: &Policy, index: usize, entry: Entry<'_>) -> Option<()> {
    let route = &policy.routes[index];
    let Action::Reply(Reply::Redirect { to, .. }) = &route.action else {
        return None;
    };
    let host = route.tests.iter().find_map(|test| match test {
        Test::Host(hosts) => Some(hosts.first()?.as_str().replace('*', "x")),
        _ => None,
    });
    let (identity, headers) = (Identity::default(), HeaderMap::new());
    let path = route.paths.first()?.example();
    for scheme in [Scheme::Https, Scheme::Http] {
        let authority = host.as_deref().unwrap_or("example.invalid").as_bytes();
        let head = Head {
            method: "GET",
            target: path.as_bytes(),
            authority,
            headers: &headers,
            scheme,
            port: 0,
            is_upload: false,
        };
        let first = Request {
            head,
            ip: [192, 0, 2, 1].into(),
            target: &Target::parse(head.path()).ok()?,
            body: None,
        };
        let found = Match {
            route: index,
            reading: 0,
        };
        let vars = policy.vars(&first, &identity, Some(found));
        let location = vars.location(to);

        let mut next = Head {
            target: &location,
            ..head
        };
        if let Some((elsewhere, target)) = split_absolute(&location) {
            let scheme = if location.starts_with(b"https") {
                Scheme::Https
            } else {
                Scheme::Http
            };
            next = Head {
                authority: elsewhere,
                target,
                scheme,
                ..head
            };
        }
        // Whether another host leads here too is known only if the route names it.
        if host.is_none() && next.host() != authority {
            return None;
        }
        let second = Request {
            head: next,
            target: &Target::parse(next.path()).ok()?,
            ..first
        };
        // Routing costs a try of every earlier route, so it is done only where a loop is possible.
        if !may_match(route, &second) {
            continue;
        }
        let is_taken_again = policy
            .route(&second, &identity)
            .ok()?
            .is_some_and(|found| found.route == index);
        // A redirect to the very path that it is written for does nothing, and is a mistake too.
        let is_idle = route.regexes.is_empty()
            && route.scope.tests().next().is_none()
            && route.tests.iter().all(|test| matches!(test, Test::Host(_)))
            && vars.is_at_redirect_target();
        if is_taken_again || is_idle {
            let help = "narrow the route with `host`, `path` or `when: { scheme: http }`, or put a route for the target above it";
            entry
                .member("redirect")?
                .warn("this route redirects to itself", help);
        }
    }
    Some(())
}

/// Whether the route's hosts, paths and expressions match. Its other fields are not looked at.
fn may_match(route: &Route, request: &Request<'_>) -> bool {
    let Request { head, target, .. } = request;
    let has_host = route.tests.iter().all(|test| match test {
        Test::Host(hosts) => hosts.iter().any(|host| host.matches(head.host())),
        _ => true,
    });
    let has_path = |path| {
        let mut regexes = route.regexes.iter();
        route.paths.iter().any(|pattern| pattern.matches(path))
            && (route.regexes.is_empty() || regexes.any(|regex| regex.matches(path, head.path())))
    };
    has_host && target.readings().iter().any(has_path)
}
