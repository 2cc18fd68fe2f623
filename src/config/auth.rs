//! Reads `auth`, and joins its entries to the routes that name them.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use http::HeaderName;

use super::did_you_mean::suggest;
use super::keywords::AuthPreset;
use super::limits::DeclaredLimit;
use super::routes::{self, DeclaredRoute};
use super::yaml_entry::{Entry, Fields};
use super::{conditions, htpasswd, login, schema, upstreams};
use crate::policy::{
    Action, Auth, AuthKind, BasicAuth, ForwardAuth, HeaderEdit, PathPattern, Route, RouteOptions,
    Test, Variable,
};
use crate::upstream::{self, parse_url};

/// An entry of `auth`, with the place that declares it.
pub struct DeclaredAuth<'a> {
    pub auth: Auth,
    /// For a service with pages of its own on each site: their path, and the entry with the service's URL.
    own_pages: Option<(&'static str, Entry<'a>)>,
}

/// The defaults for one kind of service.
#[derive(Default)]
struct Preset {
    path: &'static str,
    copy_headers: &'static [&'static str],
    user_headers: &'static [&'static str],
    sign_in_url: Option<&'static str>,
    /// The paths that each site must pass to the service, for its callback and its sign-out.
    own_pages: Option<&'static str>,
}

fn preset(kind: AuthPreset) -> Preset {
    match kind {
        AuthPreset::Oauth2Proxy => Preset {
            path: "/oauth2/auth",
            copy_headers: &[
                "x-auth-request-user",
                "x-auth-request-email",
                "x-auth-request-groups",
                "x-auth-request-preferred-username",
                "x-auth-request-access-token",
            ],
            // It sends only the last of these unless it has `--set-xauthrequest`.
            user_headers: &["x-auth-request-email", "x-auth-request-user", "gap-auth"],
            sign_in_url: Some("/oauth2/start?rd="),
            own_pages: Some("/oauth2/*"),
        },
        AuthPreset::Authelia => Preset {
            path: "/api/authz/forward-auth",
            copy_headers: &[
                "remote-user",
                "remote-groups",
                "remote-email",
                "remote-name",
            ],
            user_headers: &["remote-user"],
            ..Preset::default()
        },
        AuthPreset::Authentik => Preset {
            path: "/outpost.goauthentik.io/auth/traefik",
            copy_headers: &[
                "x-authentik-username",
                "x-authentik-groups",
                "x-authentik-entitlements",
                "x-authentik-email",
                "x-authentik-name",
                "x-authentik-uid",
                "x-authentik-jwt",
            ],
            user_headers: &["x-authentik-username"],
            sign_in_url: None,
            own_pages: Some("/outpost.goauthentik.io/*"),
        },
    }
}

/// Adds the budgets of each `basic` entry to `limits`.
pub fn read<'a>(file: &Fields<'a>, limits: &mut Vec<DeclaredLimit<'a>>) -> Vec<DeclaredAuth<'a>> {
    let pairs = file.pairs("auth");
    let declare = |(name, entry): (Entry<'a>, Entry<'a>)| {
        let (name, fields) = (name.name()?, entry.fields(&schema::AUTH)?);
        let (kind, own_pages) = match (fields.get("basic"), fields.get("forward")) {
            (Some(users), None) => {
                fields.forbid(
                    &["preset", "path", "copy_headers", "user_header"],
                    "with `basic`",
                );
                let login = login::of_basic_auth(entry, &name, file, limits);
                let users = htpasswd::read(users).unwrap_or_default();
                (AuthKind::Basic(Box::new(BasicAuth { users, login })), None)
            }
            (None, Some(url)) => {
                let preset = fields.word("preset").map(preset).unwrap_or_default();
                (
                    AuthKind::Forward(forward(url, &fields, &preset)?),
                    preset.own_pages.map(|pages| (pages, url)),
                )
            }
            _ => return entry.error("an entry of `auth` needs either `basic` or `forward`", ""),
        };
        Some(DeclaredAuth {
            auth: Auth { name, kind },
            own_pages,
        })
    };
    pairs.into_iter().filter_map(declare).collect()
}

fn forward(url: Entry<'_>, fields: &Fields<'_>, preset: &Preset) -> Option<ForwardAuth> {
    let origin = url.parse("the URL of a service", |text| match parse_url(text)? {
        _ if !text.starts_with("http") => Err("start it with `http://` or `https://`".to_owned()),
        (_, target) if target != "/" => {
            Err("write only the host and the port here, and the rest in `path`".to_owned())
        }
        _ => Ok(text.trim_end_matches('/').to_owned()),
    })?;
    let path = match fields.get("path") {
        Some(entry) => entry.parse("a path", |text| {
            let is_path = text.starts_with('/') && text.bytes().all(|byte| byte.is_ascii_graphic());
            is_path
                .then(|| text.to_owned())
                .ok_or("write it as `/verify`")
        })?,
        None => preset.path.to_owned(),
    };
    let headers = |field, defaults: &[&'static str]| match fields.get(field) {
        Some(list) => list.each(header),
        None => defaults
            .iter()
            .map(|name| HeaderName::from_static(name))
            .collect(),
    };
    Some(ForwardAuth {
        url: origin + &path,
        copy_headers: headers("copy_headers", preset.copy_headers),
        user_headers: headers("user_header", preset.user_headers),
        sign_in_url: preset.sign_in_url,
    })
}

fn header(entry: Entry<'_>) -> Option<HeaderName> {
    let name = entry.header_name(&entry.text()?)?;
    if [
        "host",
        "connection",
        "content-length",
        "transfer-encoding",
        "upgrade",
    ]
    .contains(&name.as_str())
    {
        return entry.error("Weir sets this header itself", "remove it");
    }
    Some(name)
}

/// Gives each route its `auth`. Before the first route that needs them, it adds a route for a service's own
/// pages, and the service to `upstreams`.
pub fn attach<'a>(
    all: &[DeclaredAuth<'a>],
    routes: &mut Vec<DeclaredRoute<'a>>,
    common: &RouteOptions,
    upstreams: &mut Vec<upstream::Settings>,
) {
    let by_name: HashMap<&str, usize> = all
        .iter()
        .map(|declared| declared.auth.name.as_str())
        .zip(0..)
        .collect();
    let mut services = HashMap::default();
    let mut sites = HashSet::default();
    for mut declared in std::mem::take(routes) {
        declared.route.auth = declared
            .entry
            .member("auth")
            .filter(|_| !declared.is_implicit)
            .and_then(|entry| {
                let name = entry.text()?;
                let help = || {
                    suggest(
                        &name,
                        all.iter().map(|declared| declared.auth.name.as_str()),
                    )
                };
                by_name
                    .get(name.as_str())
                    .copied()
                    .or_else(|| entry.error("`auth` has no entry with this name", help()))
            });
        if let Some(index) = declared.route.auth
            && let Some((pages, url)) = all[index].own_pages
        {
            let mut site = declared.route.tests.clone();
            site.retain(|test| matches!(test, Test::Host(_) | Test::Port(_)));
            let upstream = *services.entry(index).or_insert_with(|| {
                upstreams.extend(upstreams::upstream(
                    Some(format!("auth {}", all[index].auth.name)),
                    url,
                ));
                upstreams.len().saturating_sub(1)
            });
            if sites.insert((
                index,
                format!("{:?}", site.iter().map(site_key).collect::<Vec<_>>()),
            )) {
                let route = Route {
                    paths: PathPattern::parse(pages).into_iter().collect(),
                    tests: site,
                    action: Action::Forward(upstream),
                    options: RouteOptions {
                        buffer_body: false,
                        ..common.clone()
                    },
                    ..routes::plain(format!("{} sign-in", declared.route.name))
                };
                routes.push(DeclaredRoute {
                    route,
                    entry: declared.entry,
                    ambiguous_name: None,
                    is_implicit: true,
                });
            }
        }
        routes.push(declared);
    }
    reserve_headers(all, routes);
}

/// Tells apart the hosts and ports of two sites.
fn site_key(test: &Test) -> String {
    match test {
        Test::Host(hosts) => format!("{hosts:?}"),
        other => conditions::describe(other),
    }
}

/// The headers by which a route with `auth` tells its upstream who has signed in: those that a service sets,
/// and those that the route makes from `{{user}}`.
fn identity_headers(route: &Route, auth: &Auth) -> Vec<HeaderName> {
    let names_user = |edit: &&Arc<HeaderEdit>| {
        let mut variables = edit.value.iter().flat_map(|value| value.variables());
        variables.any(|variable| matches!(variable, Variable::User))
    };
    let edits = route.options.request_headers.iter().filter(names_user);
    let mut names: Vec<HeaderName> = edits.filter_map(|edit| edit.name.parse().ok()).collect();
    if let AuthKind::Forward(service) = &auth.kind {
        names.extend(
            service
                .copy_headers
                .iter()
                .chain(&service.user_headers)
                .cloned(),
        );
    }
    names
}

/// Has every route remove the client's own values of its upstream's identity headers, also a route without
/// `auth`. The upstream believes them whichever route they came by.
fn reserve_headers(all: &[DeclaredAuth<'_>], routes: &mut [DeclaredRoute<'_>]) {
    let mut by_upstream = HashMap::<usize, HashSet<HeaderName>>::default();
    for DeclaredRoute { route, .. } in routes.iter() {
        if let Some((upstream, auth)) = route.upstream().zip(route.auth) {
            let names = identity_headers(route, &all[auth].auth);
            by_upstream.entry(upstream).or_default().extend(names);
        }
    }
    for DeclaredRoute { route, entry, .. } in routes {
        let Some(names) = route
            .upstream()
            .and_then(|upstream| by_upstream.get(&upstream))
        else {
            continue;
        };
        route.options.auth_headers = names.iter().cloned().collect();
        let templates = route
            .options
            .request_headers
            .iter()
            .filter_map(|edit| edit.value.as_ref());
        for variable in templates.flat_map(|template| template.variables()) {
            if let Variable::Header(name) = variable
                && names
                    .iter()
                    .any(|own| own.as_str().eq_ignore_ascii_case(name))
            {
                entry.reject(
                    format!("`{{{{header.{name}}}}}` is the client's own header, and not the one that is set after the sign-in"),
                    "write `{{user}}`, or list the header in `copy_headers`",
                );
            }
        }
    }
}

/// Gives each `basic` entry the indexes of its budgets. `limits` must be in their final order.
pub fn finish(all: Vec<DeclaredAuth<'_>>, limits: &[DeclaredLimit<'_>]) -> Vec<Auth> {
    let mut budgets = HashMap::<&str, Vec<usize>>::default();
    for (index, DeclaredLimit { limit, routes, .. }) in limits.iter().enumerate() {
        if let Some((owner, _)) = limit.name.rsplit_once('.')
            && limit.budget.is_some()
            && routes.as_ref().is_some_and(Vec::is_empty)
        {
            budgets.entry(owner).or_default().push(index);
        }
    }
    let mut all: Vec<Auth> = all.into_iter().map(|declared| declared.auth).collect();
    for auth in &mut all {
        if let AuthKind::Basic(basic) = &mut auth.kind {
            basic.login.budgets = budgets
                .remove(basic.login.name.as_str())
                .unwrap_or_default();
        }
    }
    all
}
