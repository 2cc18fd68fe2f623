//! The W3C extended format, as IIS and CloudFront write it.

use super::entry::Entry;
use super::values::Reading;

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
            return Some(Err("it is a directive"));
        }
        if line.starts_with('#') {
            return Some(Err("it is a directive"));
        }
        (!self.0.is_empty()).then(|| self.entry(line))
    }

    fn entry(&self, line: &str) -> Reading<Entry> {
        // From the right, since a collector may have put words before the first.
        let values: Vec<&str> = line.split_ascii_whitespace().collect();
        let start = values.len().checked_sub(self.0.len());
        let values = &values[start.ok_or("it has fewer fields than `#Fields` names")?..];
        let value = |wanted: &str| Some(values[self.0.iter().position(|name| name == wanted)?]);

        let mut entry = Entry::default();
        for (name, value) in self.0.iter().zip(values) {
            entry.set(name, *value);
        }
        if let (Some(date), Some(time)) = (value("date"), value("time")) {
            entry.set("time", format!("{date}T{time}"));
        }
        if let Some(agent) = value("cs(user-agent)") {
            entry.set(
                "cs(user-agent)",
                agent.replace('+', " ").replace("%20", " "),
            );
        }
        // The standard has seconds with a fraction, and IIS whole milliseconds.
        match value("time-taken") {
            Some(seconds) if seconds.contains('.') => entry.set("request_time", seconds),
            Some(millis) => entry.set("request_time", format!("{millis}e-3")),
            None => {}
        }
        Ok(entry)
    }
}
