//! `weir why`, `reset`, `block`, `unblock` and `blocks`.

use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::gateway::Options;
use super::{Outcome, complain};
use crate::admin::shapes::{self, Order, Usage};
use crate::text::{grouped, printable, row, table};

const NONE_FOUND: &str = "No allowance was found. One with a combined key is found only once it has refused, and one by a \
    header, query or cookie is not.\n";

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Who {
    /// A client's address; for a block, a CIDR block too
    #[arg(long, value_name = "ADDR")]
    ip: Option<String>,
    /// An API key's id
    #[arg(long, value_name = "ID")]
    api_key: Option<String>,
    /// A tenant
    #[arg(long, value_name = "ID")]
    tenant: Option<String>,
    /// A user, as its token names it
    #[arg(long, value_name = "ID")]
    user: Option<String>,
    /// The name that someone logs in with
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
}

#[derive(Args)]
pub struct About {
    #[command(flatten)]
    who: Who,
    #[command(flatten)]
    gateway: Options,
}

#[derive(Args)]
pub struct Reset {
    #[command(flatten)]
    about: About,
    /// Only this limit. A limit that the client shares with others is reset only when it is named
    #[arg(long, value_name = "NAME")]
    limit: Option<String>,
}

#[derive(Args)]
pub struct Block {
    #[command(flatten)]
    about: About,
    /// How long, as 30min, 1h or 7d
    #[arg(long = "for", value_name = "DURATION")]
    span: String,
    /// A note for other operators; the client does not see it
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl From<Who> for Order {
    fn from(
        Who {
            ip,
            api_key,
            tenant,
            user,
            account,
        }: Who,
    ) -> Order {
        Order {
            ip,
            api_key,
            tenant,
            user,
            account,
            ..Order::default()
        }
    }
}

/// The command that asks after `who`.
fn why_command(who: &Who) -> String {
    let names = [
        ("ip", &who.ip),
        ("api_key", &who.api_key),
        ("tenant", &who.tenant),
        ("user", &who.user),
        ("account", &who.account),
    ];
    let pair = |(kind, name): (&str, &Option<String>)| {
        Some(format!(
            "why?{kind}={}",
            utf8_percent_encode(name.as_ref()?, NON_ALPHANUMERIC)
        ))
    };
    names.into_iter().filter_map(pair).collect()
}

pub fn why(About { who, gateway }: About) -> Outcome {
    gateway.show(&gateway.connect()?.get(&why_command(&who))?, |why: &shapes::Why| {
        let mut text = printable(&why.who) + "\n";
        if let Some(block) = &why.block {
            text += &format!("BLOCKED as {}\n", describe_block(block));
        }
        if why.store_error.is_some() {
            text += "Redis is down, so shared limits follow their `on_store_error`. These are this instance's own counts.\n";
        }
        let rows = why.limits.iter().map(|usage| {
            row![usage.limit, usage.key, usage.numbers, grouped(usage.used), grouped(usage.left), state(usage)]
        });
        let limits =
            table("", [row!["LIMIT", "COUNTED AS", "ALLOWS", "USED", "LEFT", "STATE"]].into_iter().chain(rows));
        text + if why.limits.is_empty() { NONE_FOUND } else { &limits }
    })
}

fn state(usage: &Usage) -> String {
    let state = match (&usage.locked_until, usage.retry_after_ms) {
        (Some(until), _) => format!("locked until {until}"),
        (None, Some(wait)) if usage.fair_share => format!(
            "refusing for {} s: over its fair share",
            grouped(wait.div_ceil(1_000))
        ),
        (None, Some(wait)) => format!("refusing for {} s", grouped(wait.div_ceil(1_000))),
        (None, None) => "open".to_owned(),
    };
    if usage.shadow {
        format!("{state} (in shadow)")
    } else {
        state
    }
}

fn describe_block(block: &shapes::Block) -> String {
    let reason = block
        .reason
        .as_ref()
        .map(|reason| format!(": {reason}"))
        .unwrap_or_default();
    printable(&format!("{} until {}{reason}", block.who, block.until))
}

pub fn reset(
    Reset {
        about: About { who, gateway },
        limit,
    }: Reset,
) -> Outcome {
    let (running, why) = (gateway.connect()?, why_command(&who));
    let reset: shapes::Reset = running.post(
        "reset",
        &Order {
            limit,
            ..who.into()
        },
    )?;
    gateway.show(&reset, |reset| match &reset.limits[..] {
        [] => format!(
            "{} has no count to reset. {NONE_FOUND}",
            printable(&reset.who)
        ),
        limits => format!("reset {} in {}\n", printable(&reset.who), limits.join(", ")),
    })?;
    for usage in running.get::<shapes::Why>(&why)?.limits {
        if usage.retry_after_ms.is_some() && !usage.shadow && !reset.limits.contains(&usage.limit) {
            let name = printable(&usage.limit);
            complain(&format!(
                "warning: `{name}` still refuses, counted as {}; `--limit {name}` resets it",
                printable(&usage.key)
            ));
        }
    }
    Ok(())
}

pub fn block(
    Block {
        about: About { who, gateway },
        span,
        reason,
    }: Block,
) -> Outcome {
    let running = gateway.connect()?;
    let block = running.post(
        "block",
        &Order {
            span: Some(span),
            reason,
            ..who.into()
        },
    )?;
    if running
        .get::<shapes::Status>("status")?
        .store
        .error
        .is_some()
    {
        complain(
            "warning: Redis is down, so other instances will get this block only when it is back",
        );
    }
    gateway.show(&block, |block| {
        format!("blocked {}\n", describe_block(block))
    })
}

pub fn unblock(About { who, gateway }: About) -> Outcome {
    gateway.show(
        &gateway.connect()?.post("unblock", &who.into())?,
        |block: &shapes::Block| format!("unblocked {}\n", printable(&block.who)),
    )
}

pub fn blocks(gateway: &Options) -> Outcome {
    gateway.show(
        &gateway.connect()?.get("blocks")?,
        |all: &shapes::Blocks| {
            let blocks = all.blocks.iter().map(|block| {
                row![
                    block.who,
                    block.until,
                    block.reason.as_deref().unwrap_or_default()
                ]
            });
            let lockouts = all.lockouts.iter().map(|usage| {
                row![
                    usage.key,
                    usage.locked_until.as_deref().unwrap_or_default(),
                    usage.limit
                ]
            });
            let blocks = table(
                "",
                [row!["BLOCKED", "UNTIL", "REASON"]]
                    .into_iter()
                    .chain(blocks),
            );
            let lockouts = format!(
                "\n{}",
                table(
                    "",
                    [row!["LOCKED OUT", "UNTIL", "LIMIT"]]
                        .into_iter()
                        .chain(lockouts)
                )
            );
            (if all.blocks.is_empty() {
                "Nobody is blocked.\n"
            } else {
                &blocks
            })
            .to_owned()
                + if all.lockouts.is_empty() {
                    ""
                } else {
                    &lockouts
                }
        },
    )
}
