//! What the engine has learned about a request. This is plain data, which owns no holds and no queue places.

use std::sync::Arc;

use super::api::take_request::TakeOrder;
use super::{Refusal, Verdict, Verdicts};
use crate::limit::Time;
use crate::policy::{
    Amounts, Attempt, Bill, Identity, LoginResult, Match, MatchContext, Policy, Subject, Tokens,
};
use crate::request::Request;

/// What the engine has found out about one request. Responses, logs and reports are made from it.
///
/// It is large, so each request has one in a box, which is filled in place and handed from state to state.
#[derive(Default)]
pub struct DecisionInfo<'e> {
    pub identity: Identity<'e>,
    pub route: Option<Match>,
    /// For a login: the attempt, which names an account. The next field is the digest by which logs name that
    /// account.
    pub attempt: Option<Attempt>,
    pub account_digest: Option<u64>,
    /// One entry for each login that the request is an attempt at.
    pub logins: Vec<LoginAttempt>,
    /// Whether a login has examined the request, and found that it is not a login attempt.
    pub is_no_attempt: bool,
    /// The digest of the account whose login has made the client known. The visitor cookie is marked with it.
    pub proved_account: Option<u64>,
    pub verdicts: Verdicts<'e>,
    /// Whether it follows a page that its client has just been given, as that page's assets do.
    pub is_follow_up: bool,
    /// Set if `fair: visitor` has refused it: the part of strangers' recent requests that were refused,
    /// in percent. The challenge's work rises with it.
    pub shortage: Option<u8>,
    /// Whether the request has had to wait in a queue.
    pub was_delayed: bool,
    /// When the head of the response arrived.
    pub responded: Option<Time>,
    /// The amounts that the request is expected to use: the route's cost, or an estimate.
    pub estimate: Amounts,
    /// What an admitted request is charged, once that is final.
    pub bill: Option<Bill>,
    /// Whether it was admitted without a slot at its upstream, because its route has a file for it.
    pub has_file: bool,
    /// Whether the request goes to a language model.
    pub is_llm: bool,
    /// For a call of the decision API that has been decided: the allowances and clients that it has named.
    pub order: Option<Box<TakeOrder<'e>>>,
}

/// A request's attempt at one login.
pub struct LoginAttempt {
    /// The index of the login's route, which need not be the request's own.
    pub route: usize,
    /// The outcome of the attempt, once it has been judged.
    pub result: Option<LoginResult>,
}

/// What an access log records of a request. `replay` uses it in place of the request's body and response.
#[derive(Default)]
pub struct LoggedRequest {
    pub account: Option<Vec<u8>>,
    /// `false` if the log shows that it was no attempt at a login.
    pub may_be_attempt: bool,
    /// Whether the log shows that it was one, as Weir's own log does.
    pub is_attempt: bool,
    /// Whether it has sent Basic credentials, or was asked for them.
    pub has_basic: bool,
    /// Whether it got 401 and has no user. On a route with `auth`, it has then not signed in.
    pub was_unauthorized: bool,
    pub cost: Option<u64>,
    pub tokens: Option<Tokens>,
    pub model: Option<String>,
    /// For each limit, whether the log lacks the fields to judge it.
    pub skip: Arc<[bool]>,
}

impl DecisionInfo<'_> {
    /// How the request was judged as a login attempt. Of several judgements, a failure is reported.
    pub fn result(&self) -> Option<LoginResult> {
        let mut results = self.logins.iter().filter_map(|attempt| attempt.result);
        let failure = results.clone().find(|one| *one == LoginResult::Failure);
        failure.or_else(|| results.next())
    }

    /// Whether `refusal` is for being over the client's fair share, of a limit or of the upstream.
    pub fn is_over_share(&self, refusal: &Refusal) -> bool {
        match refusal {
            Refusal::OverShare => true,
            Refusal::Limited { .. } => self.verdicts.refusing().any(Verdict::is_over_share),
            _ => false,
        }
    }

    /// The view of the request against which conditions and limit keys are evaluated.
    pub(super) fn context<'a>(
        &'a self,
        policy: &'a Policy,
        request: &Request<'a>,
        found: Match,
    ) -> MatchContext<'a> {
        MatchContext {
            attempt: self.attempt.as_ref(),
            ..policy.context(request, &self.identity, found)
        }
    }

    /// The subject whose allowance the request draws on, in the limit at `index`.
    pub fn subject<'a>(
        &'a self,
        policy: &'a Policy,
        request: &Request<'a>,
        index: usize,
    ) -> Option<Subject<'a>> {
        let context = self.context(policy, request, self.route?);
        let draw = policy.draw_limited(index, &context).ok()?.ok()?;
        Some(draw.subject)
    }

    /// The request's client in the limit at `index`. For a fair limit that is one of the clients who share
    /// the allowance. For any other limit it is the allowance's subject.
    pub fn client<'a>(
        &'a self,
        policy: &'a Policy,
        request: &Request<'a>,
        index: usize,
    ) -> Option<Subject<'a>> {
        match &policy.limits[index].fair {
            Some(fair) => Some(fair.client(
                &self.context(policy, request, self.route?),
                &policy.client_ip,
            )),
            None => self.subject(policy, request, index),
        }
    }
}
