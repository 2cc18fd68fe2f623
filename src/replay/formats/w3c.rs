//! The W3C extended format, as IIS and CloudFront write it.

use super::entry::Entry;
use super::values::{DIRECTIVE, Reading};

/// The names in the file's latest `#Fields` line.
#[derive(Default)]
pub struct Columns(Vec<String>);

impl Columns {
    /// `None` if the file has shown no sign of being in this format.
    pub fn read(&mut self, line: &str) -> Option<Reading<Entry>> {
        if let Some((_, names)) = line
            .split_once("#Fields:")
            .filter(|(before, _)| !before.contains('"'))
        {
            self.0 = names
                .split_ascii_whitespace()
                .map(str::to_ascii_lowercase)
                .collect();
            return Some(Err(DIRECTIVE));
        }
        if line.starts_with('#') {
            return Some(Err(DIRECTIVE));
        }
        (!self.0.is_empty()).then(|| self.entry(line))
    }

    fn entry(&self, line: &str) -> Reading<Entry> {
        // From the right, since a collector may have put words before the first.
        let values: Vec<&str> = line.split_ascii_whitespace().collect();
        let start = values.len().checked_sub(self.0.len());
        let values = &values[start.ok_or("it has fewer fields than `#Fields` names")?..];

        let mut entry = Entry::default();
        for (name, value) in self.0.iter().zip(values) {
            entry.set(name, *value);
        }
        normalize(&mut entry);
        Ok(entry)
    }
}

/// Gives the time, the agent and the duration the form that other formats have. CloudFront's JSON
/// has the same fields, and needs this too.
pub fn normalize(entry: &mut Entry) {
    let value = |entry: &Entry, name: &str| entry.get(&[name]).map(str::to_owned);
    if let (Some(date), Some(time)) = (value(entry, "date"), value(entry, "time")) {
        entry.set("time", format!("{date}T{time}"));
    }
    if let Some(agent) = value(entry, "cs(user-agent)") {
        entry.set(
            "cs(user-agent)",
            agent.replace('+', " ").replace("%20", " "),
        );
    }
    // The standard has seconds with a fraction, and IIS whole milliseconds.
    let is_cloudfront = value(entry, "x-edge-location").is_some();
    match value(entry, "time-taken") {
        Some(seconds) if is_cloudfront || seconds.contains('.') => {
            entry.set("request_time", seconds)
        }
        Some(millis) => entry.set("request_time", format!("{millis}e-3")),
        None => {}
    }
}
