//! Turns the file's text into a policy and settings, or into diagnostics.

mod acme;
mod addresses;
mod api_keys;
mod auth;
mod certificates;
mod conditions;
mod crawler_and_geo_lints;
mod crawlers_and_geo;
mod decide;
mod diagnostic;
mod did_you_mean;
mod env_variables;
mod events;
mod exposed_files_check;
mod file_reader;
mod files;
mod htpasswd;
mod include;
mod json_schema;
mod jwt;
mod limit_keys;
mod limits;
mod lints;
mod login;
mod metering;
mod named_files;
mod network;
mod offline;
mod response_matchers;
mod route_actions;
mod route_names;
mod route_options;
mod routes;
mod schema;
mod settings;
mod templates;
mod test_file;
mod test_request;
mod yaml_entry;

mod keywords;
mod upstreams;
mod visitors;
mod yaml;

use std::path::Path;

pub use addresses::parse_download as parse_address_list;
pub use certificates::reload as reload_certificate;
pub use conditions::describe as describe_test;
pub use diagnostic::{Diagnostic, Diagnostics};
pub use file_reader::Input;
pub use json_schema::json_schema;
pub use network::{Admin, parse_listen};
pub use settings::{Settings, StateChoice};
pub use test_file::{Expectation, PolicyTest, TestStep, load as load_tests};
pub use test_request::{ClientNames, TestRequest, TestResponse};

use crate::policy::{Limit, Policy, Router};
use file_reader::Reader;
use yaml_entry::{Entry, Fields};

/// A file that is valid, with all the files that it names.
#[derive(Debug)]
pub struct Config {
    pub policy: Policy,
    pub settings: Settings,
    pub warnings: Diagnostics,
    /// A short digest of every file that was read.
    pub version: String,
}

/// The outcome of reading a config, and the files on which it depends whether or not it is valid.
pub struct Loaded {
    pub config: Result<Config, Diagnostics>,
    pub inputs: Vec<Input>,
}

pub fn load(path: &Path) -> Loaded {
    let reader = Reader::new(path.parent().unwrap_or(Path::new("")));
    let file = reader.open(path, None);
    finish(reader, file, |_, _| ())
}

/// Reads a config for `weir test`, without the secrets and hosts of its deployment. It comes with notes on
/// what was missing. It has no warnings, since those could be about stand-ins.
pub fn load_offline(path: &Path) -> Result<(Config, Vec<String>), Diagnostics> {
    let reader = Reader::offline(path.parent().unwrap_or(Path::new("")));
    let (file, mut notes) = (reader.open(path, None), Vec::new());
    let loaded = finish(reader, file, |reader, root| {
        notes = offline::prepare(reader, root);
    });
    let only_errors = |mut diagnostics: Diagnostics| {
        diagnostics.0.retain(|diagnostic| diagnostic.is_error);
        diagnostics
    };
    let config = loaded.config.map_err(only_errors)?;
    let warnings = Diagnostics::default();
    Ok((Config { warnings, ..config }, notes))
}

/// Reads a config that is in no file. `name` stands for it in diagnostics.
pub fn parse(name: &str, text: &str) -> Result<Config, Diagnostics> {
    let reader = Reader::new(Path::new(""));
    let file = reader.open_text(name, text);
    finish(reader, Some(file), |_, _| ()).config
}

/// Reads only `admin`, so that a gateway can be reached while the rest of its file is wrong.
pub fn load_admin(path: &Path) -> Result<Option<Admin>, Diagnostics> {
    let reader = Reader::new(path.parent().unwrap_or(Path::new("")));
    let root = reader.open(path, None).and_then(|file| reader.yaml(file));
    let admin = root
        .as_ref()
        .and_then(|root| network::admin(Entry::new(&reader, root).member("admin")?));
    let (diagnostics, _) = reader.finish();
    if diagnostics.has_errors() {
        Err(diagnostics)
    } else {
        Ok(admin)
    }
}

/// `prepare` may change the tree, once the included files are in it.
fn finish(
    reader: Reader,
    file: Option<u32>,
    prepare: impl FnOnce(&Reader, &mut yaml::Node),
) -> Loaded {
    let mut root = file.and_then(|file| reader.yaml(file));
    if let Some(root) = &mut root {
        include::expand(&reader, root);
        prepare(&reader, root);
    }
    let parts = root
        .as_ref()
        .and_then(|root| compile(&Entry::new(&reader, root).fields(&schema::FILE)?));
    let (diagnostics, inputs) = reader.finish();
    let config = match parts {
        Some((policy, settings)) if !diagnostics.has_errors() => Ok(Config {
            policy,
            settings,
            warnings: diagnostics,
            version: Input::version(&inputs),
        }),
        _ => Err(diagnostics),
    };
    Loaded { config, inputs }
}

/// Reads every section even after an error, so that one run reports all that it can. A part that is
/// wrong is left out or given its default; the result is used only if nothing was wrong.
fn compile(file: &Fields<'_>) -> Option<(Policy, Settings)> {
    let client_ip = file
        .get("client_ip")
        .and_then(network::client_ip)
        .unwrap_or_default();
    let mut settings = settings::read(file, &client_ip);
    let common = route_options::of_file(file);
    let jwt = file.get("jwt").and_then(jwt::read);
    let mut limits = limits::read(file);
    let mut routes = routes::read(file, &common, &mut settings.upstreams, &mut limits);
    let listeners = settings.server.listeners.clone();
    if !file.mentions("upstreams") && decide::only_decides(&listeners) {
        decide::forward_nothing(&mut routes);
    }
    decide::read_routes_none(&mut limits, &routes, &listeners);
    if !file.mentions("upstreams")
        && routes
            .iter()
            .any(|declared| declared.route.upstream().is_some())
    {
        file.entry.reject(
            "the file needs `upstreams`",
            "Backends by name, as `app: http://127.0.0.1:3000`.",
        );
    }
    let auth = auth::read(file, &mut limits);
    auth::attach(&auth, &mut routes, &common, &mut settings.upstreams);
    include::scope_limits(&mut limits, &routes);
    settings.response.headers = common.response_headers;
    settings.response.max_spilled = route_options::max_spilled(
        file,
        routes
            .iter()
            .map(|declared| (&declared.route, declared.entry)),
    );
    login::link_steps(
        &mut routes
            .iter_mut()
            .map(|declared| (&mut declared.route, declared.entry))
            .collect::<Vec<_>>(),
        &mut limits,
    );
    limits.sort_by(|a, b| a.limit.order().cmp(&b.limit.order()));
    let api_keys = api_keys::read(file, &mut limits, &routes, &settings.capacities());
    routes::attach_limits(&mut routes, &limits);
    let auth = auth::finish(auth, &limits);
    let (crawlers, geo) = (crawlers_and_geo::read(file), crawlers_and_geo::geo(file));
    lints::check(
        file,
        &limits,
        &routes,
        api_keys.as_deref(),
        jwt.as_ref(),
        crawler_and_geo_lints::Origins::new(file, &crawlers, &geo),
        &settings.capacities(),
    );

    exposed_files_check::check(file.entry.reader(), &routes);

    let (routes, entries): (Vec<_>, Vec<_>) = routes
        .into_iter()
        .map(|declared| (declared.route, declared.entry))
        .unzip();
    let limits: Vec<Limit> = limits.into_iter().map(|declared| declared.limit).collect();
    let cors_origins = settings::cors_origins(file);
    let capacities = settings.capacities();
    let fair_upstreams = capacities
        .iter()
        .filter_map(|upstream| upstream.fair.as_ref());
    let mut policy = Policy {
        api_route: None,
        visitors: visitors::read(file, &routes, &limits, fair_upstreams),
        client_ip,
        api_keys,
        jwt,
        auth,
        crawlers,
        geo,
        router: Router::new(routes.iter().enumerate()),
        methods: Policy::methods_of(&routes, &limits),
        routes,
        limits,
        cors_origins,
    };
    if policy.visitors.is_some() {
        visitors::require_secret(file);
    }
    settings::choose_default_state_dir(&mut settings, &policy);
    decide::check_rules(&policy, &entries, &listeners, &settings.upstreams);
    decide::add_api_route(&mut policy, &listeners);
    for (index, entry) in entries.into_iter().enumerate() {
        route_actions::check_loop(&policy, index, entry);
    }
    Some((policy, settings))
}
