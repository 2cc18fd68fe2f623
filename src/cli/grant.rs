//! `weir grant`, `grants` and `ungrant`.

use clap::Args;

use super::Outcome;
use super::admin_client::Options;
use super::block::Who;
use crate::admin::json_types;
use crate::admin::json_types::Order;
use crate::text::{headed_table, printable, row};

#[derive(Args)]
pub struct Grant {
    #[command(flatten)]
    who: Who,
    /// The name of the limit to change for this client
    #[arg(long, value_name = "NAME")]
    limit: String,
    #[command(flatten)]
    numbers: Numbers,
    /// How long the grant lasts, such as 30min, 2h or 7d
    #[arg(long = "for", value_name = "DURATION")]
    span: String,
    /// A note for other operators
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    gateway: Options,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Numbers {
    /// The client's rate during the grant, such as 1000/min
    #[arg(long, value_name = "RATE")]
    rate: Option<String>,
    /// How many requests the client may have at once during the grant
    #[arg(long, value_name = "N")]
    concurrency: Option<u64>,
    /// Do not apply the limit to the client during the grant
    #[arg(long)]
    unlimited: bool,
}

#[derive(Args)]
pub struct Ungrant {
    #[command(flatten)]
    who: Who,
    /// End only the grant for this limit
    #[arg(long, value_name = "NAME")]
    limit: Option<String>,
    #[command(flatten)]
    gateway: Options,
}

pub fn grant(
    Grant {
        who,
        limit,
        numbers,
        span,
        reason,
        gateway,
    }: Grant,
) -> Outcome {
    let Numbers {
        rate,
        concurrency,
        unlimited,
    } = numbers;
    let order = Order {
        limit: Some(limit),
        span: Some(span),
        reason,
        rate,
        concurrency,
        unlimited,
        ..who.into()
    };
    gateway.show(
        &gateway.connect()?.post("grant", &order)?,
        |grant: &json_types::Grant| {
            printable(&format!(
                "granted {} {} in {} until {}",
                grant.who, grant.numbers, grant.limit, grant.until
            )) + "\n"
        },
    )
}

pub fn ungrant(
    Ungrant {
        who,
        limit,
        gateway,
    }: Ungrant,
) -> Outcome {
    gateway.show(
        &gateway.connect()?.post(
            "ungrant",
            &Order {
                limit,
                ..who.into()
            },
        )?,
        |ended: &json_types::Grants| {
            ended
                .grants
                .iter()
                .map(|grant| {
                    printable(&format!(
                        "ended the grant to {} in {}",
                        grant.who, grant.limit
                    )) + "\n"
                })
                .collect()
        },
    )
}

pub fn grants(gateway: &Options) -> Outcome {
    gateway.show(
        &gateway.connect()?.get("grants")?,
        |all: &json_types::Grants| {
            if all.grants.is_empty() {
                return "Nobody has a grant.\n".to_owned();
            }
            let rows = all.grants.iter().map(|grant| {
                row![
                    grant.who,
                    grant.limit,
                    grant.numbers,
                    grant.until,
                    grant.reason.as_deref().unwrap_or_default()
                ]
            });
            headed_table(
                "",
                row!["CLIENT", "LIMIT", "ALLOWS", "UNTIL", "REASON"],
                rows,
            )
        },
    )
}
