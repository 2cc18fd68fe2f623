//! Reads `visitors`, and finds out whether a config uses visitors at all.

use strum::VariantNames;

use super::schema;
use super::yaml_entry::Fields;
use crate::policy::{
    ChallengeMode, Class, Fair, Key, Limit, Part, Route, Scope, Test, VisitorSettings,
};
use crate::proxy::{ChallengePage, ChallengeText};

const MAX_SHARE: u64 = 1_000;

/// `None` if nothing in the config depends on the `weir_visitor` cookie, which is then never set.
pub fn read<'a>(
    file: &Fields<'_>,
    routes: &[Route],
    limits: &[Limit],
    mut fair_upstreams: impl Iterator<Item = &'a Fair>,
) -> Option<VisitorSettings> {
    let mut settings = VisitorSettings::default();
    let Some(entry) = file.get("visitors") else {
        let uses_cookie =
            |limit: &Limit| limit.keys().any(key_uses_cookie) || scope_uses_cookie(&limit.scope);
        let is_used = limits.iter().any(uses_cookie)
            || fair_upstreams.any(|fair| key_uses_cookie(&fair.by))
            || routes.iter().any(|route| scope_uses_cookie(&route.scope))
            || (routes.iter().flat_map(|route| &route.login))
                .any(|login| scope_uses_cookie(&login.scope))
            || (routes.iter()).any(|route| route.challenge == Some(ChallengeMode::Always));
        return is_used.then_some(settings);
    };
    let fields = entry.fields(&schema::VISITORS)?;
    settings.challenge = fields.word("challenge").unwrap_or(settings.challenge);
    settings.returning_after = fields.duration("returning_after", settings.returning_after);
    if let Some(shares) = fields.section("shares", &schema::SHARES) {
        for (share, class) in settings.shares.iter_mut().zip(Class::VARIANTS) {
            let stated = shares.count(class, 1, MAX_SHARE);
            *share = stated.unwrap_or(*share);
        }
    }
    Some(settings)
}

fn key_uses_cookie(key: &Key) -> bool {
    key.leaves()
        .any(|part| matches!(part, Part::Visitor | Part::Class))
}

fn scope_uses_cookie(scope: &Scope) -> bool {
    scope
        .tests()
        .any(|test| matches!(test, Test::Visitor(_) | Test::Class(_)))
}

/// Instances that share Redis must accept each other's cookies, so they cannot each generate a secret.
pub fn require_secret(file: &Fields<'_>) {
    if let Some(redis) = file.get("redis")
        && !file.mentions("secret")
    {
        redis.reject(
            "the visitor cookie with Redis needs `secret`",
            "add `secret: \"${WEIR_SECRET}\"`, the same on every instance",
        );
    }
}

/// The challenge page, with the words of `visitors.text` in place of Weir's own.
pub fn challenge_page(file: &Fields<'_>) -> ChallengePage {
    let mut text = ChallengeText::default();
    let stated = (file.get("visitors"))
        .and_then(|visitors| visitors.member("text")?.fields(&schema::CHALLENGE_TEXT));
    for (name, words) in [
        ("language", &mut text.language),
        ("title", &mut text.title),
        ("message", &mut text.message),
        ("cookies", &mut text.cookies),
        ("link", &mut text.link),
    ] {
        if let Some(stated) = stated.and_then(|fields| fields.get(name)?.text()) {
            *words = stated;
        }
    }
    ChallengePage::new(&text)
}
