//! A format in the notation of nginx's `log_format`.

use std::str::FromStr;

use regex::Regex;

use super::entry::{CLIENT, END, Entry};
use super::values::{Reading, quoted};
use crate::replay::record::Record;

/// The variables that never hold a space.
const ONE_WORD: [&str; 8] = [
    "remote_addr",
    "realip_remote_addr",
    "server_name",
    "msec",
    "time_iso8601",
    "status",
    "request_time",
    "request_method",
];

/// The one format that nginx has without a directive.
const COMBINED: &str = r#"$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent""#;

#[derive(Clone)]
pub struct LogFormat {
    /// It has one group for each variable.
    pattern: Regex,
    variables: Vec<String>,
}

impl FromStr for LogFormat {
    type Err = String;

    /// Takes the format alone, or the whole directive as it stands in nginx's config.
    fn from_str(text: &str) -> Result<LogFormat, String> {
        let text = without_directive(text.trim());
        let variable = Regex::new(r"\$(?:\{(\w+)\}|(\w+))").map_err(|error| error.to_string())?;
        let mut pattern = r"(?:^|\s)".to_owned();
        let mut variables = Vec::new();
        let mut done = 0;
        for found in variable.captures_iter(&text) {
            let (_, [name]) = found.extract();
            let place = found.get_match().range();
            pattern += &literal(&text[done..place.start]);
            pattern += match name {
                // These are often written with nothing between them.
                "scheme" => "([a-z-]+)",
                "host" | "http_host" => r#"([^\s/"|]*)"#,
                "uri" if text[place.end..].starts_with('$') => r#"([^\s?"]*)"#,
                "is_args" => r"(\??)",
                _ if text[place.end..].starts_with('"') => r#"((?:[^"\\]|\\.)*)"#,
                "time_local" => r"(\S+ [+-]\d{4})",
                "remote_addr" => r"([0-9A-Fa-f]*[.:][0-9A-Fa-f.:]*|unix:)",
                _ if ONE_WORD.contains(&name) => r"(\S*?)",
                _ => "(.*?)",
            };
            variables.push(name.to_ascii_lowercase());
            done = place.end;
        }
        pattern += &literal(&text[done..]);
        pattern += r"\s*$";

        let has = |names: &[&str]| variables.iter().any(|name| names.contains(&name.as_str()));
        if !has(CLIENT) {
            return Err("it needs the client's address, as `$remote_addr`".to_owned());
        }
        if !has(END) {
            return Err("it needs a time: `$time_local`, `$time_iso8601` or `$msec`".to_owned());
        }
        let pattern = Regex::new(&pattern).map_err(|_| "it is too long")?;
        Ok(LogFormat { pattern, variables })
    }
}

/// nginx reads `\t` as a tab.
fn literal(text: &str) -> String {
    regex::escape(&text.replace("\\t", "\t"))
}

/// A directive has its format in one or more pieces, each in single quotes.
fn without_directive(text: &str) -> String {
    if text == "combined" {
        return COMBINED.to_owned();
    }
    if !text.starts_with("log_format") && !text.starts_with('\'') {
        return text.to_owned();
    }
    text.split('\'').skip(1).step_by(2).collect()
}

impl LogFormat {
    pub(super) fn read(&self, line: &[u8]) -> Reading<Record> {
        let line = String::from_utf8_lossy(line);
        let found = self
            .pattern
            .captures(&line)
            .ok_or("it does not match --log-format")?;
        let mut entry = Entry::default();
        for (name, value) in self.variables.iter().zip(found.iter().skip(1).flatten()) {
            let in_quotes = format!("\"{}\"", value.as_str());
            match quoted(in_quotes.as_bytes()) {
                Some((unescaped, [])) => entry.set(name, String::from_utf8_lossy(&unescaped)),
                _ => entry.set(name, value.as_str()),
            }
        }
        entry.into_record()
    }
}
