//! The parts of the suggested config, as YAML with comments.

use ipnet::IpNet;

use super::guessing::{Certainty, Finding};
use super::limits::{SuggestedLimit, route_name};
use crate::replay::proxy_detection::SuspectedProxy;
use crate::replay::report::Report;
use crate::replay::traffic_profile::Traffic;
use crate::text::{counted, grouped};

const COMMENT_WIDTH: usize = 110;

/// `light_clients` is the number of addresses that each ask little, if there are many.
pub fn upstreams(url: Option<&str>, light_clients: Option<usize>) -> String {
    let mut text = "upstreams:\n  app:\n".to_owned();
    text += &match url {
        Some(url) => format!("    servers: {}\n", quote(url)),
        None => "    servers: \"http://127.0.0.1:3000\" # Put your backend here.\n".to_owned(),
    };
    if let Some(count) = light_clients {
        text += &comment(
            "    ",
            &format!(
                "{} addresses each asked for very little, and no limit by address can hold such traffic down. With the next two lines, Weir finds out what the backend can handle, and refuses nothing while the backend keeps up. In an overload, it serves returning visitors first, whom it knows by a cookie. If the site uses long polling, give those paths an upstream without these lines.",
                grouped(count as u64),
            ),
        );
        text += "    max_in_flight: auto\n    fair: visitor\n";
    }
    text
}

/// `trusted_proxies`, or a warning, if the addresses in the log belong to proxies.
pub fn client_ip(all: &Traffic) -> String {
    let setting = |networks: Vec<IpNet>| {
        let quoted: Vec<String> = networks
            .iter()
            .map(|network| quote(&network.to_string()))
            .collect();
        let lines: Vec<String> = quoted
            .chunks(5)
            .map(|line| format!("    {}", line.join(", ")))
            .collect();
        format!(
            "client_ip:\n  trusted_proxies: [\n{} ]\n",
            lines.join(",\n")
        )
    };
    let mut text = all
        .caveat()
        .map(|caveat| "\n".to_owned() + &comment("", &caveat))
        .unwrap_or_default();
    let mut trusted = all.proxies.clone();
    let is_behind_cloudflare =
        matches!(all.suspected_proxy(), Some((SuspectedProxy::Cloudflare, _)));
    if is_behind_cloudflare
        || SuspectedProxy::Cloudflare
            .networks()
            .any(|network| trusted.contains(&network))
    {
        trusted.extend(SuspectedProxy::Cloudflare.networks());
    }
    if !trusted.is_empty() {
        text += "\n# A CDN or load balancer at these addresses is in front of the site, and sends the client's address in X-Forwarded-For.\n";
        text += &setting(trusted.into_iter().collect());
    } else if !text.is_empty() {
        text += "# Until you list those addresses here, all visitors share their limits, so the limits by address are in\n# shadow mode.\n";
        text += "# client_ip: { trusted_proxies: [10.0.0.0/8] }\n";
    }
    text
}

pub fn routes(findings: &[Finding]) -> String {
    if findings.is_empty() {
        return String::new();
    }
    let mut text = "\nroutes:\n".to_owned();
    // A route with a condition must come before one that takes every request for the same path.
    let mut ordered: Vec<(usize, &Finding)> = findings.iter().enumerate().collect();
    ordered.sort_by_key(|(_, finding)| finding.location.query.is_none());
    for (index, finding) in ordered {
        text += &format!(
            "  - {{ name: {}, path: {}",
            route_name(index, finding),
            quote(&finding.location.path)
        );
        if finding.is_post {
            text += ", methods: POST";
        }
        if let Some((name, value)) = &finding.location.query {
            text += &format!(", when: {{ query.{name}: {} }}", quote(value));
        }
        text += " }\n";
    }
    text += "  - { name: rest, path: /* }\n";
    if findings
        .iter()
        .any(|finding| finding.certainty == Certainty::Sure)
    {
        text += &comment(
            "",
            "A log does not show the field names of a login form. If you know them, add `login` to the route. Weir then also counts failures for each account, which stops guessing from many addresses.",
        );
    }
    text
}

/// With `replayed`, the comment also says whom the limit refuses.
pub fn limit(limit: &SuggestedLimit, replayed: Option<&Report>) -> String {
    let mut text = comment("  ", &limit.evidence);
    if let Some(report) = replayed {
        text += &comment("  ", &refusals(report, &limit.name));
    }
    text += &format!("  {}:\n", limit.name);
    for field in &limit.fields {
        text += &format!("    {field}\n");
    }
    if limit.is_shadow {
        text += "    mode: shadow\n";
    }
    text + "\n"
}

fn refusals(report: &Report, name: &str) -> String {
    let limit = report.limits.iter().find(|limit| limit.name == name);
    let delays = match limit.map_or(0, |limit| limit.delayed) {
        0 => String::new(),
        delayed => format!(" It would have delayed {}.", counted(delayed, "request")),
    };
    let Some(limit) = limit.filter(|limit| limit.refused > 0) else {
        return format!("This limit would have refused nobody.{delays}");
    };
    let hit = limit
        .hardest_hit
        .iter()
        .map(|client| format!("{} ({})", client.client, grouped(client.refused)));
    format!(
        "{} would have refused {} from {}. Refused most often: {}.{delays}",
        if limit.shadow {
            "If enforced, it"
        } else {
            "It"
        },
        counted(limit.refused, "request"),
        counted(limit.clients_refused as u64, "client"),
        hit.collect::<Vec<_>>().join(", "),
    )
}

fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub fn comment(indent: &str, text: &str) -> String {
    let mut lines = vec![format!("{indent}#")];
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < COMMENT_WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("{indent}# {word}")),
        }
    }
    lines.join("\n") + "\n"
}
