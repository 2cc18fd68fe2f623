//! Reads lists of addresses, and files of them in the forms in which providers publish theirs.

mod json;
mod text;

use ipnet::IpNet;

use super::named_files::TextFile;
use super::schema;
use super::yaml_entry::{Entry, Fields};
use crate::request::AddressSet;
use crate::text::printable;
use text::Heading;

/// How many lines of titles and headings may come before a file's first address.
const MAX_TITLE_LINES: usize = 10;

/// A list of addresses, CIDR blocks, ranges and files of them.
pub fn read(entry: Entry<'_>) -> AddressSet {
    read_items(entry.list())
}

pub fn read_items(items: Vec<Entry<'_>>) -> AddressSet {
    let (mut listed, mut files) = (Vec::new(), Vec::new());
    for item in items {
        if item.is_map() {
            let fields = item.fields(&schema::ADDRESS_FILE);
            files.extend(fields.and_then(|fields| file(&fields)));
        } else {
            let found = item.parse("an address", |item| text::networks(item).ok_or(text::FORMS));
            listed.extend(found.unwrap_or_default());
        }
    }
    files
        .iter()
        .fold(AddressSet::new(listed), AddressSet::union)
}

/// A file is parsed once, and shared by every place in the config that names it.
fn file(fields: &Fields<'_>) -> Option<AddressSet> {
    let place = fields.get("file")?;
    let only = fields.get("only");
    let words = only.map(|only| only.each(Entry::text)).unwrap_or_default();
    place.reader().address_list(&place.path()?, &words, || {
        let file = place.text_file()?;
        let networks = if is_json(&file) {
            json_file(place, &file, only, &words)?
        } else {
            // An emptied file may have been JSON.
            if !file.text.trim().is_empty() {
                fields.forbid(&["only"], "for a file that is not JSON");
            }
            text_file(&file, |line, help| {
                place.reject_line(&file, line, "this is not an address", help)
            })
        };
        Some(AddressSet::new(networks))
    })
}

/// Reads a list that was downloaded. One with no address is an error, since a server that fails
/// often sends an empty document.
pub fn parse_download(bytes: &[u8]) -> Result<AddressSet, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let file = TextFile::detached(text.replace('\r', "\n"));
    let mut first_error = None;
    let networks = if is_json(&file) {
        json_documents(&file, &[])?.networks
    } else {
        text_file(&file, |line, _| {
            first_error.get_or_insert_with(|| {
                let start: String = line.chars().take(60).collect();
                format!("`{}` is not an address", printable(&start))
            });
        })
    };
    match first_error {
        Some(error) => Err(error),
        None if networks.is_empty() => Err("it has no address in it".to_owned()),
        None => Ok(AddressSet::new(networks)),
    }
}

fn is_json(file: &TextFile) -> bool {
    // JSON has no comments, but its parser is the one that can say so.
    let first = file.lines().find(|line| !line.starts_with("//"));
    first.is_some_and(|line| line.trim_start().starts_with(['{', '[']))
}

/// `reject` is called with each line that is no address, and with the help for it.
fn text_file(file: &TextFile, mut reject: impl FnMut(&str, &str)) -> Vec<IpNet> {
    let lines = || {
        let lines = file.lines();
        // A spreadsheet saves an empty row as its separators.
        lines.filter(|line| {
            !line.starts_with("; ") && !line.trim_matches([',', ';', '"', '\t']).is_empty()
        })
    };
    let titles = lines().take(MAX_TITLE_LINES);
    let titles: Vec<_> = titles
        .take_while(|line| text::may_be_heading(line))
        .collect();
    let is_comment = |line: &&str| line.starts_with(';');
    let heading = titles
        .iter()
        .rev()
        .find_map(|line| Heading::parse(line).filter(|_| !is_comment(line)));
    // Text with neither an address nor the name of a column is most likely a download's error.
    let is_list = heading.is_some() || lines().skip(titles.len()).any(|line| !is_comment(&line));

    let mut all = Vec::new();
    for line in lines().skip(if is_list { titles.len() } else { 0 }) {
        let found = match &heading {
            Some(heading) => heading.row(line),
            None => text::line(line),
        };
        match found {
            Ok(networks) => all.extend(networks),
            Err(help) => reject(line, help),
        }
    }
    all
}

fn json_file(
    place: Entry<'_>,
    file: &TextFile,
    only: Option<Entry<'_>>,
    words: &[String],
) -> Option<Vec<IpNet>> {
    let found = match json_documents(file, words) {
        Ok(found) => found,
        Err(message) => return place.error(message, ""),
    };
    if !found.networks.is_empty() || found.is_empty_list(only.is_some()) {
        return Some(found.networks);
    }
    match only {
        Some(only) => only.error(
            "no address in the file is under this name",
            "write the name of a JSON field, or a value that is next to the addresses, such as `CLOUDFRONT`",
        ),
        None => place.error(
            "this file has no address in it",
            "to list nothing, write `[]`",
        ),
    }
}

/// Reads one JSON document, or one on each line.
fn json_documents(file: &TextFile, only: &[String]) -> Result<json::Found, String> {
    let mut found = json::Found::default();
    for document in serde_json::Deserializer::from_str(&file.text).into_iter() {
        let document = document.map_err(|error| format!("this file is not valid JSON: {error}"))?;
        found
            .add_document(&document, only)
            .map_err(|cause| format!("in this file, {cause}"))?;
    }
    Ok(found)
}
