//! How commands reach a running gateway.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bytes::Bytes;
use clap::Args;
use http::Method;
use http::header::AUTHORIZATION;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::output::runtime;
use super::{Failure, File, Outcome, block_on, complain, print, print_json};
use crate::admin::json_types::Order;
use crate::config;
use crate::text::printable;
use crate::upstream::{Download, HttpCall};

/// The most that is read of an error's body, in bytes.
const MAX_PROBLEM: u64 = 64 << 10;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub file: File,
    /// Use this admin address instead of the one in the config. The token is then read from $WEIR_ADMIN_TOKEN
    #[arg(long, value_name = "URL")]
    admin: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub struct Gateway {
    url: String,
    token: Option<String>,
}

/// The admin token in the environment.
pub fn token() -> Option<String> {
    let token = std::env::var("WEIR_ADMIN_TOKEN").ok();
    token.filter(|token| !token.trim().is_empty())
}

/// A command with a query of those arguments that have a value.
pub fn query<'a>(
    command: &str,
    arguments: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> String {
    let given = arguments
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    format!("{command}?{}", query.extend_pairs(given).finish())
}

/// An address from the command line, as a URL with a scheme and with no final slash.
pub fn base_url(address: &str) -> String {
    let scheme = if address.contains("://") {
        ""
    } else {
        "http://"
    };
    format!("{scheme}{}", address.trim_end_matches('/'))
}

impl Options {
    /// The flags by which another command would reach the same gateway, each after a space.
    pub fn flags(&self) -> String {
        let admin = self
            .admin
            .as_ref()
            .map(|url| format!("--admin {}", crate::text::shell_word(url)));
        admin
            .or_else(|| self.file.flag())
            .map(|flag| format!(" {flag}"))
            .unwrap_or_default()
    }
    pub fn connect(&self) -> Result<Gateway, Failure> {
        let token = token();
        if let Some(url) = &self.admin {
            return Ok(Gateway {
                url: base_url(url),
                token,
            });
        }
        let hint = || {
            complain(
                "help: a running gateway keeps its last good config, and `--admin ADDR` reaches it",
            )
        };
        let path = self.file.path().inspect_err(|_| hint())?;
        let help = || {
            format!(
                "{} has no `admin`; add `admin: {{ listen: 127.0.0.1:9090 }}` and restart the gateway",
                path.display()
            )
        };
        let mut admin = config::load_admin(&path)
            .inspect_err(|_| hint())?
            .ok_or_else(help)?;
        if admin.listen.ip().is_unspecified() {
            admin.listen.set_ip(if admin.listen.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        Ok(Gateway {
            url: format!("http://{}", admin.listen),
            token: admin.token.or(token),
        })
    }

    /// Prints `response` as JSON with `--json`, and otherwise as the text that `render` makes.
    pub fn show<T: Serialize>(&self, response: &T, render: impl FnOnce(&T) -> String) -> Outcome {
        if self.json {
            print_json(response)
        } else {
            print(&render(response))
        }
    }
}

impl Gateway {
    pub fn why(&self, order: &Order) -> Result<crate::admin::json_types::Why, Failure> {
        let options = [
            ("limit", &order.limit),
            ("plan", &order.plan),
            ("units", &order.units),
        ];
        let named = order.names().into_iter().chain(options);
        let named = named.map(|(name, value)| (name, value.as_deref()));
        let keys = order.key.iter().map(|value| ("key", Some(value.as_str())));
        self.get(&query("why", named.chain(keys)))
    }

    pub fn get<T: DeserializeOwned>(&self, command: &str) -> Result<T, Failure> {
        self.call(Method::GET, command, Bytes::new())
    }

    pub fn post<T: DeserializeOwned>(&self, command: &str, order: &Order) -> Result<T, Failure> {
        self.call(
            Method::POST,
            command,
            serde_json::to_vec(order).unwrap_or_default().into(),
        )
    }

    fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        command: &str,
        body: Bytes,
    ) -> Result<T, Failure> {
        let (call, url) = (self.prepare(method, body)?, self.url_of(command));
        let response = block_on(call.to(&url))?.map_err(|cause| self.unreachable(&cause))?;
        if response.status != 200 {
            return Err(self.refusal(response.status, &response.body));
        }
        serde_json::from_slice(&response.body).map_err(|_| self.refusal(200, b""))
    }

    /// As [`Gateway::get`], for a response that is too large to hold in memory.
    pub fn stream(&self, command: &str) -> Result<Stream, Failure> {
        let (call, url) = (
            self.prepare(Method::GET, Bytes::new())?,
            self.url_of(command),
        );
        let runtime = runtime()?;
        let download = runtime
            .block_on(call.download(&url))
            .map_err(|cause| self.unreachable(&cause))?;
        let status = download.head.status;
        let stream = Stream {
            download,
            unread: Bytes::new(),
            runtime,
        };
        if status != 200 {
            let mut body = Vec::new();
            let _ = stream.take(MAX_PROBLEM).read_to_end(&mut body);
            return Err(self.refusal(status, &body));
        }
        Ok(stream)
    }

    fn prepare(&self, method: Method, body: Bytes) -> Result<HttpCall, Failure> {
        let mut call = HttpCall {
            method,
            max_response: 1 << 30,
            ..HttpCall::post_json(body, Duration::from_secs(60))
        };
        if let Some(token) = &self.token {
            let value = format!("Bearer {}", token.trim()).parse();
            let value = value.map_err(|_| "the admin token has a control character".to_owned())?;
            call.headers.push((AUTHORIZATION, value));
        }
        Ok(call)
    }

    fn url_of(&self, command: &str) -> String {
        format!("{}/v1/{command}", self.url)
    }

    fn unreachable(&self, cause: &str) -> String {
        format!("cannot reach the gateway at {}: {cause}", self.url)
    }

    /// The failure for a response that is not the one that was asked for.
    pub fn refusal(&self, status: u16, body: &[u8]) -> Failure {
        let problem: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        let hint = if status == 401 {
            "; set WEIR_ADMIN_TOKEN"
        } else {
            ""
        };
        Failure::Message(match problem["detail"].as_str() {
            Some(detail) => printable(detail) + hint,
            None => format!(
                "{} answered {status}, but not as Weir's admin listener does",
                self.url
            ),
        })
    }
}

/// The body of a response, which is received as it is read.
pub struct Stream {
    download: Download,
    unread: Bytes,
    runtime: tokio::runtime::Runtime,
}

impl Stream {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.download.head.header(name)
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            match self
                .runtime
                .block_on(self.download.next())
                .map_err(io::Error::other)?
            {
                Some(bytes) => self.unread = bytes,
                None => return Ok(0),
            }
        }
        let count = buffer.len().min(self.unread.len());
        buffer[..count].copy_from_slice(&self.unread.split_to(count));
        Ok(count)
    }
}
