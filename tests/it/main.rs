//! The product, through the real binary. Each test starts what it needs, on loopback and free
//! ports.
#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]
#![allow(
    clippy::disallowed_methods,
    reason = "the real binary runs on the real clock"
)]

mod acme;
mod acme_dns;
mod acme_faults;
mod address_lists;
mod admin;
mod balancing;
mod bills;
mod browser;
mod capacity;
mod certificates;
mod challenge;
mod challenge_browser;
mod clocks;
mod commands;
mod compression;
mod conda_peers;
mod config;
mod connection_caps;
mod crawlers;
mod deferral;
mod differential;
mod edge;
mod fair;
mod fast_refusals;
mod files;
mod forwarding;
mod geo;
mod graphql;
mod guards;
mod half_working;
mod includes;
mod keys;
mod layout;
mod lifecycle;
mod limits;
mod llm;
mod log_formats;
mod login;
mod login_steps;
mod logs;
mod monitoring;
mod overrides;
mod parking;
mod providers;
mod proxies;
mod quotas;
mod real_clients;
mod redis;
mod redis_failures;
mod redis_services;
mod reload;
mod replay;
mod responses;
mod rewriting;
mod shipped;
mod sign_in;
mod sites;
mod state_dir;
mod stored;
mod streams;
mod support;
mod surroundings;
mod tokens;
mod tutorial;
mod upgrade;
mod uploads;
mod upstreams;
mod upstreams_http2;
mod usage;
mod why;
