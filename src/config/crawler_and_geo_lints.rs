//! Checks that a config has the `crawlers` and the `geo` files that its keys and conditions need.

use super::did_you_mean::suggest;
use super::yaml_entry::{Entry, Fields};
use crate::policy::{Class, Crawler, Geo, Part, Test};

/// What a config can tell about where a request comes from.
pub struct Origins<'w> {
    crawlers: &'w [Crawler],
    has_crawlers: bool,
    has_asn: bool,
    has_country: bool,
}

impl<'w> Origins<'w> {
    pub fn new(file: &Fields<'_>, crawlers: &'w [Crawler], geo: &Geo) -> Origins<'w> {
        // A file that could not be read has its own error, and may have had either field.
        let has_unread_file = file
            .get("geo")
            .is_some_and(|entry| entry.list().len() > geo.0.len());
        Origins {
            crawlers,
            has_crawlers: file.mentions("crawlers"),
            has_asn: has_unread_file || geo.0.iter().any(|file| file.has_asn),
            has_country: has_unread_file || geo.0.iter().any(|file| file.has_country),
        }
    }

    pub fn check_part(&self, part: &Part, entry: Entry<'_>) {
        match part {
            Part::Crawler if !self.has_crawlers => entry.reject(
                "no request could be from a crawler",
                "list some, as `crawlers: [google, bing]`",
            ),
            Part::Asn if !self.has_asn => entry.reject(
                "no request could have an `asn`",
                "add an mmdb file that has autonomous systems to `geo`",
            ),
            Part::Country if !self.has_country => entry.reject(
                "no request could have a `country`",
                "add an mmdb file that has countries to `geo`",
            ),
            _ => {}
        }
    }

    /// `place` finds a field of the condition in the file.
    pub fn check_test<'a>(&self, test: &Test, place: impl Fn(&'static str) -> Entry<'a>) {
        match test {
            Test::Asn(_) => self.check_part(&Part::Asn, place("asn")),
            Test::Country(_) => self.check_part(&Part::Country, place("country")),
            Test::Crawler(_) if !self.has_crawlers => {
                self.check_part(&Part::Crawler, place("crawler"))
            }
            Test::Crawler(patterns) => {
                let names = || self.crawlers.iter().map(|crawler| &*crawler.name);
                for pattern in patterns {
                    if !names().any(|name| pattern.matches(name.as_bytes())) {
                        let name = pattern.as_str();
                        place("crawler").reject(
                            format!("no listed crawler is named `{name}`"),
                            suggest(name, names()),
                        );
                    }
                }
            }
            Test::Class(classes) if classes.contains(&Class::Crawler) && !self.has_crawlers => {
                place("class").warn(
                    "no request could be from a crawler",
                    "list some, as `crawlers: [google, bing]`",
                )
            }
            _ => {}
        }
    }
}
