//! Reads `api_keys` and its file.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use http::HeaderName;

use super::did_you_mean::suggest;
use super::limits::{self, DeclaredLimit};
use super::routes::DeclaredRoute;
use super::yaml_entry::{Entry, Fields};
use super::{conditions, schema};
use crate::engine::Capacity;
use crate::limit::Quota;
use crate::policy::{
    ApiKey, ApiKeys, Key, Limit, Part, Scope, Test, Tier, Verify, describe_numbers,
};
use crate::request::Source;

/// `limits` must be in their final order. Keys' own numbers are added to them as tiers.
pub fn read(
    file: &Fields<'_>,
    limits: &mut [DeclaredLimit<'_>],
    routes: &[DeclaredRoute<'_>],
    upstreams: &[Capacity],
) -> Option<Arc<ApiKeys>> {
    let section = file.section("api_keys", &schema::API_KEYS);
    let listed = section.is_some_and(|fields| {
        ["keys", "file", "verify"]
            .iter()
            .any(|name| fields.mentions(name))
    });
    // Without a list to tell them apart, a bearer that is meant as a token would pass for a key.
    let bearer = (listed || !file.mentions("jwt")).then_some(Source::Bearer);
    let header = |name| Source::Header(HeaderName::from_static(name));
    let from: Vec<Source> = [header("x-api-key")].into_iter().chain(bearer).collect();
    let has_llm = routes.iter().any(|declared| declared.route.llm.is_some());
    let of_sdks = ["x-goog-api-key", "api-key"]
        .map(header)
        .into_iter()
        .filter(|_| has_llm);
    let from_on_llm = from.iter().cloned().chain(of_sdks).collect();
    let fairs = upstreams.iter().flat_map(|upstream| &upstream.fair);
    let Some(fields) = section else {
        let is_by_api_key = |key: &Key| key.leaves().any(|part| *part == Part::ApiKey);
        let tests_key = |scope: &Scope| scope.tests().any(|test| matches!(test, Test::ApiKey(_)));
        let uses_key = |limit: &&Limit| tests_key(&limit.scope) || limit.keys().any(is_by_api_key);
        let hash_keys = upstreams.iter().flat_map(|upstream| &upstream.hash_key);
        let of_upstreams = fairs.map(|fair| &fair.by).chain(hash_keys);
        let by_upstreams = of_upstreams.filter(|key| is_by_api_key(key)).map(|_| false);
        let by_limits = limits
            .iter()
            .map(|declared| &declared.limit)
            .filter(uses_key)
            .map(|limit| limit.shadow);
        let by_routes = routes
            .iter()
            .filter(|declared| tests_key(&declared.route.scope))
            .map(|_| false);
        let only_in_shadow = by_limits.chain(by_routes).chain(by_upstreams).min()?;
        return Some(Arc::new(ApiKeys {
            from,
            from_on_llm,
            listed,
            only_in_shadow,
            ..ApiKeys::default()
        }));
    };
    let place = |item: Entry<'_>| {
        conditions::source(
            item,
            &item.text()?,
            &["header.NAME", "bearer", "query.NAME"],
        )
    };
    let (from, from_on_llm) = match fields.get("from").map(|entry| entry.each(place)) {
        Some(places) => (places.clone(), places),
        None => (from, from_on_llm),
    };

    let fairs = fairs.chain(limits.iter().flat_map(|declared| &declared.limit.fair));
    let weighed = fairs
        .flat_map(|fair| fair.weights.keys().cloned())
        .collect();
    let mut list = List {
        limits,
        settled_plans: weighed,
        ..List::default()
    };
    if let Some(keys) = fields.get("keys") {
        list.read(keys);
    }
    if let Some(path) = fields.get("file") {
        // The file may keep the `keys:` line from the config that it was cut out of.
        let is_heading = |root: Entry<'_>, keys: &Entry<'_>| {
            keys.member("sha256").is_none() && root.pairs().len() == 1
        };
        path.yaml_file(|root| {
            list.read(
                root.member("keys")
                    .filter(|keys| is_heading(root, keys))
                    .unwrap_or(root),
            )
        });
    }
    list.keys.sort_unstable_by(|a, b| a.0.id.cmp(&b.0.id));
    let hashes = list
        .keys
        .iter()
        .enumerate()
        .flat_map(|(index, (_, hashes))| hashes.iter().map(move |hash| (*hash, index)));
    let by_sha256 = hashes.collect();
    Some(Arc::new(ApiKeys {
        from,
        from_on_llm,
        listed,
        only_in_shadow: false,
        forward: fields.get("forward").and_then(Entry::flag),
        verify: fields.get("verify").and_then(verify),
        billing_days: list.billing_days,
        by_sha256,
        keys: list.keys.into_iter().map(|(key, _)| key).collect(),
    }))
}

/// A map, or a bare URL.
fn verify(entry: Entry<'_>) -> Option<Verify> {
    let fields = entry.fields_if_map(&schema::VERIFY);
    let get = |name| fields.and_then(|fields| fields.get(name));
    let url = fields.map_or(Some(entry), |_| get("url"))?;
    let url = url.parse("the service's URL", |text| {
        crate::upstream::parse_url(text).map(|_| text.to_owned())
    });
    let bearer = |token: Entry<'_>| {
        let line = format!("Bearer {}", token.secret()?.trim());
        line.parse()
            .ok()
            .or_else(|| token.error("this token has a control character", ""))
    };
    let duration = |name, seconds| {
        get(name)
            .and_then(Entry::duration)
            .unwrap_or(Duration::from_secs(seconds))
    };
    Some(Verify {
        authorization: get("token").and_then(bearer),
        cache: duration("cache", 60),
        stale: duration("stale", 3_600),
        url: url?,
    })
}

#[derive(Default)]
struct List<'l, 'a> {
    /// Each tenant's billing day.
    billing_days: HashMap<String, i8>,
    limits: &'l mut [DeclaredLimit<'a>],
    keys: Vec<(ApiKey, Vec<[u8; 32]>)>,
    ids: HashSet<String>,
    hashes: HashSet<[u8; 32]>,
    /// Each tenant's plan, and the first key that has it.
    tenants: HashMap<String, (Option<String>, String)>,
    /// Keys with the same own numbers share a tier.
    tiers: HashMap<(usize, Option<Quota>), usize>,
    /// The plans that need no warning: they have a weight, or have been checked.
    settled_plans: HashSet<String>,
}

impl List<'_, '_> {
    fn read(&mut self, map: Entry<'_>) {
        for (id, entry) in map.pairs() {
            let key = self.key(id, entry);
            self.keys.extend(key);
        }
    }

    fn key(&mut self, name: Entry<'_>, entry: Entry<'_>) -> Option<(ApiKey, Vec<[u8; 32]>)> {
        // The likeliest mistake here is to write the key itself.
        if entry.member("sha256").is_none() {
            entry.conceal();
        }
        let fields = entry.fields(&schema::API_KEY)?;
        let id = name.label()?;
        if !self.ids.insert(id.clone()) {
            return name.error(format!("`{id}` is given twice"), "");
        }
        let hashes = fields.each("sha256", |hash| self.hash(hash));
        let tenant = fields
            .get("tenant")
            .and_then(Entry::label)
            .unwrap_or_else(|| id.clone());
        let plan = fields.get("plan").and_then(|plan| self.plan(plan));
        let (tenants_plan, first) = self
            .tenants
            .entry(tenant.clone())
            .or_insert_with(|| (plan.clone(), id.clone()));
        if *tenants_plan != plan {
            let help = format!(
                "give all keys of a tenant the same plan; its key `{first}` has {}",
                tenants_plan
                    .as_ref()
                    .map_or("no plan".into(), |plan| format!("`{plan}`"))
            );
            fields
                .get("plan")
                .unwrap_or(name)
                .reject(format!("tenant `{tenant}` has two plans"), help);
        }
        if let Some(entry) = fields.get("billing_day")
            && let Some(day) = entry.count(1, 31)
            && let Some(other) = self
                .billing_days
                .insert(tenant.clone(), day as i8)
                .filter(|other| *other != day as i8)
        {
            entry.reject(
                format!("tenant `{tenant}` has two billing days"),
                format!("give all keys of a tenant the same billing day; another of its keys has {other}"),
            );
        }
        let expires = fields.parse("expires", "a time", crate::units::parse_moment);
        let own = fields.pairs("limits");
        let own = own
            .into_iter()
            .filter_map(|(limit, numbers)| self.own_numbers(limit, numbers))
            .collect();
        Some((
            ApiKey {
                id,
                tenant,
                plan,
                own,
                expires,
                ..ApiKey::default()
            },
            hashes,
        ))
    }

    fn hash(&mut self, entry: Entry<'_>) -> Option<[u8; 32]> {
        // A test names a key by its id, so it needs no digest.
        if entry.unset_variable().is_some() {
            return None;
        }
        let hash = entry.parse("a SHA-256 digest", |text| {
            let mut hash = [0; 32];
            let help = "give the 64 hex digits that `weir keygen` prints, not the key itself";
            hex::decode_to_slice(text, &mut hash)
                .map(|()| hash)
                .map_err(|_| help)
        });
        let hash = hash.or_else(|| {
            entry.conceal();
            None
        })?;
        if self.hashes.insert(hash) {
            Some(hash)
        } else {
            entry.error("this key is listed twice", "give each id its own key")
        }
    }

    fn plan(&mut self, entry: Entry<'_>) -> Option<String> {
        let plan = entry.label()?;
        if !self.settled_plans.contains(&plan) {
            self.settled_plans.insert(plan.clone());
            let limits = self.limits.iter().map(|declared| &declared.limit);
            let mut named = limits.clone().flat_map(|limit| limit.named_plans());
            if !named.any(|name| name.matches(plan.as_bytes())) {
                let known = limits.flat_map(|limit| limit.plans.keys().map(String::as_str));
                entry.warn(
                    format!("no limit mentions the plan `{plan}`, so it gets the default numbers"),
                    suggest(&plan, known),
                );
            }
        }
        Some(plan)
    }

    fn own_numbers(&mut self, name: Entry<'_>, numbers: Entry<'_>) -> Option<(usize, usize)> {
        let wanted = name.text()?;
        let ordinary = |declared: &DeclaredLimit<'_>| declared.limit.budget.is_none();
        let Some(index) = self
            .limits
            .iter()
            .position(|declared| ordinary(declared) && declared.limit.name == wanted)
        else {
            let known = self
                .limits
                .iter()
                .filter(|declared| ordinary(declared))
                .map(|declared| declared.limit.name.as_str());
            return name.error(
                format!("no limit is named `{wanted}`"),
                suggest(&wanted, known),
            );
        };
        let declared = &mut self.limits[index];
        let quota = limits::tier(numbers, declared.algorithm)?;
        let tiers = &mut declared.limit.tiers;
        let tier = *self.tiers.entry((index, quota)).or_insert_with(|| {
            tiers.push(Tier {
                name: format!(
                    "own {}",
                    quota.as_ref().map_or("unlimited".into(), describe_numbers)
                ),
                quota,
            });
            tiers.len() - 1
        });
        Some((index, tier))
    }
}
