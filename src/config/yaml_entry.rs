//! Reads values out of the tree. A method that returns `None` has already reported why.

use std::str::FromStr;
use std::time::Duration;

use http::HeaderName;
use strum::VariantNames;

use super::diagnostic::{Diagnostic, Location};
use super::did_you_mean::{nearest, suggest};
use super::env_variables::{IfUnset, substitute};
use super::file_reader::Reader;
use super::schema::Section;
use super::yaml::{Node, Span, Value};
use crate::units;

/// One value in a file.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub(super) reader: &'a Reader,
    pub(super) node: &'a Node,
}

/// A map whose keys have been checked against a [`Section`].
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub entry: Entry<'a>,
    section: &'static Section,
}

impl<'a> Entry<'a> {
    pub fn new(reader: &'a Reader, node: &'a Node) -> Entry<'a> {
        Entry { reader, node }
    }

    pub fn reader(self) -> &'a Reader {
        self.reader
    }

    /// The number of the file in which it is written.
    pub fn file(self) -> u32 {
        self.node.span.file
    }

    /// Its place, as `file:line`.
    pub fn describe(self) -> String {
        self.reader.describe(self.node.span)
    }

    pub fn location(self) -> Location {
        self.reader.locate(self.node.span)
    }

    /// If its text has a stand-in for a variable that is not set, the message that says which.
    pub fn unset_variable(self) -> Option<String> {
        let text = self.node.as_str()?;
        substitute(text, self.reader.if_unset).ok()?;
        Some(substitute(text, IfUnset::Fail).err()?.0)
    }

    /// Reads it as `section` without checking its keys, so that the section's fields take their defaults.
    pub fn as_section(self, section: &'static Section) -> Fields<'a> {
        Fields {
            entry: self,
            section,
        }
    }

    /// Reports an error here. An empty `help` is left out.
    pub fn error<T>(self, message: impl Into<String>, help: impl Into<String>) -> Option<T> {
        self.report(true, message.into(), help.into());
        None
    }

    /// As [`Entry::error`], where no value is wanted.
    pub fn reject(self, message: impl Into<String>, help: impl Into<String>) {
        self.report(true, message.into(), help.into());
    }

    pub fn warn(self, message: impl Into<String>, help: impl Into<String>) {
        self.report(false, message.into(), help.into());
    }

    fn report(self, is_error: bool, message: String, help: String) {
        // What is wrong with a stand-in is that the real value is missing.
        let (message, help) = match self.unset_variable().filter(|_| is_error) {
            Some(unset) => (
                unset,
                "a test depends on this value, so set the variable".to_owned(),
            ),
            None => (message, help),
        };
        let help = Some(help).filter(|help| !help.is_empty());
        self.reader.report(
            Some(self.node.span),
            Diagnostic {
                is_error,
                message,
                help,
                place: None,
            },
        );
    }

    /// Keeps this value, or all the values in it, out of the lines that diagnostics show.
    pub fn conceal(self) {
        match &self.node.value {
            Value::Text(_) => self.reader.conceal(self.node.span),
            Value::List(_) => self.list().into_iter().for_each(Entry::conceal),
            Value::Map(_) => self
                .pairs()
                .into_iter()
                .for_each(|(_, value)| value.conceal()),
            Value::Null => {}
        }
    }

    fn mismatch<T>(self, wanted: &str) -> Option<T> {
        match self.node.value {
            Value::Null => self.error("this has no value", format!("give it {wanted}")),
            _ => self.error(format!("expected {wanted}"), ""),
        }
    }

    pub fn is_map(self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    pub fn is_collection(self) -> bool {
        matches!(self.node.value, Value::Map(_) | Value::List(_))
    }

    /// The same value as JSON. A number or a flag that is not in quotes keeps its type.
    pub fn json(self) -> serde_json::Value {
        let Span { file, start, .. } = self.node.span;
        match &self.node.value {
            Value::Null => serde_json::Value::Null,
            Value::List(_) => self.list().into_iter().map(Entry::json).collect(),
            Value::Map(_) => (self.pairs().into_iter())
                .map(|(key, value)| (key.text_or_empty().unwrap_or_default(), value.json()))
                .collect(),
            Value::Text(written) => {
                let is_plain = self.reader.with_text(file, |all| {
                    let (before, rest) = all.split_at_checked(start as usize).unwrap_or_default();
                    rest.starts_with(written) && !before.ends_with(['"', '\''])
                });
                let text = self.text_or_empty().unwrap_or_default();
                let typed = serde_json::from_str(&text).ok().filter(|_| is_plain);
                typed.unwrap_or(text.into())
            }
        }
    }

    /// Whether this is one of `words`, in any letter case. Reports nothing.
    pub fn is_one_of(self, words: &[&str]) -> bool {
        let text = self
            .node
            .as_str()
            .and_then(|text| substitute(text, self.reader.if_unset).ok());
        text.is_some_and(|text| {
            words
                .iter()
                .any(|word| word.eq_ignore_ascii_case(text.trim()))
        })
    }

    /// Whether this is `off`, which YAML 1.1 tools write as `false`. Reports nothing.
    pub fn is_off(self) -> bool {
        self.is_one_of(&["off", "false"])
    }

    /// The text, with environment variables replaced, exactly as it stands. Messages must not quote
    /// it.
    pub fn secret(self) -> Option<String> {
        self.conceal();
        self.verbatim()
    }

    fn verbatim(self) -> Option<String> {
        let Some(text) = self.node.as_str() else {
            return self.mismatch("a single value");
        };
        match substitute(text, self.reader.if_unset) {
            Ok(text) if text.trim().is_empty() => {
                self.error("this is empty", "give it a value, or remove it")
            }
            Ok(text) => Some(text),
            Err((message, help)) => self.error(message, help),
        }
    }

    /// The text, with environment variables replaced, and without white space at either end.
    pub fn text(self) -> Option<String> {
        self.verbatim().map(|text| text.trim().to_owned())
    }

    /// The text, with environment variables replaced, exactly as it stands. It may be empty.
    pub fn text_or_empty(self) -> Option<String> {
        let Some(text) = self.node.as_str() else {
            return self.mismatch("a single value, in quotes if it starts with `{{`");
        };
        substitute(text, self.reader.if_unset)
            .map_or_else(|(message, help)| self.error(message, help), Some)
    }

    /// Text that can stand in a header or a log line as it is.
    pub fn name(self) -> Option<String> {
        let text = self.text()?;
        let plain = text.len() <= 128
            && text
                .bytes()
                .all(|byte| (b' '..=b'~').contains(&byte) && !b"\"\\".contains(&byte));
        if plain {
            Some(text)
        } else {
            self.error(
                "a name is up to 128 ASCII characters, without `\"` or `\\`",
                "",
            )
        }
    }

    /// As [`Entry::name`], for what customers are called, which may be in any script.
    pub fn label(self) -> Option<String> {
        let text = self.text()?;
        if text.chars().count() > 128
            || text.contains(|letter: char| letter.is_control() || "\"\\".contains(letter))
        {
            return self.error(
                "a name is up to 128 characters, without `\"`, `\\` or a control character",
                "",
            );
        }
        Some(text)
    }

    /// The text as `parse` reads it. Its error is the help.
    pub fn parse<T, E: Into<String>>(
        self,
        what: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        parse(&self.text()?)
            .map_or_else(|help| self.error(format!("this is not {what}"), help), Some)
    }

    pub fn count(self, least: u64, most: u64) -> Option<u64> {
        self.parse(&format!("a whole number from {least} to {most}"), |text| {
            units::parse_count(text)
                .filter(|count| (least..=most).contains(count))
                .ok_or("")
        })
    }

    pub fn duration(self) -> Option<Duration> {
        self.parse("a duration", units::parse_duration)
    }

    pub fn flag(self) -> Option<bool> {
        self.parse("`true` or `false`", |text| {
            match text.to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" => Ok(true),
                "false" | "no" | "off" => Ok(false),
                _ => Err(""),
            }
        })
    }

    /// One of the words of `T`, in any letter case, and with `-` the same as `_`.
    pub fn word<T: VariantNames + FromStr>(self) -> Option<T> {
        let text = self.text()?.to_ascii_lowercase();
        let words = T::VARIANTS.iter().copied();
        match words
            .clone()
            .find(|word| word.replace('-', "_") == text.replace('-', "_"))
        {
            Some(word) => word.parse().ok(),
            None => self.error("this is not one of the choices", suggest(&text, words)),
        }
    }

    pub fn header_name(self, name: &str) -> Option<HeaderName> {
        name.parse()
            .ok()
            .or_else(|| self.error("this is not a header's name", "use letters, digits and `-`"))
    }

    /// The items of a list. A single value is a list of one.
    pub fn list(self) -> Vec<Entry<'a>> {
        match &self.node.value {
            Value::List(items) => items.iter().map(|node| Entry { node, ..self }).collect(),
            _ => vec![self],
        }
    }

    /// Reads each item of a list that may not be empty, passing over those that are wrong.
    pub fn each<T>(self, read: impl FnMut(Entry<'a>) -> Option<T>) -> Vec<T> {
        let items = self.list();
        if items.is_empty() {
            self.reject("this list is empty", "give it a value, or remove it");
        }
        items.into_iter().filter_map(read).collect()
    }

    /// The keys and values of a map whose keys the operator chooses.
    pub fn pairs(self) -> Vec<(Entry<'a>, Entry<'a>)> {
        let Value::Map(pairs) = &self.node.value else {
            return self.mismatch("a map").unwrap_or_default();
        };
        pairs
            .iter()
            .map(|(key, value)| {
                (
                    Entry { node: key, ..self },
                    Entry {
                        node: value,
                        ..self
                    },
                )
            })
            .collect()
    }

    /// The value under `name`, if this is a map that has one. Reports nothing.
    pub fn member(self, name: &str) -> Option<Entry<'a>> {
        let Value::Map(pairs) = &self.node.value else {
            return None;
        };
        pairs
            .iter()
            .find(|(key, _)| key.as_str() == Some(name))
            .map(|(_, node)| Entry { node, ..self })
    }

    /// As [`Entry::fields`], for a setting that also has a short form. `None` if this is not a map.
    pub fn fields_if_map(self, section: &'static Section) -> Option<Fields<'a>> {
        self.is_map().then(|| self.fields(section))?
    }

    /// Reports unknown keys and missing ones.
    pub fn fields(self, section: &'static Section) -> Option<Fields<'a>> {
        if !self.is_map() {
            return self.mismatch(&format!(
                "a map with fields such as `{}`",
                section.fields[0].name
            ));
        }
        let names = section.fields.iter().map(|field| field.name);
        let mut misspelt = Vec::new();
        for (key, value) in self.pairs() {
            let Some(name) = key.node.as_str() else {
                continue;
            };
            if names.clone().any(|known| known == name)
                || section
                    .open_prefix()
                    .is_some_and(|prefix| name.starts_with(prefix))
            {
                continue;
            }
            let removed = super::schema::REMOVED
                .iter()
                .find(|(owner, field, _)| owner.title == section.title && *field == name);
            if let Some((_, _, instead)) = removed {
                // The values of `set_headers` are often credentials.
                value.conceal();
                key.reject(format!("`{name}` has been removed"), *instead);
                continue;
            }
            misspelt.extend(nearest(name, names.clone()));
            if matches!(value.node.value, Value::Null) && nearest(name, names.clone()).is_none() {
                // It may be a secret, or the rest of one.
                key.conceal();
                key.reject(
                    "this is not `field: value`",
                    "put a colon and a space after a field, and quotes round a value with a comma",
                );
            } else {
                key.reject(
                    format!("unknown field `{name}` in {}", section.title),
                    suggest(name, names.clone()),
                );
            }
        }
        for name in section
            .required
            .iter()
            .filter(|name| self.member(name).is_none() && !misspelt.contains(name))
        {
            let about = section
                .fields
                .iter()
                .find(|field| field.name == *name)
                .map_or("", |field| field.about);
            self.reject(format!("{} needs `{name}`", section.title), about);
        }
        Some(Fields {
            entry: self,
            section,
        })
    }
}

impl<'a> Fields<'a> {
    pub fn get(&self, name: &str) -> Option<Entry<'a>> {
        debug_assert!(
            self.section.fields.iter().any(|field| field.name == name),
            "`{name}` is not in the schema"
        );
        self.entry.member(name)
    }

    /// Whether the map has `name`, or an unknown key that was probably meant for it and has been
    /// reported.
    pub fn mentions(&self, name: &str) -> bool {
        let known = self.section.fields.iter().map(|field| field.name);
        self.entry.pairs().iter().any(|(key, _)| {
            key.node
                .as_str()
                .and_then(|key| nearest(key, known.clone()))
                == Some(name)
        })
    }

    pub fn word<T: VariantNames + FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.word()
    }

    pub fn count(&self, name: &str, least: u64, most: u64) -> Option<u64> {
        self.get(name)?.count(least, most)
    }

    pub fn parse<T, E: Into<String>>(
        &self,
        name: &str,
        what: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        self.get(name)?.parse(what, parse)
    }

    /// The items of the list under `name`. There are none if the field is absent.
    pub fn list(&self, name: &str) -> Vec<Entry<'a>> {
        self.get(name).map(Entry::list).unwrap_or_default()
    }

    /// The keys and values of the map under `name`. There are none if the field is absent.
    pub fn pairs(&self, name: &str) -> Vec<(Entry<'a>, Entry<'a>)> {
        self.get(name).map(Entry::pairs).unwrap_or_default()
    }

    /// Reads each item of the list under `name`, as [`Entry::each`] does. There are none if the field is absent.
    pub fn each<T>(&self, name: &str, read: impl FnMut(Entry<'a>) -> Option<T>) -> Vec<T> {
        self.get(name).map_or(Vec::new(), |list| list.each(read))
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.get(name).and_then(Entry::flag).unwrap_or(default)
    }

    pub fn duration(&self, name: &str, default: Duration) -> Duration {
        self.get(name).and_then(Entry::duration).unwrap_or(default)
    }

    /// The section under `name`, if it is there.
    pub fn section(&self, name: &str, section: &'static Section) -> Option<Fields<'a>> {
        self.get(name)?.fields(section)
    }

    /// Reports each of `names` that is present, since `reason` leaves it no meaning.
    pub fn forbid(&self, names: &[&str], reason: &str) {
        for (name, entry) in names
            .iter()
            .filter_map(|name| Some((name, self.get(name)?)))
        {
            entry.reject(
                format!("`{name}` has no meaning {reason}"),
                format!("remove `{name}`"),
            );
        }
    }
}
