//! `weir usage`. Rows are printed as they arrive, so a report of any size takes little memory.

use std::io::{self, BufReader, BufWriter, Write};

use clap::Args;
use serde::Deserializer;
use serde::de::{DeserializeOwned, Error, SeqAccess, Visitor};

use super::admin_client;
use super::admin_client::{Gateway, Stream};
use super::{Failure, Outcome, print};
use crate::admin::json_types::{USAGE_INCOMPLETE, UsageRow};
use crate::store::usage::{Column, Payer};
use crate::text::{grouped, headed_table, printable};

/// A table's columns are as wide as their widest cell, so a long one is printed in blocks.
const ROWS_PER_BLOCK: usize = 10_000;

const COUNTS: [&str; 8] = [
    "requests",
    "refused",
    "cost",
    "tokens",
    "input_tokens",
    "output_tokens",
    "errors",
    "estimated",
];

#[derive(Args)]
#[group(id = "usage")]
pub struct Options {
    /// Group the rows by tenant, api-key, user, route or model, or by several, as in tenant,model
    /// [default: tenant, or the kind of client that is named]
    #[arg(long, value_name = "COLUMNS", value_parser = checked_columns)]
    by: Option<String>,
    /// The first day, in UTC, as 2027-01-17 or 2027-01 [default: the first of the month]
    #[arg(long, value_name = "DATE")]
    from: Option<String>,
    /// The last day [default: today]
    #[arg(long, value_name = "DATE")]
    to: Option<String>,
    /// Print a row for each day
    #[arg(long)]
    daily: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Show only this tenant
    #[arg(long, value_name = "ID", group = "whose")]
    tenant: Option<String>,
    /// Show only this API key
    #[arg(long, value_name = "ID", group = "whose")]
    api_key: Option<String>,
    /// Show only this user
    #[arg(long, value_name = "ID", group = "whose")]
    user: Option<String>,
    #[command(flatten)]
    gateway: admin_client::Options,
}

fn checked_columns(text: &str) -> Result<String, String> {
    Column::list(Some(text), None).map(|_| text.to_owned())
}

pub fn run(options: &Options) -> Outcome {
    let named = [
        (Payer::Tenant, &options.tenant),
        (Payer::ApiKey, &options.api_key),
        (Payer::User, &options.user),
    ];
    let only = named
        .iter()
        .find(|(_, name)| name.is_some())
        .map(|(payer, _)| *payer);
    let layout = Layout {
        is_daily: options.daily,
        by: Column::list(options.by.as_deref(), only)?,
    };
    let daily = options.daily.then(|| "true".to_owned());
    let fields = [
        ("by", &options.by),
        ("from", &options.from),
        ("to", &options.to),
        ("daily", &daily),
    ];
    let given = fields
        .into_iter()
        .chain(named.map(|(payer, name)| (payer.word(), name)))
        .map(|(name, value)| (name, value.as_deref()));
    let gateway = options.gateway.connect()?;
    let stream = gateway.stream(&admin_client::query("usage", given))?;
    let incomplete = stream.header(USAGE_INCOMPLETE).map(describe_loss);
    let rows = Rows { gateway, stream };
    if options.csv {
        print_csv(rows, &layout)?;
    } else if options.gateway.json {
        print_json(rows)?;
    } else {
        print_table(rows, &layout, incomplete.is_none())?;
    }
    incomplete.map_or(Ok(()), |message| Err(message.into()))
}

/// `days` is `FIRST/LAST`.
fn describe_loss(days: &str) -> String {
    let days = match days.split_once('/') {
        Some((first, last)) if first != last => format!("between {first} and {last}"),
        _ => format!("on {}", days.split('/').next().unwrap_or_default()),
    };
    format!(
        "these totals are incomplete: Redis has lost some of what was used {}. An instance that has its part in its `state_dir` restores it while it runs",
        printable(&days)
    )
}

fn print_csv(rows: Rows, layout: &Layout) -> Outcome {
    let mut writer = csv::Writer::from_writer(io::stdout().lock());
    let failure = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => Failure::from(error),
        other => Failure::Message(format!("cannot write CSV: {other:?}")),
    };
    writer.write_record(layout.headings()).map_err(failure)?;
    rows.each(|row| {
        let cells = layout.cells(
            &row,
            |name| inert(name.unwrap_or_default()),
            |number| number.to_string(),
        );
        writer.write_record(cells).map_err(failure)
    })?;
    Ok(writer.flush()?)
}

fn print_json(rows: Rows) -> Outcome {
    let mut out = BufWriter::new(io::stdout().lock());
    let mut is_first = true;
    rows.each(|row: serde_json::Value| {
        let before = if std::mem::take(&mut is_first) {
            '['
        } else {
            ','
        };
        Ok(write!(
            out,
            "{before}{}",
            format!("\n{row:#}").replace('\n', "\n  ")
        )?)
    })?;
    writeln!(out, "{}", if is_first { "[]" } else { "\n]" })?;
    Ok(out.flush()?)
}

fn print_table(rows: Rows, layout: &Layout, is_complete: bool) -> Outcome {
    let headings: Vec<String> = layout
        .headings()
        .map(|heading| heading.replace('_', " ").to_uppercase())
        .collect();
    let print_block = |block: Vec<Vec<String>>| print(&headed_table("", headings.clone(), block));
    let mut block = Vec::new();
    rows.each(|row| {
        if block.len() == ROWS_PER_BLOCK {
            print_block(std::mem::take(&mut block))?;
            print("\n")?;
        }
        block.push(layout.cells(&row, |name| name.unwrap_or("-").to_owned(), grouped));
        Ok(())
    })?;
    if block.is_empty() && is_complete {
        return print("Nothing was used on those days.\n");
    }
    print_block(block)
}

/// The columns of a table or of CSV.
struct Layout {
    is_daily: bool,
    by: Vec<Column>,
}

impl Layout {
    fn headings(&self) -> impl Iterator<Item = &'static str> {
        let by = self.by.iter().map(|column| column.word());
        self.is_daily
            .then_some("day")
            .into_iter()
            .chain(by)
            .chain(COUNTS)
    }

    fn cells(
        &self,
        row: &UsageRow,
        text: fn(Option<&str>) -> String,
        number: fn(u64) -> String,
    ) -> Vec<String> {
        let names = self.by.iter().map(|column| match column {
            Column::Tenant => &row.tenant,
            Column::ApiKey => &row.api_key,
            Column::User => &row.user,
            Column::Route => &row.route,
            Column::Model => &row.model,
        });
        let counts = [
            row.counts.requests,
            row.counts.refused,
            row.counts.cost,
            row.counts.tokens,
            row.counts.input_tokens,
            row.counts.output_tokens,
            row.counts.errors,
            row.counts.estimated,
        ];
        let names = names.map(|name| text(name.as_deref()));
        row.day
            .iter()
            .cloned()
            .chain(names)
            .chain(counts.map(number))
            .collect()
    }
}

/// The JSON array that the gateway is sending.
struct Rows {
    gateway: Gateway,
    stream: Stream,
}

impl Rows {
    /// Passes each row to `found` as it arrives, until `found` fails.
    fn each<T: DeserializeOwned>(self, mut found: impl FnMut(T) -> Outcome) -> Outcome {
        let mut outcome = Ok(());
        let mut parser = serde_json::Deserializer::from_reader(BufReader::new(self.stream));
        let parsed = parser.deserialize_seq(EachElement(&mut |row| {
            outcome = found(row);
            outcome.is_ok()
        }));
        outcome?;
        parsed.map_err(|error| {
            if error.is_io() || error.is_eof() {
                format!("the report was cut short, so rows are missing; the gateway's log may say why ({error})").into()
            } else {
                self.gateway.refusal(200, b"")
            }
        })
    }
}

/// Passes an array's elements to a function for as long as it returns true.
struct EachElement<'a, T>(&'a mut dyn FnMut(T) -> bool);

impl<'de, T: DeserializeOwned> Visitor<'de> for EachElement<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element()? {
            if !self.0(element) {
                return Err(A::Error::custom("the rest is not wanted"));
            }
        }
        Ok(())
    }
}

/// A spreadsheet would run a name that starts as a formula does. Some also start a cell at a `;`.
fn inert(name: &str) -> String {
    let guarded = |cell: &str| {
        let is_formula = cell
            .trim_start_matches([' ', '"'])
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        if is_formula {
            format!("'{cell}")
        } else {
            cell.to_owned()
        }
    };
    printable(name)
        .split(';')
        .map(guarded)
        .collect::<Vec<_>>()
        .join(";")
}
