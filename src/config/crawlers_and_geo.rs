//! Reads `crawlers` and `geo`.

use super::did_you_mean::suggest;
use super::yaml_entry::{Entry, Fields};
use super::{addresses, schema};
use crate::policy::{Crawler, Geo, GeoFile, Glob};
use crate::upstream::parse_url;

/// A well-known crawler, as its operator documents it. Fetchers that act for the operator's
/// customers are left out, since anyone can point those at a site.
struct Preset {
    name: &'static str,
    /// A User-Agent must contain one of these.
    products: &'static [&'static str],
    list_urls: &'static [&'static str],
    domains: &'static [&'static str],
}

const fn listed(
    name: &'static str,
    products: &'static [&'static str],
    list_urls: &'static [&'static str],
) -> Preset {
    Preset {
        name,
        products,
        list_urls,
        domains: &[],
    }
}

const PRESETS: [Preset; 10] = [
    listed(
        "google",
        &[
            "Googlebot",
            "GoogleOther",
            "Google-InspectionTool",
            "Storebot-Google",
        ],
        &["https://developers.google.com/static/crawling/ipranges/common-crawlers.json"],
    ),
    listed(
        "bing",
        &["bingbot"],
        &["https://www.bing.com/toolbox/bingbot.json"],
    ),
    listed(
        "apple",
        &["Applebot"],
        &["https://search.developer.apple.com/applebot.json"],
    ),
    listed(
        "duckduckgo",
        &["DuckDuckBot"],
        &["https://duckduckgo.com/duckduckbot.json"],
    ),
    listed(
        "openai",
        &["GPTBot", "OAI-SearchBot"],
        &[
            "https://openai.com/gptbot.json",
            "https://openai.com/searchbot.json",
        ],
    ),
    listed(
        "anthropic",
        &["ClaudeBot", "Claude-SearchBot"],
        &["https://claude.com/crawling/bots.json"],
    ),
    listed(
        "perplexity",
        &["PerplexityBot"],
        &["https://www.perplexity.com/perplexitybot.json"],
    ),
    listed(
        "commoncrawl",
        &["CCBot"],
        &["https://index.commoncrawl.org/ccbot.json"],
    ),
    Preset {
        name: "yandex",
        products: &["yandex.com/bots"],
        list_urls: &[],
        domains: &["yandex.ru", "yandex.net", "yandex.com"],
    },
    Preset {
        name: "baidu",
        products: &["Baiduspider"],
        list_urls: &[],
        domains: &["crawl.baidu.com", "crawl.baidu.jp"],
    },
];

pub fn read(file: &Fields<'_>) -> Vec<Crawler> {
    let mut crawlers: Vec<Crawler> = Vec::new();
    for entry in file.list("crawlers") {
        let crawler = if entry.is_map() {
            custom(entry)
        } else {
            preset(entry)
        };
        let Some(crawler) = crawler else { continue };
        if crawlers.iter().any(|other| other.name == crawler.name) {
            entry.reject(
                format!("the crawler `{}` is listed twice", crawler.name),
                "remove one, or give it another name",
            );
        }
        crawlers.push(crawler);
    }
    crawlers
}

fn preset(entry: Entry<'_>) -> Option<Crawler> {
    let name = entry.text()?.to_ascii_lowercase();
    let Some(preset) = PRESETS.iter().find(|preset| preset.name == name) else {
        return entry.error(
            format!("there is no preset for a crawler named `{name}`"),
            suggest(&name, PRESETS.iter().map(|preset| preset.name)),
        );
    };
    let owned = |texts: &[&str]| texts.iter().map(ToString::to_string).collect();
    let containing = |product| Glob::any_case(&format!("*{product}*"));
    Some(Crawler {
        name: name.into(),
        user_agents: preset.products.iter().map(containing).collect(),
        list_urls: owned(preset.list_urls),
        domains: owned(preset.domains),
        ..Crawler::default()
    })
}

fn custom(entry: Entry<'_>) -> Option<Crawler> {
    let fields = entry.fields(&schema::CRAWLER)?;
    if !fields.mentions("ranges") && !fields.mentions("reverse_dns") {
        entry.reject(
            "any client can send this crawler's User-Agent",
            "add `ranges` or `reverse_dns`, so that Weir can verify it",
        );
    }
    let ranges = fields.list("ranges");
    let is_url =
        |item: &Entry<'_>| !item.is_map() && item.text().is_some_and(|text| text.contains("://"));
    let (urls, others): (Vec<_>, Vec<_>) = ranges.into_iter().partition(is_url);
    let domains = fields.get("reverse_dns").map(|entry| entry.each(domain));
    Some(Crawler {
        name: fields.get("name")?.name()?.into(),
        user_agents: fields.get("user_agent")?.each(user_agent),
        addresses: addresses::read_items(others),
        list_urls: urls.into_iter().filter_map(list_url).collect(),
        domains: domains.unwrap_or_default(),
    })
}

fn user_agent(entry: Entry<'_>) -> Option<Glob> {
    let pattern = entry.text()?;
    if !pattern.contains(['*', '/']) {
        entry.warn(
            "this matches only a User-Agent that has nothing else in it",
            format!("write `\"*{pattern}*\"`"),
        );
    }
    Some(Glob::any_case(&pattern))
}

fn list_url(entry: Entry<'_>) -> Option<String> {
    entry.parse("the URL of a list", |url| {
        if !url.starts_with("https://") && !url.starts_with("http://") {
            return Err("write a URL that starts with `https://`, or `{ file: PATH }`");
        }
        parse_url(url).map(|_| url.to_owned())
    })
}

fn domain(entry: Entry<'_>) -> Option<String> {
    entry.parse("a domain", |text| {
        let domain = text
            .trim_start_matches("*.")
            .trim_matches('.')
            .to_ascii_lowercase();
        let is_label = |label: &str| {
            !label.is_empty()
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        // A PTR record that spells an address would confirm itself.
        let is_numeric = domain
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.');
        if !domain.contains('.') || is_numeric || !domain.split('.').all(is_label) {
            return Err("write the end of the crawler's host names, such as `crawl.example.com`");
        }
        if domain == "googleusercontent.com" || domain.ends_with(".googleusercontent.com") {
            return Err("any customer of Google Cloud has such a name; use the preset `google`");
        }
        Ok(domain)
    })
}

/// The files are inputs of the config, so a change to one causes a reload.
pub fn geo(file: &Fields<'_>) -> Geo {
    Geo(file.each("geo", |item| item.decoded_file(GeoFile::new)))
}
