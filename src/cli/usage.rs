//! `weir usage`.

use clap::Args;

use super::{Outcome, gateway, print};
use crate::admin::shapes::UsageRow;
use crate::text::{grouped, table};

const COUNTS: [&str; 6] = [
    "requests",
    "refused",
    "cost",
    "tokens",
    "input_tokens",
    "output_tokens",
];

#[derive(Args)]
#[group(id = "usage")]
pub struct Options {
    /// Whose totals [default: tenant, or the kind of client that is named]
    #[arg(long, value_parser = ["tenant", "api-key", "user"])]
    by: Option<String>,
    /// The first day, in UTC, as 2027-01-17 or 2027-01 [default: the first of the month]
    #[arg(long, value_name = "DATE")]
    from: Option<String>,
    /// The last day [default: today]
    #[arg(long, value_name = "DATE")]
    to: Option<String>,
    /// A row for each day
    #[arg(long)]
    daily: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Only this tenant
    #[arg(long, value_name = "ID", group = "whose")]
    tenant: Option<String>,
    /// Only this key
    #[arg(long, value_name = "ID", group = "whose")]
    api_key: Option<String>,
    /// Only this user
    #[arg(long, value_name = "ID", group = "whose")]
    user: Option<String>,
    #[command(flatten)]
    gateway: gateway::Options,
}

pub fn run(options: &Options) -> Outcome {
    let daily = options.daily.then(|| "true".to_owned());
    let named = [
        ("tenant", &options.tenant),
        ("api_key", &options.api_key),
        ("user", &options.user),
    ];
    let fields = [
        ("by", &options.by),
        ("from", &options.from),
        ("to", &options.to),
        ("daily", &daily),
    ];
    let given = fields
        .into_iter()
        .chain(named)
        .filter_map(|(name, value)| Some((name, value.as_ref()?)));
    let query = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(given)
        .finish();
    let rows: Vec<UsageRow> = options.gateway.connect()?.get(&format!("usage?{query}"))?;

    let of_name = named
        .iter()
        .find(|(_, name)| name.is_some())
        .map_or("tenant", |(kind, _)| kind);
    let kind = options.by.as_deref().unwrap_or(of_name).replace('-', "_");
    let headings: Vec<&str> = options
        .daily
        .then_some("day")
        .into_iter()
        .chain([kind.as_str()])
        .chain(COUNTS)
        .collect();
    if options.csv {
        return print(&as_csv(&headings, &rows).map_err(|error| error.to_string())?);
    }
    options.gateway.show(&rows, |rows| {
        if rows.is_empty() {
            return "Nothing was used on those days.\n".to_owned();
        }
        let headings = headings
            .iter()
            .map(|heading| heading.replace('_', " ").to_uppercase())
            .collect();
        table(
            "",
            [headings]
                .into_iter()
                .chain(rows.iter().map(|row| cells(row, str::to_owned, grouped))),
        )
    })
}

fn cells(row: &UsageRow, text: fn(&str) -> String, number: fn(u64) -> String) -> Vec<String> {
    let name = [&row.tenant, &row.api_key, &row.user]
        .into_iter()
        .flatten()
        .map(|name| text(name));
    let counts = row.counts;
    let counts = [
        counts.requests,
        counts.refused,
        counts.cost,
        counts.tokens,
        counts.input_tokens,
        counts.output_tokens,
    ];
    row.day
        .iter()
        .cloned()
        .chain(name)
        .chain(counts.map(number))
        .collect()
}

fn as_csv(headings: &[&str], rows: &[UsageRow]) -> csv::Result<String> {
    let mut text = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut text);
    writer.write_record(headings)?;
    for row in rows {
        writer.write_record(cells(row, inert, |number| number.to_string()))?;
    }
    drop(writer);
    Ok(String::from_utf8_lossy(&text).into_owned())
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
    crate::text::printable(name)
        .split(';')
        .map(guarded)
        .collect::<Vec<_>>()
        .join(";")
}
