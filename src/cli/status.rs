//! `weir status`, `top` and `reload`.

use std::io::IsTerminal;
use std::time::Duration;

use super::admin_client::{Options, query};
use super::{Failure, Outcome, complain, print};
use crate::admin::json_types::{CrawlerStatus, Order, Reloaded, Status, TopReport, TopRow};
use crate::text::{counted, grouped, headed_table, row, table};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Top {
    /// What to group requests by [default: addresses, keys and users together]
    #[arg(long, value_name = "WHAT", value_parser = ["ip", "network", "api-key", "tenant", "user", "user-agent", "path", "host", "visitor", "class", "crawler", "asn", "country"])]
    by: Option<String>,
    /// Read the history from so long ago, as 12h, or from a time, as 2027-03-01T22:00:00Z
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// With --since: end so long ago, or at a time [default: now]
    #[arg(long, value_name = "TIME", requires = "since")]
    until: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub fn status(options: &Options) -> Outcome {
    options.show(&options.connect()?.get("status")?, render_status)
}

fn render_status(status: &Status) -> String {
    let Status { config, store, .. } = status;
    let file = config.file.as_deref().unwrap_or("flags");
    let mut rows = vec![
        row![
            "weir",
            format!(
                "{}, up since {}, {}",
                status.version,
                status.started,
                counted(status.connections.max(0) as u64, "connection")
            )
        ],
        row![
            "config",
            format!("{} from {file}, loaded {}", config.version, config.loaded)
        ],
    ];
    rows.extend(config.last_reload.as_ref().map(|reload| {
        row![
            "last reload",
            format!(
                "{} at {}",
                if reload.ok { "succeeded" } else { "FAILED" },
                reload.at
            )
        ]
    }));
    rows.extend(
        (!config.needs_restart.is_empty())
            .then(|| row!["needs restart", config.needs_restart.join(", ")]),
    );
    rows.push(row![
        "store",
        match (&store.address, &store.error) {
            (None, _) => store.kind.clone(),
            (Some(address), None) => format!("Redis at {address}"),
            (Some(address), Some(error)) => format!("Redis at {address} is DOWN: {error}"),
        }
    ]);
    for upstream in &status.upstreams {
        let state = |healthy| if healthy { "up" } else { "DOWN" };
        let name = &upstream.name;
        for server in &upstream.servers {
            let mut words = format!("{name}: {} is {}", server.server, state(server.healthy));
            match server.weight {
                Some(0) => words += ", draining",
                Some(weight @ 2..) => words += &format!(", weight {weight}"),
                _ => {}
            }
            rows.push(row![
                "upstream",
                format!("{words}, {} in flight", grouped(server.in_flight.into()))
            ]);
        }
        if let Some(capacity) = &upstream.capacity {
            let (in_use, waiting) = (
                counted(capacity.in_flight.into(), "slot"),
                grouped(capacity.waiting as u64),
            );
            let refusing = if capacity.short {
                ", REFUSING some requests"
            } else {
                ""
            };
            rows.push(row![
                "capacity",
                format!("{name}: {in_use} in use, {waiting} waiting{refusing}")
            ]);
            rows.push(row!["", capacity.reason]);
        }
    }
    for certificate in &status.certificates {
        let expiry = certificate
            .expires
            .as_ref()
            .map_or("not obtained yet".to_owned(), |time| {
                format!("expires {time}")
            });
        let error = certificate
            .error
            .as_ref()
            .map(|error| format!("; FAILING: {error}"))
            .or_else(|| {
                (certificate.state == "expiring").then(|| "; EXPIRING within a week".to_owned())
            })
            .unwrap_or_default();
        rows.push(row![
            "certificate",
            format!(
                "{} ({}): {expiry}{error}",
                certificate.hosts.join(", "),
                certificate.source
            )
        ]);
    }
    rows.extend(
        status
            .crawlers
            .iter()
            .map(|crawler| row!["crawler", describe_crawler(crawler)]),
    );
    rows.extend(status.logins.iter().map(|login| {
        row![
            "login",
            format!(
                "{}: {} succeeded, {} failed",
                login.route,
                grouped(login.successes),
                grouped(login.failures)
            )
        ]
    }));
    rows.extend(
        status
            .problems
            .iter()
            .map(|problem| row!["PROBLEM", problem]),
    );
    rows.extend(status.flood.as_ref().map(|flood| {
        let count = |name: &str| grouped(flood[name].as_u64().unwrap_or_default());
        let began = flood["began"].as_str().unwrap_or_default();
        row![
            "FLOOD",
            format!(
                "since {began}: {} of {} requests refused",
                count("refused"),
                count("requests")
            )
        ]
    }));
    for (cap, count) in &status.caps_reached {
        rows.push(row![
            "cap reached",
            format!("{cap}: {}", counted(*count, "time"))
        ]);
    }
    let mut text = table("", rows);
    if !status.limits.is_empty() {
        let limits = status.limits.iter().map(|limit| {
            let name = format!(
                "{}{}",
                limit.name,
                if limit.shadow { " (shadow)" } else { "" }
            );
            row![
                name,
                limit.key,
                limit.numbers,
                limit.store,
                grouped(limit.keys as u64),
                grouped(limit.allowed),
                grouped(limit.refused)
            ]
        });
        text += &format!(
            "\n{}",
            headed_table(
                "",
                row![
                    "LIMIT", "KEY", "ALLOWS", "STORE", "KEYS", "ALLOWED", "REFUSED"
                ],
                limits
            )
        );
    }
    text + &config
        .last_reload
        .iter()
        .filter(|reload| !reload.ok)
        .map(|reload| format!("\n{}\n", reload.diagnostics))
        .collect::<String>()
}

fn describe_crawler(crawler: &CrawlerStatus) -> String {
    let CrawlerStatus { name, source, .. } = crawler;
    let networks = counted(crawler.networks as u64, "network");
    let state = match (source.as_str(), &crawler.fetched) {
        ("config", _) => format!("{networks} in the config"),
        ("reverse_dns", _) => format!(
            "{} verified by reverse DNS",
            grouped(crawler.networks as u64)
        ),
        (url, Some(time)) => format!("{networks} from {url}, fetched {time}"),
        (url, None) => format!("{url} is not fetched yet"),
    };
    match &crawler.error {
        Some(error) => format!("{name}: {state}; FAILING: {error}"),
        None => format!("{name}: {state}"),
    }
}

/// Redraws until it is interrupted, if there is a terminal to draw on.
pub fn top(
    Top {
        by,
        since,
        until,
        options,
    }: &Top,
) -> Outcome {
    let arguments = [("by", by), ("since", since), ("until", until)];
    let command = query(
        "top",
        arguments.map(|(name, value)| (name, value.as_deref())),
    );
    let gateway = options.connect()?;
    if options.json || since.is_some() || !std::io::stdout().is_terminal() {
        return options.show(&gateway.get(&command)?, |report| {
            render_top(report, usize::MAX)
        });
    }
    loop {
        print(&format!(
            "{CLEAR_SCREEN}{}Ctrl-C to leave ",
            render_top(&gateway.get(&command)?, 9)
        ))?;
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn render_top(report: &TopReport, most: usize) -> String {
    let section = |title: &str, clients: &[TopRow]| {
        let rate = |client: &TopRow| {
            grouped((client.requests as f64 / report.seconds.max(1.0)).round() as u64)
        };
        let rows = clients.iter().take(most).map(|client| {
            row![
                client.client,
                client.kind,
                grouped(client.requests),
                rate(client),
                grouped(client.refused),
                grouped(client.over_share)
            ]
        });
        headed_table(
            "",
            row![
                title,
                "KIND",
                "REQUESTS",
                "A SECOND",
                "REFUSED",
                "OVER SHARE"
            ],
            rows,
        )
    };
    let (busiest, refused) = (
        section("BUSIEST", &report.busiest),
        section("MOST REFUSED", &report.most_refused),
    );
    let span = match report.since.as_ref().zip(report.until.as_ref()) {
        Some((since, until)) => format!("From {since} to {until}"),
        None => format!("The last {:.0} s", report.seconds),
    };
    format!("{span} on this instance\n\n{busiest}\n{refused}")
}

pub fn reload(options: &Options) -> Outcome {
    let reloaded: Reloaded = options.connect()?.post("reload", &Order::default())?;
    if !options.json && !reloaded.diagnostics.is_empty() {
        complain(&format!("{}\n", reloaded.diagnostics));
    }
    options.show(&reloaded, |reloaded| match &reloaded.needs_restart[..] {
        _ if !reloaded.ok => format!("not reloaded: config {} keeps serving\n", reloaded.version),
        [] => format!("reloaded: config {} is serving\n", reloaded.version),
        fields => format!(
            "reloaded: config {} is serving, but these need a restart: {}\n",
            reloaded.version,
            fields.join(", ")
        ),
    })?;
    if reloaded.ok {
        Ok(())
    } else {
        Err(Failure::Reported)
    }
}
