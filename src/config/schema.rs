//! Every field of the file. The reader checks keys against these tables, and the JSON Schema is
//! made from them.

use strum::VariantNames;

use super::keywords::{
    AlgorithmWord, AuthPreset, BalanceWord, LogFormat, LogLevel, Mode, QuotaHeaders, StoreError,
    Weekday,
};
use crate::policy::{ChallengeMode, DotDot, Missing, MissingAccount, Priority, StoreKind, Unit};
use crate::server::Asker;
use crate::telemetry::Access;
use Shape::{Either, Fields, Flag, List, Named, Scalar, Word};

pub struct Section {
    /// As a message names it: `a limit`.
    pub title: &'static str,
    pub required: &'static [&'static str],
    pub fields: &'static [Field],
}

/// Fields that an earlier release had: the section, the field, and what to write instead.
pub const REMOVED: [(&Section, &str, &str); 2] = [
    (
        &UPSTREAM,
        "set_headers",
        "write `request_headers: { set: { Name: value } }`",
    ),
    (&RESPONSE, "html", "write `pages: { 429: page.html }`"),
];

pub struct Field {
    pub name: &'static str,
    pub shape: Shape,
    pub about: &'static str,
}

#[derive(Clone, Copy)]
pub enum Shape {
    Scalar,
    Flag,
    Word(&'static [&'static str]),
    Fields(&'static Section),
    /// A map whose keys the operator chooses.
    Named(&'static Shape),
    /// A list, or one bare item.
    List(&'static Shape),
    Either(&'static Shape, &'static Shape),
}

macro_rules! section {
    ($constant:ident, $title:literal, [$($required:literal),*], $($name:literal: $shape:expr, $about:literal;)*) => {
        pub const $constant: Section = Section {
            title: $title,
            required: &[$($required),*],
            fields: &[$(Field { name: $name, shape: $shape, about: $about }),*],
        };
    };
}

const SCALARS: Shape = List(&Scalar);
const ADDRESSES: Shape = List(&Either(&Scalar, &Fields(&ADDRESS_FILE)));
const CONDITION: Shape = List(&Named(&ADDRESSES));
const PLANS: Shape = Named(&Either(&Scalar, &Fields(&NUMBERS)));
const KEY: Shape = List(&Either(&Scalar, &Fields(&ANY)));
const FAIRNESS: Shape = Either(&KEY, &Fields(&FAIR));
const FOLDING: Shape = Either(&Flag, &Either(&Word(&["email", "wiki"]), &Fields(&FOLD)));
const MODE: Shape = Word(Mode::VARIANTS);
const STORE: Shape = Word(StoreKind::VARIANTS);
const ON_STORE_ERROR: Shape = Either(&Word(StoreError::VARIANTS), &Fields(&NUMBERS));

section!(FILE, "the file", ["listen"],
    "listen": List(&Either(&Scalar, &Fields(&LISTENER))), "Where clients connect, as `127.0.0.1:8080`.";
    "upstreams": Named(&Either(&Scalar, &Fields(&UPSTREAM))), "Backends by name, as `app: http://127.0.0.1:3000`.";
    "limits": Named(&Fields(&LIMIT)), "Limits by name.";
    "routes": List(&Either(&Fields(&ROUTE), &Fields(&INCLUDE))), "Routes in order; the first that matches wins.";
    "client_ip": Fields(&CLIENT_IP), "How to find the client's address behind proxies.";
    "api_keys": Fields(&API_KEYS), "The list of API keys, and where to find the key in a request.";
    "visitors": Fields(&VISITORS), "How `fair: visitor` treats the classes of visitors.";
    "crawlers": List(&Either(&Scalar, &Fields(&CRAWLER))), "The crawlers that Weir verifies: presets such as `google`, or your own entries.";
    "geo": SCALARS, "Files in mmdb format that give the `country` and `asn` of an address.";
    "jwt": Fields(&JWT), "How to verify bearer tokens.";
    "auth": Named(&Fields(&AUTH)), "Ways to sign in, by name. A route asks for one with `auth`.";
    "acme": Fields(&ACME), "How certificates are obtained, for listeners with `tls: acme`.";
    "max_body": Scalar, "The largest body of a request, as `10MiB`. Default: no limit.";
    "buffer_body": Flag, "Receive a whole body before it is forwarded. Needs `max_body`.";
    "max_spilled": Scalar, "The disk space that all buffered request bodies may use together. Default 4GiB, or twice `max_body`.";
    "compress": Flag, "Compress text with zstd, br or gzip.";
    "request_headers": Fields(&HEADERS), "Header changes for every request that is forwarded.";
    "response_headers": List(&Fields(&RESPONSE_HEADERS)), "Header changes for every response, including Weir's own responses.";
    "usage": Either(&Flag, &Fields(&USAGE)), "Keeps daily totals for each key, tenant and user.";
    "response": Fields(&RESPONSE), "Quota headers, and what Weir's response to a refused request looks like.";
    "redis": Fields(&REDIS), "Shares limits between instances.";
    "admin": Fields(&ADMIN), "The listener for health, metrics, the API and the status page.";
    "events": Fields(&EVENTS), "Sends events, such as a flood or a quota's warning, to a webhook.";
    "secret": Scalar, "The secret with which Weir hashes account names and signs its cookies.";
    "state_dir": Scalar, "The directory where counts are saved so that they survive a restart, or `off`. Weir uses one by default if there are long limits, logins or `usage`.";
    "timeouts": Fields(&TIMEOUTS), "Timeouts for connections from clients.";
    "max_connections": Scalar, "The most client connections that may be open at once. Default 50000.";
    "pace_refusals": Scalar, "Whether a connection that ignores `Retry-After` is paused for a second after each refusal. Default: true.";
    "max_connections_per_ip": Scalar, "The most connections from one address. Trusted proxies are exempt. Default: no limit.";
    "max_buffered": Scalar, "The memory for data that waits for slow clients or for a decision. Default 256MiB.";
    "threads": Scalar, "Worker threads. Default: the cores that the process may use.";
    "log": Fields(&LOG), "Weir's own log and the access log.";
);

section!(INCLUDE, "an `include`", ["include"],
    "include": SCALARS, "Files whose routes stand here, as `sites/*.yaml`. Each may also have `upstreams`, `limits` and `auth`.";
);

section!(INCLUDED_FILE, "an included file", [],
    "routes": List(&Fields(&ROUTE)), "Routes in order.";
    "upstreams": Named(&Either(&Scalar, &Fields(&UPSTREAM))), "Backends by name.";
    "limits": Named(&Fields(&LIMIT)), "Limits by name, which cover only this file's routes.";
    "auth": Named(&Fields(&AUTH)), "Ways to sign in, by name.";
);

section!(LISTENER, "a listener", ["address"],
    "address": Scalar, "An address and port, as `0.0.0.0:8443`.";
    "tls": List(&Either(&Word(&["acme"]), &Fields(&CERTIFICATE))), "`acme`, or certificates in files. Weir picks the certificate by the host name that the client asks for.";
    "redirect_to_https": Flag, "Redirect every request (308) to the first listener with `tls`.";
    "proxy_protocol": Flag, "Expect a PROXY header, from trusted proxies only.";
    "decide": Word(Asker::VARIANTS), "Only give decisions, to this kind of proxy or through the `api`, and forward nothing.";
    "token": Scalar, "The bearer token for `decide: api`. Required unless the address is loopback.";
);

section!(ACME, "`acme`", ["agree_to_terms"],
    "hosts": SCALARS, "The names to obtain certificates for. Default: each route's `host`, and wildcards only with `dns`.";
    "email": Scalar, "The email address at which the certificate authority can reach you.";
    "agree_to_terms": Flag, "`true` says that you agree to the authority's terms of service.";
    "directory": Scalar, "The authority's directory URL, or `staging`. Default: Let's Encrypt.";
    "ca": Scalar, "A PEM file with the authority that signed a private directory's certificate.";
    "eab": Fields(&EAB), "An external account, for authorities that ask for one.";
    "dns": Fields(&DNS), "A program that publishes DNS records, for wildcards and for hosts that the authority cannot reach.";
);

section!(DNS, "`dns`", ["command"],
    "command": Scalar, "The program. It gets `present` or `cleanup`, the record's name, and its value.";
    "timeout": Scalar, "How long one run of the program may take. Default 2min.";
    "wait": Scalar, "A fixed time to wait for the record. Default: until the name's servers show it.";
    "resolver": Scalar, "The DNS server through which Weir finds the name's servers, as `192.0.2.53:53`. Default: the system's.";
);

section!(EAB, "`eab`", ["key_id", "hmac_key"],
    "key_id": Scalar, "The key's id.";
    "hmac_key": Scalar, "The key, in Base64.";
);

section!(HEADERS, "changes to headers", [],
    "set": Named(&SCALARS), "Headers to set, each with a template that replaces its value. An empty value removes the header.";
    "add": Named(&SCALARS), "Headers to add, each with a template. Existing headers of the same name are kept.";
    "remove": SCALARS, "The names of headers to remove.";
);

section!(RESPONSE_HEADERS, "changes to headers", [],
    "set": Named(&SCALARS), "Headers to set, each with a template that replaces its value. An empty value removes the header.";
    "add": Named(&SCALARS), "Headers to add, each with a template. Existing headers of the same name are kept.";
    "remove": SCALARS, "The names of headers to remove.";
    "status": SCALARS, "The statuses that these changes are for, as `200`, `2xx` or `500-504`.";
);

section!(CERTIFICATE, "a certificate", ["cert", "key"],
    "cert": Scalar, "A PEM file with the certificate and then its chain.";
    "key": Scalar, "A PEM file with the private key.";
);

section!(UPSTREAM, "an upstream", ["servers"],
    "servers": List(&Either(&Scalar, &Fields(&SERVER))), "URLs: `http`, `https`, `h2c` or `unix:`.";
    "balance": Either(&Word(BalanceWord::VARIANTS), &Fields(&HASH)), "How a server is chosen for a request. Default `round_robin`.";
    "health_check": Fields(&HEALTH_CHECK), "Checks the health of each server at regular intervals.";
    "timeouts": Fields(&UPSTREAM_TIMEOUTS), "Timeouts for connections to the backend servers.";
    "tls": Fields(&UPSTREAM_TLS), "How `https` servers are verified.";
    "host": Scalar, "The Host header to send: `client` (default), `upstream`, or a name.";
    "request_headers": Fields(&HEADERS), "Header changes for requests, applied after the top-level changes. Health checks also send the values that have no variable.";
    "response_headers": List(&Fields(&RESPONSE_HEADERS)), "Header changes for responses, applied after the top-level changes.";
    "forwarded_headers": Flag, "Whether the servers are told who the client is. Default: yes, except for a public server on an `llm` route.";
    "max_in_flight": Either(&Scalar, &Fields(&AUTO)), "The most requests that the backend gets at once, or `auto` to have Weir find that number.";
    "wait": Scalar, "How long a request may wait for a slot under `max_in_flight`. Default: from 3s to 30s with `auto`, and no wait with a number.";
    "fair": FAIRNESS, "Shares `max_in_flight` fairly among clients, which are told apart by this key. Default with `auto`: `ip`.";
);

section!(SERVER, "a server", ["url"],
    "url": Scalar, "The server's URL: `http`, `https`, `h2c` or `unix:`.";
    "weight": Scalar, "Its share of the requests, from 0 to 1000. With 0 it gets no new requests. Default 1.";
);

section!(HASH, "`balance`", ["hash"],
    "hash": KEY, "Sends requests with the same value for this key to the same server.";
);

section!(AUTO, "`max_in_flight`", ["auto"],
    "auto": Fields(&AUTO_RANGE), "Has Weir find the limit, within a range.";
);

section!(AUTO_RANGE, "`auto`", [],
    "min": Scalar, "The lowest limit that Weir may choose. Default 2.";
    "max": Scalar, "The highest limit, which applies while the backend keeps up. Default 10000.";
);

section!(HEALTH_CHECK, "`health_check`", ["path"],
    "path": Scalar, "The path to GET, as `/healthz`. A 2xx or 3xx response means that the server is healthy.";
    "every": Scalar, "The time between checks. Default 5s.";
    "timeout": Scalar, "The timeout for one check. Default: `every`, but at least 1s.";
    "host": Scalar, "The Host header of a check.";
    "fail_open": Flag, "What to do while no server is healthy: `true` tries them all, and `false` responds with 503.";
);

section!(UPSTREAM_TIMEOUTS, "an upstream's `timeouts`", [],
    "connect": Scalar, "The timeout for connecting, including any TLS handshake. Default 5s.";
    "response": Scalar, "The timeout from the last byte of the request to the response headers. Default 60s, and 10min on an `llm` route.";
    "idle": Scalar, "How long a streamed response or a WebSocket may go without data. Default 5min.";
);

section!(UPSTREAM_TLS, "an upstream's `tls`", [],
    "ca": Scalar, "A PEM file of authorities to trust instead of the system's.";
    "name": Scalar, "The name to ask for and verify. Default: the URL's host.";
    "verify": Flag, "`false` accepts any certificate.";
);

section!(LIMIT, "a limit", ["key"],
    "key": KEY, "What to count by: `global`, `ip`, `api_key`, `header.NAME` and so on.";
    "fold": FOLDING, "Count different spellings of the key as one, as for account names: `true`, `email`, `wiki` or `{ phone: GB }`.";
    "rate": Scalar, "A count per period, as `100/min`.";
    "concurrency": Scalar, "Requests in flight.";
    "algorithm": Word(AlgorithmWord::VARIANTS), "Default `token_bucket`.";
    "burst": Scalar, "The token bucket's whole capacity. Default: the rate's count.";
    "unit": Word(Unit::VARIANTS), "`cost` charges the route's cost. Tokens are counted on routes with `llm`.";
    "calendar": Either(&Scalar, &Fields(&CALENDAR)), "Starts each day, week or month by the calendar of a time zone.";
    "routes": SCALARS, "The routes that this limit covers, or `none` for a limit that only the decision API uses. Default: all.";
    "when": CONDITION, "Cover only these requests.";
    "except": CONDITION, "Do not cover these requests.";
    "plans": PLANS, "A different rate or concurrency for each plan, or `unlimited`.";
    "missing": Word(Missing::VARIANTS), "What to do when the request lacks the key. Default `ip`.";
    "wait": Scalar, "Hold a request up to this long rather than refuse it.";
    "queue": Scalar, "The most requests that may wait for each key. Default 100.";
    "fair": FAIRNESS, "Shares each allowance fairly among clients, which are told apart by this key, such as `ip`.";
    "warn_at": Scalar, "Mark responses once a client has used this share of its allowance, such as `80%`.";
    "mode": MODE, "`shadow` counts and reports, but never refuses.";
    "count_if": Fields(&COUNT_IF), "Count only requests that get these responses.";
    "lockout": Either(&Scalar, &Fields(&LOCKOUT)), "After a refusal, keep refusing the same key for a time.";
    "max_keys": Scalar, "The most keys that this limit keeps in memory. Default 1000000.";
    "store": STORE, "Default `shared` with `redis`, otherwise `local`.";
    "on_store_error": ON_STORE_ERROR, "What to do while Redis fails. Default `local`.";
);

section!(CALENDAR, "`calendar`", [],
    "zone": Scalar, "An IANA name, as `Europe/Berlin`. Default UTC.";
    "week_starts": Word(Weekday::VARIANTS), "Default `monday`.";
);

section!(USAGE, "`usage`", [],
    "keep": Scalar, "How long a day's totals are kept. Default 400d.";
);

section!(LLM, "`llm`", [],
    "max_output": Scalar, "The tokens to reserve for a request that states no maximum. Default 4096.";
    "prices": Named(&Fields(&PRICE)), "The cost of tokens for each model. `*` in a model's name is a wildcard.";
    "ask_usage": Flag, "Whether Weir changes a request so that its response reports token usage.";
    "allow": SCALARS, "Service tiers, tools and paths that pass although Weir cannot price them.";
);

section!(PRICE, "a price", ["input"],
    "input": Scalar, "The cost of one token of the prompt.";
    "output": Scalar, "The cost of one token of the response. Default: as `input`.";
    "cached": Scalar, "The cost of one token of the prompt that was cached. Default: as `input`.";
    "cache_write": Scalar, "The cost of one token that is written to the cache. Default: 1.25 times `input`.";
    "cache_write_1h": Scalar, "The cost of one token that is written to the cache for an hour or more. Default: twice `input`.";
);

section!(VERIFY, "`verify`", ["url"],
    "url": Scalar, "The URL to which Weir POSTs the key's digest.";
    "cache": Scalar, "How long Weir caches the service's response. Default 60s.";
    "stale": Scalar, "How much longer Weir accepts a cached valid key while the service is failing. Default 1h.";
    "token": Scalar, "Sent to the service as a bearer token.";
);

section!(FAIR, "`fair`", ["by"],
    "by": KEY, "The key that tells the clients apart, such as `tenant`.";
    "weights": Named(&Scalar), "The weight of each plan, such as `pro: 3`. Any other client has a weight of 1.";
);

section!(FOLD, "`fold`", ["phone"],
    "phone": Scalar, "The region of numbers that have no country code, as `GB`.";
);

section!(ANY, "a choice of keys", ["any"],
    "any": SCALARS, "A list of keys. Weir uses the first one that the request has.";
);

section!(NUMBERS, "a limit's numbers", [],
    "rate": Scalar, "A count per period, as `100/min`.";
    "burst": Scalar, "The token bucket's whole capacity. Default: this rate's count.";
    "concurrency": Scalar, "Requests in flight.";
);

section!(COUNT_IF, "`count_if`", ["status"],
    "status": SCALARS, "Statuses, as `401`, `4xx` or `500-504`.";
);

section!(LOCKOUT, "`lockout`", ["for"],
    "for": Scalar, "The length of the first lockout, such as `10min`. It doubles on each repeat within a day.";
    "max": Scalar, "The length of the longest lockout. Default 24h.";
);

section!(ROUTE, "a route", [],
    "name": Scalar, "The name in limits, logs and metrics. Default: the path.";
    "host": SCALARS, "Hosts, as `*.example.com`.";
    "port": SCALARS, "Match only requests to the listeners on these ports.";
    "path": SCALARS, "Paths, as `/users/{id}` or `/static/*`.";
    "path_regex": SCALARS, "Regular expressions over the cleaned path. Named groups are parameters.";
    "methods": SCALARS, "Methods. `GET` also matches `HEAD`.";
    "when": CONDITION, "Match only these requests.";
    "except": CONDITION, "Do not match these requests.";
    "upstream": Scalar, "The upstream's name. Needed when there are several.";
    "strip_prefix": Scalar, "A prefix to remove before forwarding, or `true` for the path's fixed start.";
    "rewrite": Scalar, "A template for the path to forward, as `/api/{{rest}}`.";
    "redirect": Either(&Scalar, &Fields(&REDIRECT)), "A template for the URL to send clients to.";
    "respond": Either(&Scalar, &Fields(&RESPOND)), "A response to send instead of forwarding, or `usage` to show callers their own limits and usage.";
    "files": Either(&Scalar, &Fields(&FILES)), "A folder to serve files from. With `upstream`, requests for which there is no file are forwarded.";
    "auth": Scalar, "The name of the entry in `auth` by which clients must sign in.";
    "llm": Either(&Flag, &Fields(&LLM)), "Counts the tokens of a language model's responses.";
    "request_headers": Fields(&HEADERS), "Header changes for requests, applied after the top-level and upstream changes.";
    "response_headers": List(&Fields(&RESPONSE_HEADERS)), "Header changes for responses, applied after the top-level and upstream changes.";
    "max_body": Scalar, "The largest body of a request, or `off`. Default: the top-level setting.";
    "buffer_body": Flag, "Receive a whole body before it is forwarded. Default: the top-level setting.";
    "compress": Flag, "Compress text. Default: the top-level setting.";
    "timeouts": Fields(&ROUTE_TIMEOUTS), "Timeouts for this route, which replace the upstream's timeouts.";
    "response": Fields(&ROUTE_RESPONSE), "What Weir's own errors look like on this route.";
    "upgrades": SCALARS, "Protocols other than WebSocket to which a connection may upgrade, such as `tcp`.";
    "dot_dot": Word(DotDot::VARIANTS), "`allow` accepts a path with `..` if it matches this route however the `..` is interpreted.";
    "cost": Either(&Scalar, &Fields(&COST)), "The cost of one request, for limits with `unit: cost`. Default 1.";
    "exempt": Flag, "No limit applies to this route. A request must spell the path exactly to match.";
    "deny": Scalar, "Respond with this status instead of forwarding.";
    "challenge": Word(ChallengeMode::VARIANTS), "When strangers get the challenge page on this route. Default: `visitors.challenge`.";
    "require_auth": Flag, "Respond with 401 unless the request has a listed key or a verified token.";
    "priority": Word(Priority::VARIANTS), "Under overload, Weir refuses routes of lower priority first. Default `normal`.";
    "cancel": Flag, "Close the request to the backend as soon as its client leaves, even if it holds a slot. For long polling.";
    "login": Fields(&LOGIN), "Protects a login by address and account.";
);

section!(ROUTE_RESPONSE, "a route's `response`", [],
    "pages": Named(&Scalar), "Templates of Weir's own errors for browsers, by status. They go before the top-level pages.";
);

section!(FILES, "`files`", ["root"],
    "root": Scalar, "The folder to serve files from.";
    "fallback": Scalar, "The file to serve in place of a missing one, as `/index.html`.";
);

section!(REDIRECT, "`redirect`", ["to"],
    "to": Scalar, "A template for the URL, as `https://example.com{{uri}}`.";
    "status": Scalar, "301, 302, 303, 307 or 308. Default 308.";
);

section!(RESPOND, "`respond`", [],
    "status": Scalar, "Default 200.";
    "body": Scalar, "A template.";
    "file": Scalar, "A file to send as it is.";
    "content_type": Scalar, "Default: by the file's name, or else `text/plain`.";
);

section!(ROUTE_TIMEOUTS, "a route's `timeouts`", [],
    "response": Scalar, "The timeout from the last byte of the request to the response headers.";
    "idle": Scalar, "How long a streamed response or a WebSocket may go without data.";
);

section!(COST, "a settled cost", ["estimate", "from"],
    "estimate": Scalar, "The cost to reserve until the response arrives.";
    "from": Scalar, "Where the response reports the real cost, as `header.X-Cost` or `json.cost.actual`.";
);

section!(VISITORS, "`visitors`", [],
    "challenge": Word(ChallengeMode::VARIANTS), "When strangers get the challenge page. Default `when_busy`.";
    "returning_after": Scalar, "How old a cookie must be for its visitor to count as returning. Default 1h.";
    "shares": Fields(&SHARES), "How capacity is divided among the classes when it is short.";
    "text": Fields(&CHALLENGE_TEXT), "Replaces the words on the challenge page.";
);

section!(CHALLENGE_TEXT, "`text`", [],
    "language": Scalar, "The language of the words, as a tag such as `de`. Default `en`.";
    "title": Scalar, "The page's title and heading.";
    "message": Scalar, "What the page says while the browser works or waits.";
    "cookies": Scalar, "What the page says if the browser keeps no cookies.";
    "link": Scalar, "The label of the link that loads the page again.";
);

section!(SHARES, "`shares`", [],
    "known": Scalar, "The weight of visitors with a key, a token or a login. Default 30.";
    "returning": Scalar, "The weight of visitors who have been here before. Default 30.";
    "crawler": Scalar, "The weight of verified crawlers. Default 10.";
    "new": Scalar, "The weight of visitors with a recent cookie. Default 20.";
    "stranger": Scalar, "The weight of all other requests. Default 10.";
);

section!(CRAWLER, "a crawler", ["name", "user_agent"],
    "name": Scalar, "The name in conditions, keys and logs.";
    "user_agent": SCALARS, "Patterns for its User-Agent, as `*AcmeBot*`.";
    "ranges": ADDRESSES, "Its addresses: the URL of a published list, a file, or CIDR blocks.";
    "reverse_dns": SCALARS, "The domains of its host names. Weir confirms an address's PTR record with a forward lookup.";
);

section!(LOGIN, "`login`", ["account", "success"],
    "account": SCALARS, "Where the account name is in the request, such as `json.email`, `basic_auth` or `graphql.login.email`; or `none`.";
    "password": SCALARS, "Where the password is, so that a client that repeats the same wrong password is counted once.";
    "fold": FOLDING, "`email`, `wiki` or `{ phone: GB }`, for names of that kind.";
    "confirm": Scalar, "Where a success names its account, as `cookie.wikiUserName`. A client becomes known only if that is the account it tried.";
    "ticket": Scalar, "Where a successful response has the ticket for the next login step, such as `json.mfa_token`.";
    "after": Scalar, "The login route that comes before this step. `account` then says where its ticket is in the request.";
    "success": Fields(&RESPONSE_TEST), "How to recognise the response to a correct password, such as `{ status: 302, cookie: sessionid }`.";
    "ignore": Fields(&RESPONSE_TEST), "Responses that are neither success nor failure. Default: statuses 502-504.";
    "per_account_ip": Scalar, "Failures on one account from one address. Default 5/15min.";
    "per_account": Scalar, "Failures on one account from all clients that are not known to it. Default 20/h.";
    "per_ip": Scalar, "Failures from one address. Default 100/h.";
    "per_network": Scalar, "Failures from one /24 or /48. Default 1000/h.";
    "per_route": Scalar, "Failures of all unknown clients together. Default `off`.";
    "per_known_client": Scalar, "Failures of one known client. Default 10/h.";
    "per_account_known": Scalar, "Failures of all an account's known clients. Default 50/h.";
    "lockout": Either(&Scalar, &Fields(&LOCKOUT)), "The lockout for `per_ip` and `per_account_ip`, or `off`. Default 15min, up to 24h.";
    "remember": Flag, "Whether a successful login makes the client known. Default: yes, unless this step has a `ticket`.";
    "missing": Word(MissingAccount::VARIANTS), "What to do with a request that names no account. Default `reject`.";
    "mode": MODE, "`shadow` counts and reports, but never refuses.";
    "store": STORE, "Default `shared` with `redis`, otherwise `local`.";
    "on_store_error": ON_STORE_ERROR, "What to do while Redis fails. Default `local`.";
    "when": CONDITION, "Only these requests are login attempts.";
    "except": CONDITION, "These requests are not login attempts.";
);

section!(RESPONSE_TEST, "a test of a response", [],
    "status": SCALARS, "Statuses, as `200`, `3xx` or `502-504`.";
    "header": Either(&SCALARS, &Named(&SCALARS)), "Headers that are present, or a map from header to value.";
    "cookie": SCALARS, "The name of a cookie that is set, not deleted. `*` is a wildcard.";
    "body": SCALARS, "The body's text, as `*Welcome*`. For JSON, write `json.a.b: VALUE` instead.";
);

section!(CLIENT_IP, "`client_ip`", [],
    "trusted_proxies": ADDRESSES, "The addresses of the proxies whose forwarding header Weir trusts.";
    "header": Scalar, "The forwarding header. Default `X-Forwarded-For`.";
    "trust_forwarded_host": Flag, "`true` if the proxies always set `X-Forwarded-Host` and `-Prefix` themselves. Default `false`.";
    "ipv6_prefix": Scalar, "The IPv6 prefix length that counts as one client. Default 64.";
);

section!(ADDRESS_FILE, "a file of addresses", ["file"],
    "file": Scalar, "A file with an address, CIDR block or range on each line, or a provider's JSON.";
    "only": SCALARS, "In JSON, the service or field whose addresses Weir should use, as `CLOUDFRONT`.";
);

section!(API_KEYS, "`api_keys`", [],
    "keys": Named(&Fields(&API_KEY)), "Keys by id.";
    "file": Scalar, "A YAML file of keys by id.";
    "from": SCALARS, "Where to look for the API key in a request. Default `[header.X-API-Key, bearer]`.";
    "forward": Flag, "Whether the upstream gets the client's key. Default: yes, except for a listed key on an `llm` route.";
    "verify": Either(&Scalar, &Fields(&VERIFY)), "A service that knows the keys which are not listed.";
);

section!(API_KEY, "an API key", ["sha256"],
    "sha256": SCALARS, "The key's SHA-256 in hex, as `weir keygen` prints it; several during a rotation.";
    "tenant": Scalar, "Default: the key's id.";
    "plan": Scalar, "The key's plan, which selects an entry in each limit's `plans`.";
    "expires": Scalar, "The time at which the key stops working, such as `2027-03-01T00:00:00Z`.";
    "billing_day": Scalar, "The day on which a month starts for this key and its tenant. 31 means the last day of the month.";
    "limits": PLANS, "This key's own rate or concurrency, by limit name.";
);

section!(JWT, "`jwt`", [],
    "jwks": Scalar, "A file or URL with the issuer's public keys.";
    "secret": Scalar, "A shared secret, for HS256.";
    "issuer": SCALARS, "The token's `iss` must be one of these, or write `any`. Required with a `jwks` URL that is not a discovery document.";
    "audience": SCALARS, "The token's `aud` must name one of these, or write `any`. Required with a `jwks` URL.";
    "claims": Fields(&CLAIMS), "Which claims give the identity.";
);

section!(AUTH, "an entry of `auth`", [],
    "basic": Scalar, "An `htpasswd` file, for Basic authentication.";
    "forward": Scalar, "The URL of a sign-on service that is asked about each request.";
    "preset": Word(AuthPreset::VARIANTS), "The kind of service, which gives the other fields their defaults.";
    "path": Scalar, "The path at which the service is asked.";
    "copy_headers": SCALARS, "The headers of the service's response that go to the upstream.";
    "user_header": Scalar, "The header of the service's response that names the user.";
);

section!(CLAIMS, "`claims`", [],
    "user": Scalar, "Default `sub`.";
    "tenant": Scalar, "The claim that names the tenant.";
    "plan": Scalar, "The claim that names the plan.";
    "plan_order": SCALARS, "If that claim is a list, the plan is the first of these that it holds.";
    "audience": SCALARS, "The claims in which Weir looks for `audience`, as `client_id`. Default `aud`.";
);

section!(RESPONSE, "`response`", [],
    "headers": List(&Word(QuotaHeaders::VARIANTS)), "Which quota headers to send. Default `ietf`.";
    "retry_jitter": Scalar, "Adds up to this much to `Retry-After`, at random.";
    "pages": Named(&Scalar), "Templates of Weir's own errors for browsers, by status, as `5xx: error.html`.";
    "cors_origins": SCALARS, "Origins whose scripts may read a refusal. `*` is a wildcard.";
);

section!(REDIS, "`redis`", [],
    "url": Scalar, "`redis://`, `rediss://` or `unix://`.";
    "sentinel": Fields(&SENTINEL), "Finds the primary through Sentinel.";
    "cluster": SCALARS, "URLs of some of a Cluster's nodes.";
    "prefix": Scalar, "The prefix of every Redis key. Default `weir`.";
    "timeout": Scalar, "The longest that a request waits for Redis. Default 50ms.";
);

section!(SENTINEL, "`sentinel`", ["master", "urls"],
    "master": Scalar, "The name under which the sentinels monitor the primary.";
    "urls": SCALARS, "The sentinels' URLs.";
    "username": Scalar, "The ACL user on the primary.";
    "password": Scalar, "The password on the primary.";
);

section!(EVENTS, "`events`", ["webhook"],
    "webhook": Scalar, "The URL to which each event is posted as JSON.";
    "secret": Scalar, "The secret that signs each event: `whsec_` followed by Base64.";
    "only": List(&Word(crate::history::EventType::VARIANTS)), "The types of events to send. Default: all.";
);

section!(ADMIN, "`admin`", ["listen"],
    "listen": Scalar, "An address and port, as `127.0.0.1:9090`.";
    "token": Scalar, "The API's bearer token. Required unless the address is loopback.";
);

section!(TIMEOUTS, "`timeouts`", [],
    "header": Scalar, "The timeout for receiving all the headers of a request. Default 10s.";
    "body": Scalar, "How long a client may pause while it sends or receives a body. Default 60s.";
    "idle": Scalar, "How long a connection may stay idle between requests. Default 75s.";
    "drain": Scalar, "How long Weir waits at shutdown for requests in progress. Default 30s.";
);

section!(LOG, "`log`", [],
    "level": Word(LogLevel::VARIANTS), "Default `info`.";
    "format": Word(LogFormat::VARIANTS), "The format of Weir's own log. Default `text`.";
    "access": Word(Access::VARIANTS), "Which requests are written to the access log. Default `refused`.";
    "file": Scalar, "The access log's file. Default: standard output.";
);

impl Section {
    /// Any key may start with this. In the file, `x-` keys are ignored, as a home for anchors.
    pub fn open_prefix(&self) -> Option<&'static str> {
        [
            (FILE.title, "x-"),
            (INCLUDED_FILE.title, "x-"),
            (RESPONSE_TEST.title, "json."),
        ]
        .into_iter()
        .find(|(title, _)| *title == self.title)
        .map(|(_, prefix)| prefix)
    }
}

// The sections of a test file, which are no part of a config or of its JSON Schema.

section!(TEST, "a test", ["name", "steps"],
    "name": Scalar, "What the test shows, in words.";
    "steps": List(&Fields(&TEST_STEP)), "Requests in order, as `{ request: GET /, expect: allowed }`.";
    "start": Scalar, "The time at which the clock starts. Default 2024-01-01T00:00:00Z.";
);

section!(TEST_STEP, "a step", [],
    "request": Scalar, "A method, and a path or a URL.";
    "after": Scalar, "The time since the last request of the step before.";
    "repeat": Scalar, "How many times the request is sent.";
    "every": Scalar, "The time from one repeat to the next.";
    "ip": Scalar, "The address that connects to Weir.";
    "headers": Named(&SCALARS), "The request's headers.";
    "body": Scalar, "The request's body: text, or a map or list that is sent as JSON.";
    "api_key": Scalar, "The id of the request's API key.";
    "user": Scalar, "The user who has signed in, or whose token the request has.";
    "tenant": Scalar, "The tenant of its key or token.";
    "plan": Scalar, "The plan of its key or token.";
    "response": Either(&Scalar, &Fields(&TEST_RESPONSE)), "What the upstream does: a status, or a map.";
    "expect": Either(&Scalar, &Fields(&TEST_EXPECT)), "What must happen: an outcome, a status, or a map.";
);

section!(TEST_RESPONSE, "a step's `response`", [],
    "status": Scalar, "Default 200.";
    "headers": Named(&SCALARS), "The response's headers.";
    "body": Scalar, "The response's body: text, or a map or list that is sent as JSON.";
    "takes": Scalar, "How long the request is in flight.";
);

section!(TEST_EXPECT, "`expect`", [],
    "refused": Scalar, "The name of a limit that refuses the request.";
    "outcome": Scalar, "The outcome, as in the access log.";
    "shadow": Scalar, "The name of a limit in shadow mode that would refuse the request.";
    "route": Scalar, "The name of the request's route.";
    "status": Scalar, "The status that the client gets.";
    "retry_after": Scalar, "The `Retry-After` of a refusal by a limit.";
);
