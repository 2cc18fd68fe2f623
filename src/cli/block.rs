//! `weir block`, `unblock` and `blocks`.

use clap::Args;

use super::admin_client::{Options, query};
use super::{Outcome, complain};
use crate::admin::json_types;
use crate::admin::json_types::Order;
use crate::text::{headed_table, printable, row};

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Who {
    /// A client's IP address. To block or unblock, you can also give a CIDR range
    #[arg(long, value_name = "ADDR")]
    ip: Option<String>,
    /// An API key's id
    #[arg(long, value_name = "ID")]
    api_key: Option<String>,
    /// A tenant
    #[arg(long, value_name = "ID")]
    tenant: Option<String>,
    /// A user's id, from the user's token or sign-in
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
pub struct Block {
    #[command(flatten)]
    about: About,
    /// How long the block lasts, such as 30min, 1h or 7d
    #[arg(long = "for", value_name = "DURATION")]
    span: String,
    /// A note for other operators; the client does not see it
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(Args)]
pub struct Blocks {
    /// Print only the blocked addresses and networks, one on each line, for a firewall
    #[arg(long)]
    addresses: bool,
    /// With --addresses: also print the addresses that this limit has locked out
    #[arg(long, value_name = "NAME", requires = "addresses")]
    limit: Option<String>,
    #[command(flatten)]
    gateway: Options,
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

pub fn describe_block(block: &json_types::Block) -> String {
    let reason = block
        .reason
        .as_ref()
        .map(|reason| format!(": {reason}"))
        .unwrap_or_default();
    printable(&format!("{} until {}{reason}", block.who, block.until))
}

pub fn block(
    Block {
        about: About { who, gateway },
        span,
        reason,
    }: Block,
) -> Outcome {
    let running = gateway.connect()?;
    let block: json_types::Block = running.post(
        "block",
        &Order {
            span: Some(span),
            reason,
            ..who.into()
        },
    )?;
    if running
        .get::<json_types::Status>("status")?
        .store
        .error
        .is_some()
    {
        complain(
            "warning: Redis is down, so other instances will get this block only when it is back",
        );
    }
    if let Some(warning) = &block.warning {
        complain(&format!("warning: {warning}"));
    }
    gateway.show(&block, |block| {
        format!("blocked {}\n", describe_block(block))
    })
}

pub fn unblock(About { who, gateway }: About) -> Outcome {
    let block: json_types::Block = gateway.connect()?.post("unblock", &who.into())?;
    gateway.show(&block, |block| match &block.warning {
        Some(warning) => {
            printable(&format!("lifted the block of {}, but {warning}", block.who)) + "\n"
        }
        None => format!("unblocked {}\n", printable(&block.who)),
    })
}

pub fn blocks(
    Blocks {
        addresses,
        limit,
        gateway,
    }: &Blocks,
) -> Outcome {
    if *addresses {
        let command = query("addresses", [("limit", limit.as_deref())]);
        return gateway.show(
            &gateway.connect()?.get(&command)?,
            |all: &json_types::Addresses| {
                all.addresses
                    .iter()
                    .map(|address| printable(address) + "\n")
                    .collect()
            },
        );
    }
    gateway.show(
        &gateway.connect()?.get("blocks")?,
        |all: &json_types::Blocks| {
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
            let mut text = match all.blocks.is_empty() {
                true => "Nobody is blocked.\n".to_owned(),
                false => headed_table("", row!["BLOCKED", "UNTIL", "REASON"], blocks),
            };
            if !all.lockouts.is_empty() {
                text += "\n";
                text += &headed_table("", row!["LOCKED OUT", "UNTIL", "LIMIT"], lockouts);
            }
            text
        },
    )
}
