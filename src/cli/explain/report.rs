//! What `explain` has found, and its text.

use serde::Serialize;

use super::crawler_and_geo::Origin;
use super::step::Step;
use crate::limit::Time;
use crate::text::{row, table};

#[derive(Default, Serialize)]
pub struct Explanation {
    /// The time of the request, by the wall clock.
    #[serde(skip)]
    pub wall: Time,
    pub client: String,
    pub client_reason: String,
    pub api_key: Option<String>,
    pub user: Option<String>,
    pub tenant: Option<String>,
    pub plan: Option<String>,
    #[serde(flatten)]
    pub origin: Option<Origin>,
    /// Where the request has something that is no listed key.
    #[serde(skip)]
    pub unlisted_in: Option<String>,
    /// Why a bearer token gave no identity.
    pub token_error: Option<String>,
    /// The entry of `auth` by which the client must sign in first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<String>,
    pub route: Option<String>,
    #[serde(skip)]
    pub route_words: String,
    /// The path and query that a `rewrite` gives, and the route whose guards then apply too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewritten: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub onward_route: Option<String>,
    /// Where a `redirect` leads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
    /// The method that the request asks to be taken for, and the route that it has then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_method: Option<(String, String)>,
    /// The accounts that a login counts against.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub accounts: Vec<Account>,
    /// Set if the route has a login, and the request is no attempt at it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_attempt: bool,
    pub limits: Vec<Step>,
    /// With `--live`, the commands that would let the request through.
    #[serde(skip)]
    pub lifts: Vec<String>,
    /// The status of the refusal, if Weir refuses the request whatever the counts are. With `--live`, also if
    /// the present counts refuse it.
    pub status: Option<u16>,
    pub detail: Option<String>,
}

#[derive(Serialize)]
pub struct Account {
    pub name: String,
    pub reason: String,
}

impl Explanation {
    pub fn render(&self) -> String {
        let names = [
            ("key", &self.api_key),
            ("user", &self.user),
            ("tenant", &self.tenant),
            ("plan", &self.plan),
        ];
        let names: Vec<String> = names
            .iter()
            .filter_map(|(what, name)| Some(format!("{what} {}", name.as_ref()?)))
            .collect();
        let mut rows = vec![
            row![
                "client",
                format!("{} ({})", self.client, self.client_reason)
            ],
            row![
                "identity",
                if names.is_empty() {
                    "none".to_owned()
                } else {
                    names.join(", ")
                }
            ],
        ];
        rows.extend(
            self.origin
                .as_ref()
                .map(|origin| row!["visitor", origin.describe()]),
        );
        rows.extend(self.unlisted_in.as_ref().map(|place| {
            row![
                "api key",
                format!("the one in {place} is not listed, or has expired")
            ]
        }));
        rows.extend(
            self.token_error
                .as_ref()
                .map(|cause| row!["token", format!("not accepted: {cause}")]),
        );
        rows.extend(self.auth.as_ref().map(|name| {
            row![
                "sign-in",
                format!("needed, by {name}; the rest assumes that it succeeds")
            ]
        }));
        rows.extend(
            self.route
                .as_ref()
                .map(|name| row!["route", format!("{name}: {}", self.route_words)]),
        );
        rows.extend(
            self.rewritten
                .as_ref()
                .map(|target| row!["rewritten", target]),
        );
        rows.extend(self.onward_route.as_ref().map(|name| {
            row![
                "also route",
                format!("{name}: its guards apply, since it has that path")
            ]
        }));
        if let Some((method, route)) = &self.other_method {
            rows.push(row![
                "also method",
                format!("{method}, by its override: the guards of {route} apply to that too")
            ]);
        }
        rows.extend(
            self.accounts
                .iter()
                .map(|account| row!["account", format!("{} ({})", account.name, account.reason)]),
        );
        if self.no_attempt {
            rows.push(row![
                "account",
                "none, since the request is no attempt to log in"
            ]);
        }
        rows.extend(self.location.as_ref().map(|url| row!["location", url]));
        rows.extend(
            self.status
                .zip(self.detail.as_ref())
                .map(|(status, detail)| row!["answer", format!("{status}: {detail}")]),
        );
        rows.extend(self.lifts.iter().map(|command| row!["to lift it", command]));
        let steps = self.limits.iter().enumerate().map(|(position, step)| {
            row![
                format!("{}.", position + 1),
                step.name,
                step.key.as_deref().unwrap_or("-"),
                step.words
            ]
        });
        let limits = if self.limits.is_empty() {
            "\nNo limit applies.\n".to_owned()
        } else {
            format!("\nlimits, in order:\n{}", table("  ", steps))
        };
        table("", rows) + &limits
    }
}
