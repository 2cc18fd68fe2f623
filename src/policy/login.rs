//! A login route: whether a request is an attempt, and on whose account.

use http::header::AUTHORIZATION;

use super::{
    BodyNeed, GraphqlAlias, MatchContext, ResponseField, ResponseTest, Scope, UpstreamResponse,
};
use crate::limit::Time;
use crate::request::graphql::Argument;
use crate::request::{
    Body, BodyScanner, Fold, Invalid, Request, Source, ValueTest, as_latin, fold, method_override,
};

/// The longest name of an account, in bytes. An email address has at most 254.
const MAX_NAME: usize = 256;

/// The accounts that one request may name.
const MAX_NAMES: usize = 2;

/// The name of the one account of `account: none`.
pub const EVERYONE: &[u8] = b"none";

#[derive(Debug)]
pub struct Login {
    /// The name of its route.
    pub name: String,
    /// The places that hold the account's name. There are none for `account: none`.
    pub account: Vec<Source>,
    /// The places whose values together make one guess.
    pub password: Vec<Source>,
    pub fold: Fold,
    pub success: ResponseTest,
    pub ignore: ResponseTest,
    /// Where a success hands out what the next step needs.
    pub ticket: Option<ResponseField>,
    /// If this is set, `account` has a ticket in place of a name.
    pub after: Option<EarlierStep>,
    pub scope: Scope,
    /// `None` remembers a client unless it is handed a ticket.
    pub remember: Option<bool>,
    /// Where a success names the account that it is for. Only that account then knows the client.
    pub confirm: Option<ResponseField>,
    pub shadow: bool,
    /// `None` unless the file has `missing`.
    pub missing: Option<MissingAccount>,
    /// Indexes of the budgets among the policy's limits, in order.
    pub budgets: Vec<usize>,
    /// The upstream's name. A client is known to the logins of one application only.
    pub realm: String,
}

/// The login that hands out the tickets which another takes.
#[derive(Debug)]
pub struct EarlierStep {
    pub name: String,
    pub ticket: ResponseField,
}

/// What is done with an attempt that names no account.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum MissingAccount {
    Reject,
    Ip,
}

/// An attempt, as its request states it.
#[derive(Default)]
pub struct LoginGuess {
    /// Each value that a backend could take for the account, or for the ticket.
    pub names: Vec<Name>,
    /// All that the `password` places hold. `None` if they are empty.
    pub password: Option<Vec<Vec<u8>>>,
    pub aliases: Vec<GraphqlAlias>,
    /// Whether it asks to be taken for another method. The backend may then take it for a logout,
    /// whose response can look like a login's.
    pub is_overridden: bool,
    /// The cookie that is the next step's ticket, unless the response replaces it.
    pub session: Option<Vec<u8>>,
}

pub struct Name {
    pub text: Vec<u8>,
    /// Where it was found, in words.
    pub place: String,
}

/// What the response to an attempt means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LoginResult {
    Success,
    Ignored,
    Failure,
}

impl LoginResult {
    pub const ALL: [LoginResult; 3] = [
        LoginResult::Success,
        LoginResult::Ignored,
        LoginResult::Failure,
    ];

    pub fn word(self) -> &'static str {
        self.into()
    }
}

impl Login {
    /// The error for an attempt that names no account.
    pub fn no_account() -> Invalid {
        Invalid::new(400, "the request names no account")
    }

    pub fn is_basic(&self) -> bool {
        self.account == [Source::BasicAuth]
    }

    /// Whether it tells attempts from its route's other requests by itself.
    pub fn picks_attempts(&self) -> bool {
        self.scope.when.is_some() || self.is_basic() || self.graphql().next().is_some()
    }

    /// Whether an attempt has something in its body that must be read whole.
    fn needs_whole_body(&self) -> bool {
        let mut places = self.account.iter().chain(&self.password);
        self.scope.reads_body()
            || places.any(|place| matches!(place, Source::Form(_) | Source::Json(_)))
    }

    /// `None` if nothing of the body is needed.
    pub fn body_need(&self) -> Option<BodyNeed> {
        if !self.needs_whole_body() && self.graphql().next().is_none() {
            return None;
        }
        // A large body passes if something can watch it for the sign of an attempt.
        let can_be_watched = !self.needs_whole_body() || self.scope.when_reads_body();
        Some(match (self.shadow, can_be_watched) {
            (true, _) => BodyNeed::IfReadable,
            (false, true) => BodyNeed::WhileSmall,
            (false, false) => BodyNeed::Required,
        })
    }

    /// What watches a body that is too large to read, and ends the request if it is an attempt.
    pub fn scanners(&self, context: &MatchContext<'_>) -> Vec<BodyScanner> {
        let headers = context.request.head.headers;
        let calls = self
            .graphql()
            .map(|argument| BodyScanner::for_call(&argument.field, headers));
        let groups = self
            .scope
            .missing_fields(context)
            .into_iter()
            .map(|fields| {
                let tested = fields.into_iter().map(|(field, globs)| {
                    let globs = globs.to_vec();
                    let test = move |value: &[u8]| globs.iter().any(|glob| glob.matches(value));
                    (field, Box::new(test) as ValueTest)
                });
                BodyScanner::for_fields(tested.collect(), headers)
            });
        calls.chain(groups).collect()
    }

    pub fn graphql(&self) -> impl Iterator<Item = &Argument> {
        self.account.iter().filter_map(|place| match place {
            Source::Graphql(argument) => Some(argument),
            _ => None,
        })
    }

    /// The places in a response where this login looks for tickets, each with the login whose they
    /// are. An earlier step's may be renewed by any response.
    pub fn ticket_fields(
        &self,
        result: LoginResult,
    ) -> impl Iterator<Item = (&str, &ResponseField)> {
        let own = self
            .ticket
            .iter()
            .filter(move |_| result == LoginResult::Success);
        let renewed = self
            .after
            .iter()
            .map(|step| (step.name.as_str(), &step.ticket));
        own.map(|ticket| (self.name.as_str(), ticket))
            .chain(renewed)
    }

    /// The paths at which it looks into a response's JSON.
    fn json_paths(&self) -> impl Iterator<Item = &str> {
        let tests = self
            .success
            .json
            .iter()
            .chain(&self.ignore.json)
            .map(|(path, _)| path.as_str());
        tests.chain(
            self.ticket_fields(LoginResult::Success)
                .map(|(_, field)| field)
                .chain(&self.confirm)
                .filter_map(|field| match field {
                    ResponseField::Json(path) => Some(path.as_str()),
                    ResponseField::Cookie(_) | ResponseField::Header(_) => None,
                }),
        )
    }

    pub fn reads_response(&self) -> bool {
        !self.success.body.is_empty()
            || !self.ignore.body.is_empty()
            || self.json_paths().next().is_some()
    }

    /// `None` if the request is no attempt. In shadow, one that cannot be read is none.
    pub fn guess(
        &self,
        context: &MatchContext<'_>,
        is_overridden: bool,
    ) -> Result<Option<LoginGuess>, Invalid> {
        match self.guess_strictly(
            context,
            LoginGuess {
                is_overridden,
                ..LoginGuess::default()
            },
        ) {
            Err(_) if self.shadow => Ok(None),
            guess => guess,
        }
    }

    fn guess_strictly(
        &self,
        context: &MatchContext<'_>,
        mut guess: LoginGuess,
    ) -> Result<Option<LoginGuess>, Invalid> {
        let request = &context.request;
        if !self.scope.covers(context)? || self.only_asks_for_credentials(request) {
            return Ok(None);
        }

        // `when` holds without the body, as by a field in the query.
        if let Some(flaw) = request.body.and_then(Body::flaw)
            && self.needs_whole_body()
        {
            return Err(flaw.clone());
        }

        if self.account.is_empty() {
            guess.names.push(Name {
                text: EVERYONE.to_vec(),
                place: "`account: none`".to_owned(),
            });
        } else if self.graphql().next().is_none() {
            guess.names = self.names(request)?;
        } else if !self.read_call(request, &mut guess)? {
            return Ok(None);
        }
        add_latin_readings(&mut guess.names, request);
        self.check_names(&mut guess.names)?;
        if guess.names.is_empty() && !self.takes_nameless(&guess) {
            return Err(Login::no_account());
        }
        guess.password = self.password(request);
        if let Some(ResponseField::Cookie(name)) = &self.ticket {
            let cookie = Source::Cookie(name.clone()).value(request);
            guess.session = cookie.ok().flatten().map(std::borrow::Cow::into_owned);
        }
        Ok(Some(guess))
    }

    /// Whether an attempt with no name is counted by its address. A logout button sends one, and so
    /// does git with an empty user or a bearer token.
    fn takes_nameless(&self, guess: &LoginGuess) -> bool {
        match self.missing {
            Some(missing) => missing == MissingAccount::Ip,
            None => guess.is_overridden || self.is_basic(),
        }
    }

    /// git and browsers first try without credentials, to learn that they are needed.
    fn only_asks_for_credentials(&self, request: &Request<'_>) -> bool {
        self.is_basic()
            && self.missing != Some(MissingAccount::Reject)
            && !request.head.headers.contains_key(AUTHORIZATION)
    }

    /// The name in the body, and the one in the query. Backends differ in which they believe.
    fn names(&self, request: &Request<'_>) -> Result<Vec<Name>, Invalid> {
        let in_both = |places: &[Source]| -> Result<[Option<Name>; 2], Invalid> {
            Ok([
                one_name(places, &request.without_query())?,
                one_name(
                    places,
                    &Request {
                        body: None,
                        ..*request
                    },
                )?,
            ])
        };
        let mut found = in_both(&self.account)?;
        if found.iter().all(Option::is_none) {
            found = in_both(
                &self
                    .account
                    .iter()
                    .filter_map(Source::unnested)
                    .collect::<Vec<_>>(),
            )?;
        }
        let [in_body, mut in_query] = found;
        if let Some(name) = &mut in_query {
            name.place += " in the query";
        }
        // The query could then be a decoy for a name in XML, say.
        let has_foreign_body = request.body.is_some_and(|body| !body.is_empty())
            && !method_override::is_form_or_json(request.head.headers);
        if in_body.is_none() && has_foreign_body {
            return Ok(Vec::new());
        }
        Ok(in_body.into_iter().chain(in_query).collect())
    }

    /// Says whether the request calls one of the login's GraphQL fields.
    fn read_call(&self, request: &Request<'_>, guess: &mut LoginGuess) -> Result<bool, Invalid> {
        let mut called = None;
        for argument in self.graphql() {
            let Some(call) = argument.find(request)? else {
                continue;
            };
            if called
                .replace(&argument.field)
                .is_some_and(|earlier| *earlier != argument.field)
            {
                return Err(Invalid::new(400, "the request logs in more than once"));
            }
            for path in self.json_paths() {
                // Otherwise a client could make any field of the response look like a success.
                if let Some(name) = path
                    .split('.')
                    .skip(1)
                    .find(|name| call.is_alias_of_other_field(name))
                {
                    return Err(Invalid::new(
                        400,
                        format!("`{name}` cannot be an alias in a request that logs in"),
                    ));
                }
                guess.aliases.push(GraphqlAlias {
                    path: path.to_owned(),
                    in_response: call.in_response(&argument.field, path),
                });
            }
            guess.names.extend(call.values.into_iter().map(|text| Name {
                text,
                place: argument.to_string(),
            }));
        }
        Ok(called.is_some())
    }

    /// Leaves each name once, and none that is blank.
    fn check_names(&self, names: &mut Vec<Name>) -> Result<(), Invalid> {
        if let Some(long) = names
            .iter()
            .find(|name| name.text.len() > MAX_NAME && self.after.is_none())
        {
            return Err(Invalid::new(
                400,
                format!("{} is longer than {MAX_NAME} bytes", long.place),
            ));
        }
        for name in std::mem::take(names) {
            if !fold(&name.text).is_empty() && names.iter().all(|kept| kept.text != name.text) {
                names.push(name);
            }
            if names.len() > MAX_NAMES {
                return Err(Invalid::new(400, "the request names too many accounts"));
            }
        }

        Ok(())
    }

    /// A password that cannot be read is as none, so that the guess is counted.
    fn password(&self, request: &Request<'_>) -> Option<Vec<Vec<u8>>> {
        let mut parts = Vec::new();
        let mut is_given = false;
        for place in self
            .password
            .iter()
            .flat_map(|place| [Some(place.clone()), place.unnested()])
            .flatten()
        {
            let values = place.secrets(request).ok()?;
            is_given |= values.iter().any(|value| !value.is_empty());
            parts.push(values.len().to_le_bytes().to_vec());
            parts.extend(values.into_iter().map(std::borrow::Cow::into_owned));
        }
        is_given.then_some(parts)
    }

    /// For a log that has no headers. A test that has no status then never holds.
    pub fn judge_by_status(&self, status: u16) -> LoginResult {
        self.judge_by(|test| {
            test.status
                .as_ref()
                .is_some_and(|statuses| statuses.contains(status))
        })
    }

    pub fn judge(&self, response: &UpstreamResponse<'_>, now: Time) -> LoginResult {
        self.judge_by(|test| test.holds(response, now))
    }

    fn judge_by(&self, holds: impl Fn(&ResponseTest) -> bool) -> LoginResult {
        if holds(&self.success) {
            LoginResult::Success
        } else if holds(&self.ignore) {
            LoginResult::Ignored
        } else {
            LoginResult::Failure
        }
    }
}

/// Bytes that are UTF-8 are another name to a backend which believes that they are Latin-1.
fn add_latin_readings(names: &mut Vec<Name>, request: &Request<'_>) {
    if !Body::claims_latin(request.head.headers) {
        return;
    }
    for index in 0..names.len() {
        let text = as_latin(&names[index].text)
            .collect::<String>()
            .into_bytes();
        if fold(&text) != fold(&names[index].text) {
            let place = format!("{} in Latin-1", names[index].place);
            names.push(Name { text, place });
        }
    }
}

/// The name that all of `places` agree on.
fn one_name(places: &[Source], request: &Request<'_>) -> Result<Option<Name>, Invalid> {
    let mut name: Option<Name> = None;
    for place in places {
        let Some(text) = place.name(request)? else {
            continue;
        };
        let first = name.get_or_insert_with(|| Name {
            text: text.to_vec(),
            place: place.to_string(),
        });
        if first.text != *text {
            return Err(Invalid::new(
                400,
                "the request names two different accounts",
            ));
        }
    }
    Ok(name)
}
