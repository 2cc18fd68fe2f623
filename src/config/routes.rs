//! Reads `routes`, and gives each the limits that cover it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::conditions::{self, Owner};
use super::did_you_mean::suggest;
use super::file_reader::MAIN_FILE;
use super::limits::DeclaredLimit;
use super::yaml_entry::{Entry, Fields};
use super::{files, metering, response_matchers, templates};
use super::{login, route_actions, route_names, route_options, schema};
use crate::limit::MAX_COUNT;
use crate::policy::{
    Action, Cost, DotDot, PathPattern, Prefix, Priority, ReplyBody, Route, RouteOptions, Scope,
};
use crate::policy::{Reply, Test, Unit};
use crate::upstream;

const MAX_ROUTES: usize = 10_000;

/// The fields that are about forwarding, and those that are about any request that is admitted.
const OF_FORWARDING: [&str; 14] = [
    "files",
    "llm",
    "upstream",
    "strip_prefix",
    "rewrite",
    "upgrades",
    "dot_dot",
    "priority",
    "cancel",
    "login",
    "request_headers",
    "buffer_body",
    "compress",
    "timeouts",
];
const ALSO_OF_FILES: [&str; 4] = ["files", "strip_prefix", "rewrite", "compress"];
const OF_ADMITTING: [&str; 7] = [
    "redirect",
    "respond",
    "cost",
    "exempt",
    "require_auth",
    "response_headers",
    "max_body",
];

/// A route, with the place that declares it.
pub struct DeclaredRoute<'a> {
    pub route: Route,
    pub entry: Entry<'a>,
    /// The default name that it could not have, since another route would have had it too.
    pub ambiguous_name: Option<String>,
    /// Whether Weir has added it. `entry` is then the place that has caused it.
    pub is_implicit: bool,
}

struct Upstreams<'u> {
    names: &'u [String],
    indexes: HashMap<&'u str, usize>,
    /// The indexes of those that each file declares.
    by_file: HashMap<u32, Vec<usize>>,
    /// What holds for the routes of each, and for those that have none.
    options: Vec<RouteOptions>,
    otherwise: &'u RouteOptions,
}

/// `common` is what the top level says of every route.
pub fn read<'a>(
    file: &Fields<'a>,
    common: &RouteOptions,
    settings: &mut [upstream::Settings],
    limits: &mut Vec<DeclaredLimit<'a>>,
) -> Vec<DeclaredRoute<'a>> {
    let declared = file.pairs("upstreams");
    let upstreams: Vec<String> = declared
        .iter()
        .map(|(name, _)| name.text().unwrap_or_default())
        .collect();
    let mut settings: HashMap<String, &mut upstream::Settings> = settings
        .iter_mut()
        .map(|upstream| (upstream.name.clone(), upstream))
        .collect();
    let options: Vec<RouteOptions> = declared
        .iter()
        .zip(&upstreams)
        .map(|((_, entry), name)| route_options::of_upstream(common, *entry, settings.remove(name)))
        .collect();
    let Some(section) = file.get("routes") else {
        if let Some(several) = file
            .get("upstreams")
            .filter(|_| upstreams.len() > 1 && !file.mentions("routes"))
        {
            several.reject(
                "there are several upstreams, so the file needs `routes` to choose between them",
                "add `routes`",
            );
        }
        let route = Route {
            options: options.first().unwrap_or(common).clone(),
            ..plain("default".to_owned())
        };
        return vec![DeclaredRoute {
            route,
            entry: file.entry,
            ambiguous_name: None,
            is_implicit: true,
        }];
    };
    if section.list().len() > MAX_ROUTES {
        return section
            .error(format!("there are more than {MAX_ROUTES} routes"), "")
            .unwrap_or_default();
    }
    if section.list().is_empty() && section.reader().has_includes.get() {
        return Vec::new();
    }
    let mut by_file = HashMap::<u32, Vec<usize>>::default();
    for (index, (name, _)) in declared.iter().enumerate() {
        by_file.entry(name.file()).or_default().push(index);
    }
    let upstreams = Upstreams {
        by_file,
        indexes: upstreams.iter().map(String::as_str).zip(0..).collect(),
        names: &upstreams,
        options,
        otherwise: common,
    };
    let mut places = HashMap::default();
    let mut routes = section.each(|entry| {
        let fields = entry.fields(&schema::ROUTE)?;
        Some((matching(&fields), fields))
    });
    let ambiguous_names = route_names::tell_apart(&mut routes);
    let declare = |((matching, fields), ambiguous_name): ((Route, Fields<'a>), _)| {
        let entry = fields.entry;
        let route = route(matching, &fields, &upstreams, file, limits);
        // A route with no name has a path that is wrong.
        let place = entry.member("name").unwrap_or(entry);
        if !route.name.is_empty()
            && let Some(first) = places.insert(route.name.clone(), place)
        {
            let mut message = format!("two routes are named `{}`", route.name);
            if first.file() != place.file() {
                message += &format!(": here, and at {}", first.describe());
            }
            place.reject(message, "give each route its own `name`");
        }
        DeclaredRoute {
            route,
            entry,
            ambiguous_name,
            is_implicit: false,
        }
    };
    routes
        .into_iter()
        .zip(ambiguous_names)
        .map(declare)
        .collect()
}

/// A route that sends everything to the first upstream.
pub fn plain(name: String) -> Route {
    Route {
        name,
        paths: vec![PathPattern::everything()],
        tests: Vec::new(),
        scope: Scope::default(),
        regexes: Vec::new(),
        action: Action::Forward(0),
        files: None,
        auth: None,
        options: RouteOptions::default(),
        strip_prefix: None,
        rewrite: None,
        upgrades: Vec::new(),
        dot_dot: DotDot::Reject,
        cost: Cost {
            units: 1,
            from: None,
        },
        llm: None,
        exempt: false,
        require_auth: false,
        challenge: None,
        priority: Priority::Normal,
        login: None,
        head_limits: Vec::new(),
        body_limits: Vec::new(),
    }
}

/// A route with only its name and the fields that say which requests it takes.
fn matching(fields: &Fields<'_>) -> Route {
    let mut route = plain(String::new());
    route.paths = fields.get("path").map_or(route.paths, conditions::paths);
    route.regexes = fields
        .get("path_regex")
        .map(conditions::regexes)
        .unwrap_or_default();
    route.name = fields
        .get("name")
        .and_then(Entry::name)
        .unwrap_or_else(|| route_names::default_name(&route, fields));
    route
        .tests
        .extend(fields.get("host").map(conditions::hosts));
    route
        .tests
        .extend(fields.get("methods").map(conditions::methods));
    if let Some(ports) = fields.get("port") {
        let port = |item: Entry<'_>| Some(item.count(1, u16::MAX.into())? as u16);
        route.tests.push(Test::Port(ports.each(port)));
    }
    route.scope = conditions::scope(fields, Owner::Route);
    route
}

/// Adds what is done with its requests to a route from [`matching`].
fn route<'a>(
    mut route: Route,
    fields: &Fields<'a>,
    upstreams: &Upstreams<'_>,
    file: &Fields<'a>,
    limits: &mut Vec<DeclaredLimit<'a>>,
) -> Route {
    let response = fields.section("response", &schema::ROUTE_RESPONSE);
    let pages = response.and_then(|response| response.get("pages"));
    let pages = pages.map(templates::pages).unwrap_or_default();
    if let Some(deny) = fields.get("deny") {
        route.options.pages = pages;
        fields.forbid(&OF_FORWARDING, "with `deny`");
        fields.forbid(&OF_ADMITTING, "with `deny`");
        return Route {
            action: Action::Deny(deny.count(400, 599).unwrap_or(403) as u16),
            ..route
        };
    }
    let action = if let Some(redirect) = fields.get("redirect") {
        fields.forbid(&OF_FORWARDING, "with `redirect`");
        fields.forbid(&["respond"], "with `redirect`");
        route_actions::redirect(redirect, &route).map(Action::Reply)
    } else if let Some(respond) = fields.get("respond") {
        fields.forbid(&OF_FORWARDING, "with `respond`");
        route_actions::respond(respond, &route).map(Action::Reply)
    } else if fields.get("files").is_some() && !fields.mentions("upstream") {
        let of_upstreams = OF_FORWARDING
            .into_iter()
            .filter(|name| !ALSO_OF_FILES.contains(name));
        fields.forbid(
            &of_upstreams.collect::<Vec<_>>(),
            "with `files` and no `upstream`",
        );
        Some(Action::ServeFiles)
    } else {
        upstream(fields, upstreams).map(Action::Forward)
    };
    // The error has been reported. The rest of the route is still checked.
    route.action = action.unwrap_or(Action::Reply(Reply::Respond {
        status: 500,
        content_type: String::new(),
        body: ReplyBody::Fixed(Default::default()),
    }));
    let has_upstream = route.upstream().is_some();
    route.files = fields
        .get("files")
        .and_then(|entry| files::read(entry, has_upstream))
        .map(Arc::new);
    let outer = route
        .upstream()
        .and_then(|index| upstreams.options.get(index));
    route.options = route_options::of_route(outer.unwrap_or(upstreams.otherwise), fields, &route);
    route.options.pages = pages;
    if let Some(rewrite) = fields.get("rewrite") {
        fields.forbid(&["strip_prefix", "dot_dot"], "with `rewrite`");
        route.rewrite = route_actions::rewrite(rewrite, &route);
    }
    route.strip_prefix = fields
        .get("strip_prefix")
        .and_then(|entry| strip_prefix(entry, &route.paths));
    route.upgrades = fields.each("upgrades", upgrade);
    route.dot_dot = fields.word("dot_dot").unwrap_or(DotDot::Reject);
    let is_statement = matches!(route.action, Action::Reply(Reply::Usage));
    // A client that has used all that it may must still be able to see that.
    route.cost.units = u64::from(!is_statement);
    route.cost = fields.get("cost").and_then(cost).unwrap_or(route.cost);
    route.llm = fields
        .get("llm")
        .and_then(|entry| metering::llm(entry, fields))
        .map(Arc::new);
    route.exempt = fields.flag("exempt", false);
    if route.exempt {
        fields.forbid(&["cost", "login"], "on an exempt route");
    }
    route.require_auth = fields.flag("require_auth", false) || is_statement;
    route.challenge = fields.word("challenge");
    route.priority = fields.word("priority").unwrap_or(Priority::Normal);
    let realm = route
        .upstream()
        .and_then(|index| upstreams.names.get(index))
        .map_or("", String::as_str);
    route.login = login::read(fields, &route.name, realm, file, limits);
    route
}

fn upstream(fields: &Fields<'_>, upstreams: &Upstreams<'_>) -> Option<usize> {
    let help = |given: &str| suggest(given, upstreams.names.iter().map(String::as_str));
    let Some(entry) = fields.get("upstream") else {
        // A route uses the only upstream of its own file, or else of the main file.
        let files = [fields.entry.file(), MAIN_FILE];
        return match files
            .iter()
            .find_map(|file| upstreams.by_file.get(file))
            .map(Vec::as_slice)
        {
            Some([only]) => Some(*only),
            _ if upstreams.names.is_empty() || fields.mentions("upstream") => Some(0),
            _ => fields.entry.error("this route needs `upstream`", help("")),
        };
    };
    let name = entry.text()?;
    let index = upstreams.indexes.get(name.as_str()).copied();
    index.or_else(|| entry.error("no upstream has this name", help(&name)))
}

fn strip_prefix(entry: Entry<'_>, paths: &[PathPattern]) -> Option<Prefix> {
    if entry.is_one_of(&["false"]) {
        return None;
    }
    if entry.is_one_of(&["true"]) {
        let prefix = if let [only] = paths {
            only.literal_prefix()
        } else {
            None
        };
        return prefix.or_else(|| {
            entry.error(
                "the route has no single fixed prefix",
                "write the prefix, as `/api`",
            )
        });
    }
    let pattern = entry.parse("a prefix", |text| {
        let plain = !text.contains(['{', '*']) && !text.trim_matches('/').is_empty();
        if plain {
            PathPattern::parse(&format!("{}/*", text.trim_end_matches('/')))
        } else {
            Err("write it as `/api`")
        }
    })?;
    if !paths
        .iter()
        .any(|path| pattern.includes(path) || path.includes(&pattern))
    {
        entry.warn("the route's path does not start with this prefix", "");
    }
    pattern.literal_prefix()
}

fn upgrade(entry: Entry<'_>) -> Option<String> {
    let text = entry.text()?;
    let name = text
        .split('/')
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase();
    if matches!(name.as_str(), "h2c" | "h2" | "http" | "tls") {
        return entry.error(
            "this tunnel would carry requests past every limit",
            "remove it; listeners speak HTTP/2 and TLS themselves",
        );
    }
    if !text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-._+/".contains(&byte))
    {
        return entry.error(
            "this is not a protocol's name",
            "write several as a list: `[tcp, SPDY/3.1]`",
        );
    }
    Some(text)
}

fn cost(entry: Entry<'_>) -> Option<Cost> {
    if !entry.is_map() {
        return Some(Cost {
            units: entry.count(0, MAX_COUNT)?,
            from: None,
        });
    }
    let fields = entry.fields(&schema::COST)?;
    // A request that holds nothing is always admitted, however far its client is over the limit.
    let units = fields.count("estimate", 1, MAX_COUNT);
    let from = fields.get("from")?;
    conditions::source(from, &from.text()?, &["header.NAME", "json.NAME"])?;
    Some(Cost {
        units: units?,
        from: Some(response_matchers::field(from)?),
    })
}

/// `limits` must be in their final order.
pub fn attach_limits(routes: &mut [DeclaredRoute<'_>], limits: &[DeclaredLimit<'_>]) {
    let by_name: HashMap<String, usize> = routes
        .iter()
        .map(|declared| declared.route.name.clone())
        .zip(0..)
        .collect();
    for (
        index,
        DeclaredLimit {
            limit,
            routes: names,
            ..
        },
    ) in limits.iter().enumerate()
    {
        let covered: HashSet<usize> = match names {
            Some(names) => names
                .iter()
                .filter_map(|name| by_name.get(name).copied())
                .collect(),
            None => (0..routes.len()).collect(),
        };
        for position in covered {
            let route = &mut routes[position].route;
            match &mut route.login {
                _ if route.exempt || matches!(route.action, Action::Deny(_)) => {}
                Some(login) if limit.budget.is_some() => login.budgets.push(index),
                _ if limit.unit.is_tokens() && route.llm.is_none() => {}
                _ if limit.reads_body()
                    || (limit.unit != Unit::Requests && route.llm.is_some()) =>
                {
                    route.body_limits.push(index)
                }
                _ => route.head_limits.push(index),
            }
        }
    }
}
