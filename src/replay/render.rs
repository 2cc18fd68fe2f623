//! The report, for a terminal.

use std::time::Duration;

use super::report::{Against, ClientReport, LimitReport, Report, Timeline};
use crate::policy::describe_duration;
use crate::text::{counted, grouped, headed_table, printable, row, table};

/// `against` names the second config.
pub fn render(report: &Report, against: &str) -> String {
    let mut text = format!(
        "{} from {} to {}\n",
        counted(report.requests, "request"),
        report.from,
        report.to
    );
    text += &totals(report);
    text += &chart(&report.timeline);
    for limit in report.limits.iter().filter(|limit| {
        !report
            .not_judged
            .iter()
            .any(|gap| gap.left_out && gap.name == limit.name)
    }) {
        text += &limit_section(limit);
    }
    text += &gaps(report);
    text += &reading(report);
    if let Some(other) = &report.against {
        text += &comparison(report, other, against);
    }
    text
}

fn share(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn totals(report: &Report) -> String {
    let delayed = if report.delayed > 0 {
        format!("{} after a wait", grouped(report.delayed))
    } else {
        String::new()
    };
    let others = report
        .turned_away
        .iter()
        .map(|(outcome, count)| format!("{} {}", grouped(*count), outcome.replace('_', " ")));
    let others = Some(others.collect::<Vec<_>>().join(", ")).filter(|others| !others.is_empty());
    table(
        "  ",
        [
            row![
                "allowed",
                grouped(report.allowed),
                share(report.allowed, report.requests),
                delayed
            ],
            row![
                "refused",
                grouped(report.refused),
                share(report.refused, report.requests),
                others
                    .map(|others| format!("not by a limit: {others}"))
                    .unwrap_or_default()
            ],
            row![
                "skipped",
                grouped(report.reading.skipped),
                "",
                if report.reading.skipped > 0 {
                    "lines that are not requests"
                } else {
                    ""
                }
            ],
        ],
    )
}

fn chart(timeline: &Timeline) -> String {
    const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let peak = timeline.requests.iter().copied().max().unwrap_or(0).max(1);
    let bars = |series: &[u64]| {
        series
            .iter()
            .map(|count| BARS[(8 * count).div_ceil(peak) as usize])
            .collect::<String>()
    };
    let step = describe_duration(Duration::from_secs(timeline.step_seconds));
    let (requests, refused) = (bars(&timeline.requests), bars(&timeline.refused));
    format!(
        "\n  requests |{requests}|\n  refused  |{refused}|\n           each column is {step}, and a full column is {}\n",
        counted(peak, "request")
    )
}

fn limit_section(limit: &LimitReport) -> String {
    let (verb, about) = (
        if limit.shadow {
            "would refuse"
        } else {
            "refuses"
        },
        if limit.exact { "" } else { "at least " },
    );
    let mut text = format!(
        "\n{}: {} by {}{}\n  {verb} {} of {} ({}), from {about}{} of {about}{}",
        limit.name,
        limit.numbers,
        limit.key,
        limit
            .fair
            .as_ref()
            .map(|by| format!(", shared fairly by {by}"))
            .unwrap_or_default(),
        grouped(limit.refused),
        counted(limit.requests, "request"),
        share(limit.refused, limit.requests),
        grouped(limit.clients_refused as u64),
        counted(limit.clients as u64, "client"),
    );
    text += &if limit.delayed > 0 {
        format!(", and delays {}\n", grouped(limit.delayed))
    } else {
        "\n".to_owned()
    };
    let columns = if limit.period == "1s" { 4 } else { 5 };
    let line = |client: &ClientReport| {
        let counts = [
            client.requests,
            client.refused,
            client.peak_per_second,
            client.peak_per_period,
        ];
        [format!("  {}", client.client)]
            .into_iter()
            .chain(counts.map(grouped))
            .take(columns)
            .collect::<Vec<_>>()
    };
    for (title, clients) in [
        ("hit hardest", &limit.hardest_hit),
        ("highest peaks", &limit.busiest),
    ] {
        if !clients.is_empty() {
            let heading = row![
                title,
                "requests",
                "refused",
                "peak in 1s",
                format!("peak in {}", limit.period)
            ];
            text += &headed_table("  ", heading[..columns].to_vec(), clients.iter().map(line));
        }
    }
    text
}

fn gaps(report: &Report) -> String {
    let line = |gap: &super::missing_fields::Gap| {
        let missing = gap.missing.iter().cloned().collect::<Vec<_>>().join(", ");
        row![
            format!("{} {}", gap.kind, gap.name),
            if gap.left_out {
                "left out"
            } else {
                "judged in part"
            },
            format!("no {}", missing.replace("the ", ""))
        ]
    };
    if report.not_judged.is_empty() {
        return String::new();
    }
    format!(
        "\nThe log lacks the fields that are needed to replay these:\n{}",
        table("  ", report.not_judged.iter().map(line))
    )
}

fn reading(report: &Report) -> String {
    let reading = &report.reading;
    let mut text = String::new();
    if !reading.unreadable.is_empty() {
        text += "\nThe first lines that were skipped:\n";
    }
    for line in &reading.unreadable {
        text += &format!(
            "  {}:{}: {}\n    {}\n",
            line.file,
            line.line,
            line.reason,
            printable(&line.text)
        );
    }
    if reading.late > 0 {
        text += &format!(
            "\nWeir replayed {} late, because the log is too far out of order.\n",
            counted(reading.late, "request")
        );
    }
    text + &reading
        .truncated
        .iter()
        .map(|file| format!("\n{file} is cut short. Weir read the part that is there.\n"))
        .collect::<String>()
}

fn comparison(first: &Report, other: &Against, name: &str) -> String {
    let (refused, before) = (grouped(other.report.refused), grouped(first.refused));
    let mut text = format!(
        "\nUnder {name}: {refused} refused instead of {before}. {} newly refused, {} newly allowed.\n",
        grouped(other.newly_refused),
        grouped(other.newly_allowed)
    );
    if !other.clients.is_empty() {
        let rows = other.clients.iter().map(|change| {
            row![
                change.client,
                grouped(change.newly_refused),
                grouped(change.newly_allowed)
            ]
        });
        text += &headed_table("  ", row!["client", "newly refused", "newly allowed"], rows);
    }
    text + &gaps(&other.report)
}
