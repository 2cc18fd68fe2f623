//! `weir events`.

use std::time::Duration;

use super::admin_client::{Gateway, Options, query};
use super::{Failure, Outcome, complain, print};
use crate::admin::json_types::{Event, Events};
use crate::text::printable;

#[derive(clap::Args)]
pub struct Listing {
    /// Start so long ago, as 12h, or at a time, as 2027-03-01T22:00:00Z [default: 24h, or now with --follow]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// End so long ago, or at a time [default: now]
    #[arg(long, value_name = "TIME", conflicts_with = "follow")]
    until: Option<String>,
    /// Show only these types of events, as flood_began,flood_ended
    #[arg(long = "type", value_name = "TYPES")]
    types: Option<String>,
    /// Keep running, and print each new event
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    options: Options,
}

/// How far each poll looks back before the last one. An event gets its time a moment before it can be read,
/// and one of an old process can reach the new process late.
const OVERLAP: Duration = Duration::from_secs(5);

pub fn run(listing: &Listing) -> Outcome {
    let gateway = listing.options.connect()?;
    let shows_past = listing.since.is_some() || !listing.follow;
    let recent = format!("{}s", 2 * OVERLAP.as_secs());
    let since = listing
        .since
        .as_deref()
        .or(listing.follow.then_some(&recent));
    let first = listing.fetch(&gateway, since)?;
    if shows_past {
        if first.has_older {
            complain("warning: only the newest events are shown; use --until to see older ones");
        }
        first
            .events
            .iter()
            .try_for_each(|event| listing.print(event))?;
    }
    if listing.follow {
        return listing.follow(&gateway, first);
    }
    if first.events.is_empty() && !listing.options.json {
        print("There are no events in this time.\n")?;
    }
    Ok(())
}

impl Listing {
    fn fetch(&self, gateway: &Gateway, since: Option<&str>) -> Result<Events, Failure> {
        let arguments = [
            ("since", since),
            ("until", self.until.as_deref()),
            ("type", self.types.as_deref()),
        ];
        gateway.get(&query("events", arguments))
    }

    /// Polls until it is interrupted. It outlasts a restart of the gateway.
    fn follow(&self, gateway: &Gateway, mut last: Events) -> Outcome {
        let mut is_failing = false;
        loop {
            std::thread::sleep(Duration::from_secs(1));
            let until = crate::units::parse_moment(&last.until).map_err(str::to_owned)?;
            let since = crate::clock::format(until.shifted(-(OVERLAP.as_micros() as i64)), 6);
            match self.fetch(gateway, Some(&since)) {
                Ok(next) => {
                    let printed: foldhash::HashSet<&str> =
                        last.events.iter().map(|event| &*event.id).collect();
                    let mut fresh = next
                        .events
                        .iter()
                        .filter(|event| !printed.contains(&*event.id));
                    fresh.try_for_each(|event| self.print(event))?;
                    (last, is_failing) = (next, false);
                }
                Err(Failure::Message(cause)) if !is_failing => {
                    complain(&format!("warning: {cause}; trying again every second"));
                    is_failing = true;
                }
                Err(_) => {}
            }
        }
    }

    fn print(&self, event: &Event) -> Outcome {
        if self.options.json {
            return print(
                &(serde_json::to_string(event).map_err(|error| error.to_string())? + "\n"),
            );
        }
        let second = event.time.split('.').next().unwrap_or_default();
        print(&(printable(&format!("{second}Z  {:19}  {}", event.kind, event.text)) + "\n"))
    }
}
