//! Decides at which URLs someone is guessing passwords, and how sure that is.
//!
//! A log has no bodies, and much ordinary traffic repeats one request without end: polling, telemetry,
//! webhooks, an app whose token has expired. So repetition alone is never guessing. There must also be
//! evidence that the tries fail, or a path that is plainly a login.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;

use super::clients::{Client, Clients};
use super::login_tries::{Caller, Counts, MIN_TRIES, Tries};
use super::path_names::{Location, Name};

/// A client is persistent from this many tries in a quarter of an hour, or from `PERSISTENT_TOTAL` in all.
const PERSISTENT: u64 = 20;
const PERSISTENT_TOTAL: u64 = 100;
/// Tries in a quarter of an hour that are too many for a monitor that logs in.
const FASTER_THAN_A_MONITOR: u64 = 100;
/// The programs behind one address may have outdated passwords for several user names. A guesser has
/// `SEVERAL_NAMES` and is faster than a monitor, or has `MANY_NAMES`.
const SEVERAL_NAMES: u32 = 5;
const MANY_NAMES: u32 = 15;
/// A person who has forgotten a password gives up after about this many tries.
const CASUAL: u64 = 5;
/// Guessing from many addresses has at least this many.
const MANY_ADDRESSES: usize = 10;
const MAX_FOUND: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    Unsure,
    Sure,
}

/// Which tries a limit counts. It counts only failures if the suspects' failures have their own status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counted {
    All,
    /// The tries that get a 4xx.
    Errors,
    /// The tries that get 200 or a 4xx, at a form that redirects after a success.
    ErrorsAndOk,
}

/// A URL at which someone is guessing, or may be.
pub struct Finding {
    pub location: Location,
    /// Whether the tries are POSTs. If not, they are other requests that got 401.
    pub is_post: bool,
    pub certainty: Certainty,
    /// The persistent clients of which Weir is that certain. It is empty if many addresses each try a little.
    pub guessers: HashSet<IpNet>,
    /// The number of clients that are suspected, and their tries.
    pub suspects: usize,
    pub counts: Counts,
    /// Whether 200 means that a try has failed.
    pub ok_is_failure: bool,
    pub counted: Counted,
    /// The highest peaks of counted tries in a quarter of an hour. The first is of the suspects.
    pub suspect_peak: u64,
    /// The peak of the other clients that got in, or may be people who did.
    pub accepted_peak: u64,
    /// The peak of the programs that Weir is unsure about, beside suspects that it is sure about.
    pub unsure_peak: u64,
    /// The peak of the remaining clients.
    pub other_peak: u64,
}

/// The POSTs at one URL, or the other requests there.
struct Endpoint<'t> {
    location: &'t Location,
    name: Name,
    is_post: bool,
    callers: Vec<&'t Caller>,
    /// How often each client fetched the URL as a page. It is empty unless `is_post`.
    views: HashMap<IpNet, u64>,
    total: Counts,
    ok_is_failure: bool,
    /// Whether a redirect shows that a try has succeeded. Some forms redirect after a failure too.
    redirect_is_success: bool,
    /// Whether most of the clients that succeed here do so often, as at an API and not at a login.
    is_polled: bool,
}

/// The surest first, and then the most tried. `clients` are those of the whole log.
pub fn find(tries: &Tries, clients: &Clients) -> Vec<Finding> {
    let rank = |finding: &Finding| (Reverse(finding.certainty), Reverse(finding.counts.tries));
    let at_each = tries.by_location().filter_map(|(location, callers)| {
        let both = [true, false]
            .into_iter()
            .map(|is_post| Endpoint::new(location, is_post, &callers));
        both.filter_map(|endpoint| endpoint.finding(clients))
            .min_by_key(rank)
    });
    let mut found: Vec<Finding> = at_each.collect();
    found.sort_by_key(|finding| (rank(finding), finding.location.clone()));
    found.truncate(MAX_FOUND);
    found
}

fn sure_if(condition: bool) -> Certainty {
    if condition {
        Certainty::Sure
    } else {
        Certainty::Unsure
    }
}

impl<'t> Endpoint<'t> {
    fn new(location: &'t Location, is_post: bool, all: &[&'t Caller]) -> Endpoint<'t> {
        let (callers, others): (Vec<&Caller>, Vec<&Caller>) =
            all.iter().partition(|caller| caller.is_post == is_post);
        let viewers = others.iter().filter(|caller| is_post && caller.served > 0);
        let views: HashMap<IpNet, u64> = viewers
            .map(|caller| (caller.address, caller.served))
            .collect();
        let (name, total) = (location.name(), Counts::total(&callers));

        // A form redirects the people who get it right, and shows itself again to the others. Three clients are
        // enough to show this, and also to show that a redirect means success.
        let casual = || {
            callers
                .iter()
                .filter(|caller| caller.counts.tries <= CASUAL)
        };
        let led_on = casual()
            .filter(|caller| caller.counts.redirected > 0)
            .count();
        let is_redirecting_form =
            !views.is_empty() && led_on >= 3 && (name.is_login() || 2 * led_on >= casual().count());
        let mut endpoint = Endpoint {
            location,
            name,
            is_post,
            callers,
            views,
            total,
            ok_is_failure: name == Name::WordPress || is_redirecting_form,
            redirect_is_success: false,
            is_polled: false,
        };
        // People who mistype a password and then get it right show that the two statuses differ.
        let mistyped = endpoint
            .callers
            .iter()
            .filter(|Caller { counts, .. }| counts.redirected > 0 && endpoint.failures(counts) > 0);
        endpoint.redirect_is_success =
            name == Name::WordPress || (is_redirecting_form && mistyped.count() >= 3);
        let successes = endpoint
            .callers
            .iter()
            .map(|caller| endpoint.successes(caller));
        let (often, seldom): (Vec<u64>, Vec<u64>) = successes
            .filter(|count| *count > 0)
            .partition(|count| *count > CASUAL);
        endpoint.is_polled = often.len() > seldom.len();
        endpoint
    }

    /// At a path with no telling name, 400 and 403 have too many other causes to count.
    fn failures(&self, counts: &Counts) -> u64 {
        let rejected = if self.name == Name::Other {
            0
        } else {
            counts.rejected
        };
        counts.unauthorized + rejected + if self.ok_is_failure { counts.ok } else { 0 }
    }

    /// A redirect counts, although some applications redirect after a failure too.
    fn successes(&self, caller: &Caller) -> u64 {
        let counts = &caller.counts;
        caller.served
            + counts.accepted
            + counts.redirected
            + if self.ok_is_failure { 0 } else { counts.ok }
    }

    /// Whether at least nine in ten of a client's tries fail. Git and WebDAV clients get 401 before each success,
    /// so their tries do not fail in this sense.
    fn is_failing(&self, caller: &Caller) -> bool {
        let counts = &caller.counts;
        let is_app = self.name == Name::WordPress && counts.is_most(counts.by_wordpress_app);
        counts.tries > 0
            && !is_app
            && 10 * self.failures(counts) >= 9 * (counts.tries + caller.served)
    }

    fn finding(&self, clients: &Clients) -> Option<Finding> {
        let judged = self.callers.iter().filter_map(|caller| {
            Some((self.judge(caller, clients.get(caller.address)?)?, *caller))
        });
        let judged: Vec<(Certainty, &Caller)> = judged.collect();
        let surest = judged.iter().map(|(certainty, _)| *certainty).max();
        let judged_as = |wanted: Certainty| {
            let alike = judged.iter().filter(|(certainty, _)| *certainty == wanted);
            alike.map(|(_, caller)| *caller).collect::<Vec<&Caller>>()
        };
        let addresses = |callers: &[&Caller]| -> HashSet<IpNet> {
            callers.iter().map(|caller| caller.address).collect()
        };
        let (certainty, suspects) = match surest {
            Some(certainty) => (certainty, judged_as(certainty)),
            None => self.judge_many_addresses()?,
        };
        let guessers = match surest {
            Some(_) => addresses(&suspects),
            None => HashSet::default(),
        };
        let unsure = addresses(&judged_as(Certainty::Unsure));

        let counts = Counts::total(&suspects);
        let mut finding = Finding {
            location: self.location.clone(),
            is_post: self.is_post,
            certainty,
            guessers,
            suspects: suspects.len(),
            counts,
            ok_is_failure: self.ok_is_failure,
            counted: self.counted(&counts),
            suspect_peak: 0,
            accepted_peak: 0,
            unsure_peak: 0,
            other_peak: 0,
        };
        for caller in &self.callers {
            let has_browser = (clients.get(caller.address)).is_some_and(|client| client.assets > 0);
            let highest = if finding.guessers.contains(&caller.address) {
                &mut finding.suspect_peak
            } else if unsure.contains(&caller.address) {
                match has_browser {
                    true => &mut finding.accepted_peak,
                    false => &mut finding.unsure_peak,
                }
            } else if self.is_failing(caller) {
                &mut finding.other_peak
            } else {
                &mut finding.accepted_peak
            };
            *highest = (*highest).max(match finding.counted {
                Counted::All => caller.quarter.most,
                Counted::Errors => caller.error_quarter.most,
                Counted::ErrorsAndOk => caller.error_or_ok_quarter.most,
            });
        }
        Some(finding)
    }

    /// `counts` are the suspects' tries.
    fn counted(&self, counts: &Counts) -> Counted {
        let is_nearly_all = |part: u64| 10 * part >= 9 * counts.tries;
        let errors = counts.unauthorized + counts.rejected;
        if is_nearly_all(errors) {
            Counted::Errors
        } else if self.ok_is_failure
            && !self.location.is_xmlrpc()
            && is_nearly_all(errors + counts.ok)
        {
            Counted::ErrorsAndOk
        } else {
            Counted::All
        }
    }

    /// Whether one client is guessing here. `client` is all that it did in the log.
    fn judge(&self, caller: &Caller, client: &Client) -> Option<Certainty> {
        let counts = &caller.counts;
        if caller.quarter.most < PERSISTENT && counts.tries < PERSISTENT_TOTAL {
            return None;
        }
        // Some programs fetch the form before each try, for its token.
        let here = counts.tries + caller.served + self.views.get(&caller.address).unwrap_or(&0);
        let does_little_else = 3 * here >= 2 * client.requests;
        let is_login = self.is_post && self.name.is_login();
        let is_fast = caller.quarter.most >= FASTER_THAN_A_MONITOR;

        if !self.is_failing(caller) {
            // The status does not say whether the tries fail, so only the path's name is left.
            let has_succeeded = counts.is_most(counts.accepted)
                || (counts.is_most(counts.ok) && self.total.unauthorized > 0)
                || (self.redirect_is_success && counts.is_most(counts.redirected))
                || (self.name == Name::WordPress
                    && counts.is_most(counts.redirected + counts.by_wordpress_app));
            let gets_form_again = !self.views.is_empty() && counts.is_most(counts.ok);
            return (is_login && does_little_else && !has_succeeded)
                .then(|| sure_if(client.assets == 0 && (is_fast || gets_form_again)));
        }
        let names = caller.users.count();
        if names >= MANY_NAMES || (names >= SEVERAL_NAMES && is_fast) {
            return Some(Certainty::Sure);
        }
        // A log has no passwords, so a few names that fail again and again may have one old password each,
        // at any speed. Many programs send each request without the name first.
        let repeats_few_names =
            3 * counts.with_user >= counts.tries && counts.is_most(counts.unauthorized);
        if is_login {
            return Some(sure_if(!repeats_few_names));
        }
        if self.successes(caller) > 0 {
            return None;
        }
        if repeats_few_names {
            return Some(Certainty::Unsure);
        }
        // An app whose token has expired gets 401 at several paths, or at a path that others poll. A query
        // usually selects one of many actions at a path.
        let is_stuck_app = client.unauthorized_paths.count() >= 3
            || self.is_polled
            || (self.name == Name::Other && counts.is_most(counts.with_query));
        if is_stuck_app || !does_little_else || client.assets > 0 {
            return None;
        }
        Some(sure_if(self.stands_out_from_people(caller)))
    }

    /// Whether people use this URL as they use a login, and a failing client differs from them by more than
    /// its number of tries.
    fn stands_out_from_people(&self, caller: &Caller) -> bool {
        let got_in = |other: &&Caller| (1..=CASUAL).contains(&self.successes(other));
        let people: Vec<&Caller> = self.callers.iter().copied().filter(got_in).collect();
        if !self.is_post || people.len() < 3 {
            return false;
        }
        let (theirs, own) = (Counts::total(&people), &caller.counts);
        if own.is_most(own.ok) {
            return own.is_most(own.false_browser) && !theirs.is_most(theirs.false_browser);
        }
        // Apps renew their tokens seldom too, and one whose renewal fails may retry without a pause.
        let takes_passwords = match self.name {
            Name::Credentials => !self.location.path.contains("token"),
            _ => !self.views.is_empty(),
        };
        takes_passwords && caller.quarter.most >= FASTER_THAN_A_MONITOR
    }

    /// Whether many addresses each try a little at a login, and fail. Together they must make two thirds of its
    /// tries. Returns those callers.
    fn judge_many_addresses(&self) -> Option<(Certainty, Vec<&'t Caller>)> {
        if !self.is_post || self.name == Name::Other || self.is_polled {
            return None;
        }
        let is_many = |suspects: &[&Caller]| {
            let tries = Counts::total(suspects).tries;
            suspects.len() >= MANY_ADDRESSES
                && tries >= MIN_TRIES
                && 3 * tries >= 2 * self.total.tries
        };
        let callers = || self.callers.iter().copied();
        let failing: Vec<&Caller> = callers().filter(|caller| self.is_failing(caller)).collect();
        if is_many(&failing) {
            return Some((sure_if(self.name.is_login()), failing));
        }
        let is_false_browser = |caller: &&Caller| {
            let counts = &caller.counts;
            counts.is_most(counts.ok) && counts.is_most(counts.false_browser)
        };
        let false_browsers: Vec<&Caller> = callers().filter(is_false_browser).collect();
        let is_form = self.name == Name::Login && !self.views.is_empty();
        (is_form && is_many(&false_browsers)).then_some((Certainty::Unsure, false_browsers))
    }
}
