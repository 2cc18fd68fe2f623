//! `weir why` and `weir reset`.

use std::time::Duration;

use clap::{ArgGroup, Args};

use super::admin_client::Options;
use super::block::{Who, describe_block};
use super::{Outcome, complain};
use crate::admin::json_types;
use crate::admin::json_types::{Order, Usage};
use crate::text::{grouped, headed_table, printable, roughly, row};

const NONE_FOUND: &str = "No allowance was found. One that is counted by a header, query or cookie needs `--limit NAME --key VALUE`.\n";

#[derive(Args)]
#[command(
    mut_group("Who", |group| group.required(false)),
    group = ArgGroup::new("about").args(["ip", "api_key", "tenant", "user", "account", "limit"]).multiple(true).required(true)
)]
pub struct Question {
    #[command(flatten)]
    who: Who,
    /// Only this limit. A limit that the client shares with other clients is reset only if you name it here
    #[arg(long, value_name = "NAME")]
    limit: Option<String>,
    /// Instead of naming a client, give one value for each part of the limit's key
    #[arg(long, value_name = "VALUE", num_args = 1.., requires = "limit")]
    key: Vec<String>,
    #[command(flatten)]
    gateway: Options,
}

impl Question {
    fn into_order(self) -> (Order, Options) {
        let order = Order {
            limit: self.limit,
            key: self.key,
            ..self.who.into()
        };
        (order, self.gateway)
    }
}

pub fn why(question: Question) -> Outcome {
    let (order, gateway) = question.into_order();
    let why = gateway.connect()?.why(&order)?;
    gateway.show(&why, |why| render(why, &gateway.flags()))
}

/// `flags` lead the commands that it prints to the same gateway.
fn render(why: &json_types::Why, flags: &str) -> String {
    let mut text = printable(&why.who) + "\n";
    let mut lifts = Vec::new();
    if let Some(block) = &why.block {
        text += &format!("BLOCKED as {}\n", describe_block(block));
        lifts.push(unblock_command(block));
    }
    if let Some(last) = &why.last_refusal {
        text += &printable(&format!(
            "last refused at {} by `{}`, counted as {}",
            last.at, last.limit, last.key
        ));
        text += "\n";
    }
    if why.store_error.is_some() {
        text += "Redis is down, so shared limits follow their `on_store_error`. These are this instance's own counts.\n";
    }
    for name in &why.short_upstreams {
        text += &printable(&format!(
            "Upstream `{name}` is short of capacity, and may refuse requests that the limits admit. See `weir status`."
        ));
        text += "\n";
    }
    if !why.challenged_routes.is_empty() {
        text += &printable(&format!(
            "A client without a valid cookie, key or token may get the challenge or 403 on the routes with `challenge: always`: {}",
            why.challenged_routes.join(", ")
        ));
        text += "\n";
    }
    // An account can have dozens of rows, and the reader looks for those that refuse.
    let mut usages: Vec<&Usage> = why.limits.iter().collect();
    usages.sort_by_key(|usage| usage.retry_after_ms.is_none());
    let rows = usages.into_iter().map(|usage| {
        let left = if usage.numbers == "unlimited" {
            "-".to_owned()
        } else {
            grouped(usage.left)
        };
        row![
            usage.limit,
            usage.key,
            usage.numbers,
            grouped(usage.used),
            left,
            state(usage)
        ]
    });
    if why.limits.is_empty() {
        text += NONE_FOUND;
    } else {
        text += &headed_table(
            "",
            row!["LIMIT", "COUNTED AS", "ALLOWS", "USED", "LEFT", "STATE"],
            rows,
        );
    }
    lifts.extend(why.limits.iter().filter_map(|usage| usage.lift.clone()));
    lifts.dedup();
    if !lifts.is_empty() {
        text += "\nTo lift it:\n";
    }
    for command in lifts {
        text += &format!("  {}{flags}\n", printable(&command));
    }
    text
}

pub fn unblock_command(block: &json_types::Block) -> String {
    let (kind, name) = block.who.split_once(' ').unwrap_or_default();
    format!("weir unblock {}", json_types::client_flag(kind, name))
}

pub fn state(usage: &Usage) -> String {
    let wait = usage.retry_after_ms.map(Duration::from_millis);
    let state = match (&usage.locked_until, wait) {
        (Some(until), _) => format!("locked until {until}"),
        (None, Some(wait)) if wait.as_secs() > u32::MAX.into() => {
            "refusing: the request is larger than the allowance".to_owned()
        }
        (None, Some(wait)) if usage.fair_share => {
            format!("refusing for {}: over its fair share", roughly(wait))
        }
        (None, Some(wait)) => format!("refusing for {}", roughly(wait)),
        (None, None) => "open".to_owned(),
    };
    let grant = usage
        .granted_until
        .as_ref()
        .map(|until| format!(" (by a grant until {until})"));
    let shadow = if usage.shadow { " (in shadow)" } else { "" };
    format!("{state}{}{shadow}", grant.unwrap_or_default())
}

pub fn reset(question: Question) -> Outcome {
    let (order, gateway) = question.into_order();
    let running = gateway.connect()?;
    let reset: json_types::Reset = running.post("reset", &order)?;
    gateway.show(&reset, |reset| match &reset.limits[..] {
        [] => format!(
            "{} has no count to reset. {NONE_FOUND}",
            printable(&reset.who)
        ),
        limits => {
            let mut text = format!("reset {} in {}\n", printable(&reset.who), limits.join(", "));
            for (limit, key) in &reset.shared {
                let key = printable(key);
                text += &format!("`{limit}` is counted as {key}, so it was reset for every client that shares this count\n");
            }
            text
        }
    })?;
    let flags = gateway.flags();
    for usage in &reset.still_refusing {
        let lift = usage.lift.as_deref().unwrap_or_default();
        complain(&printable(&format!(
            "warning: `{}` still refuses, counted as {}; to lift it: {lift}{flags}",
            usage.limit, usage.key
        )));
    }
    if let Some(block) = running.why(&order)?.block {
        complain(&printable(&format!(
            "warning: {} is still blocked; to lift it: {}{flags}",
            block.who,
            unblock_command(&block)
        )));
    }
    Ok(())
}
