//! Reads a field that is a template.

use std::ops::RangeInclusive;

use strum::VariantNames;

use super::did_you_mean::suggest;
use super::yaml_entry::Entry;
use crate::policy::{OutputContext, Route, Template, TemplateError, Variable};
use crate::units::parse_statuses;

/// nginx's variables, and what to write for each. A name that starts another comes after it.
const FROM_NGINX: [(&str, &str); 19] = [
    ("$remote_addr", "{{ip}}"),
    ("$binary_remote_addr", "{{ip}}"),
    ("$proxy_add_x_forwarded_for", "{{ip}}"),
    ("$scheme", "{{scheme}}"),
    ("$host", "{{host}}"),
    ("$http_host", "{{host}}"),
    ("$server_name", "{{host}}"),
    ("$request_method", "{{method}}"),
    ("$request_uri", "{{uri}}"),
    ("$request_id", "{{request_id}}"),
    ("$uri", "{{path}}"),
    ("$document_uri", "{{path}}"),
    ("$args", "{{query}}"),
    ("$is_args", "{{uri}}"),
    ("$query_string", "{{query}}"),
    ("$status", "{{status}}"),
    ("$remote_user", "{{user}}"),
    ("$http_", "{{header.NAME}}"),
    ("$1", "{{param.NAME}}"),
];

/// `text` is the entry's own, or that of the file which it names. `route` is the one whose requests
/// fill it, if only one's do.
pub fn read(
    entry: Entry<'_>,
    text: &str,
    medium: OutputContext,
    route: Option<&Route>,
) -> Option<Template> {
    let template = match Template::parse(text, medium) {
        Ok(template) => template,
        Err(TemplateError::Malformed(rule)) => return entry.error("this is not a template", rule),
        Err(TemplateError::UnknownName(name)) => {
            let help = suggest(&name, Variable::VARIANTS.iter().copied());
            return entry.error(format!("a template has no `{{{{{name}}}}}`"), help);
        }
    };
    // In a body, `$1` is more likely a price.
    let is_prose = !matches!(medium, OutputContext::Url | OutputContext::Header);
    let mut foreign = FROM_NGINX
        .iter()
        .filter(|(theirs, _)| !(is_prose && *theirs == "$1"));
    if let Some((theirs, ours)) = foreign.find(|(theirs, _)| text.contains(theirs)) {
        entry.warn(
            format!("`{theirs}` is an nginx variable, and Weir sends it as plain text"),
            format!("write `{ours}`"),
        );
    }
    for (variable, route) in template.variables().zip(route.into_iter().cycle()) {
        match variable {
            Variable::Param(name) if !route.has_param(name) && name.parse::<u8>().is_ok() => {
                entry.reject(
                    "a template refers to a group by name, not by number",
                    "write `(?<id>…)` and `{{param.id}}`",
                );
            }
            Variable::Param(name) if !route.has_param(name) => {
                let help =
                    format!("write `{{{name}}}` in `path`, or `(?<{name}>…)` in `path_regex`");
                entry.reject(format!("the route has no parameter `{name}`"), help);
            }
            Variable::Rest if !route.paths.iter().any(|path| path.text.ends_with("/*")) => {
                entry.reject(
                    "`{{rest}}` is what a final `/*` matches",
                    "end the route's `path` in `/*`",
                );
            }
            _ => {}
        }
    }
    Some(template)
}

/// Reads `pages`, with the narrowest range of statuses first.
pub fn pages(entry: Entry<'_>) -> Vec<(RangeInclusive<u16>, Template)> {
    let page = |(key, file): (Entry<'_>, Entry<'_>)| {
        let statuses = key.parse("a status", parse_statuses)?;
        if *statuses.start() < 400 {
            return key.error(
                "Weir's own errors have a status from 400 to 599",
                "write `502`, `5xx` or `500-504`",
            );
        }
        Some((
            statuses,
            read(file, &file.file_text()?, OutputContext::Html, None)?,
        ))
    };
    let mut pages: Vec<_> = entry.pairs().into_iter().filter_map(page).collect();
    pages.sort_by_key(|(statuses, _)| statuses.len());
    pages
}
