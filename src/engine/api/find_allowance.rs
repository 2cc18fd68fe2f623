//! Finds the allowance that an entry of a call of the decision API names.

use std::sync::Arc;

use super::take_request::Take;
use crate::engine::{Engine, Who};
use crate::policy::{Claims, Credential, Identity, Limit, Part};
use crate::request::{Invalid, parse_address};

impl Engine {
    /// Looks up a limit, and the allowance that `key` names in it. `key` has a value for each part of the
    /// limit's key.
    pub fn take_of(
        &self,
        name: &str,
        key: &[String],
        units: u64,
        plan: Option<String>,
    ) -> Result<Take<'_>, Invalid> {
        let is_named = |limit: &Limit| limit.name == name && limit.budget.is_none();
        let index = self.policy.limits.iter().position(is_named);
        let index =
            index.ok_or_else(|| Invalid::new(404, format!("no limit is named {name:?}")))?;
        let limit = &self.policy.limits[index];
        let values = values_by_part(limit, key)?;
        let value_of = |wanted: &Part| {
            values
                .iter()
                .find(|(part, _)| *part == wanted)
                .map(|(_, text)| *text)
        };
        let subject = limit.key.subject_from(|part| {
            Ok(value_of(part).and_then(|text| part.spelled(text, &self.policy.client_ip)))
        })?;
        let subject = subject.ok_or_else(|| {
            Invalid::new(
                400,
                format!("`key` is not a valid value of `{}`", limit.key),
            )
        })?;

        let [api_key, tenant, user] =
            [Part::ApiKey, Part::Tenant, Part::User].map(|part| value_of(&part).map(str::to_owned));
        let plan_of_tenant = || {
            let tenant = tenant.clone().filter(|_| !limit.plans.is_empty())?;
            self.identity_of(&Who::Tenant(tenant))
                .plan()
                .map(str::to_owned)
        };
        let claims = Claims {
            plan: plan.or_else(plan_of_tenant),
            tenant,
            user,
            ..Claims::default()
        };
        let identity = Identity {
            key: api_key.map(|id| self.key_named(id)).unwrap_or_default(),
            claims: Some(Arc::new(claims)),
            ..Identity::default()
        };
        let ip = value_of(&Part::Ip).and_then(parse_address);
        Ok(Take {
            index,
            subject,
            units,
            identity,
            ip,
        })
    }

    fn key_named(&self, id: String) -> Credential<'_> {
        match self.policy.api_keys.as_ref().map(|keys| keys.by_id(&id)) {
            Some(listed @ Credential::Listed(_)) => listed,
            _ => (self.state.verified.find(|key| key.id == id))
                .map_or(Credential::Unlisted(id), Credential::Verified),
        }
    }
}

/// Pairs each value with its part of the limit's key. For a part with `any`, the value names its choice, as in
/// `tenant=acme`.
fn values_by_part<'a>(
    limit: &'a Limit,
    key: &'a [String],
) -> Result<Vec<(&'a Part, &'a str)>, Invalid> {
    let (parts, name) = (&limit.key.parts, &limit.name);
    if key.len() != parts.len() || key.iter().any(String::is_empty) {
        let wanted = crate::text::counted(parts.len() as u64, "value");
        return Err(Invalid::new(
            400,
            format!(
                "the limit `{name}` counts by `{}`, so `key` needs {wanted}, and none may be empty",
                limit.key
            ),
        ));
    }
    let pair = |(part, text): (&'a Part, &'a String)| {
        let Part::Any(choices) = part else {
            return Ok((part, text.as_str()));
        };
        let chosen = choices
            .iter()
            .find_map(|choice| Some((choice, text.strip_prefix(&format!("{choice}="))?)));
        chosen.ok_or_else(|| Invalid::new(400, format!("the limit `{name}` counts by any of `{part}`, so write the value as `{}=VALUE`", choices[0])))
    };
    parts.iter().zip(key).map(pair).collect()
}
