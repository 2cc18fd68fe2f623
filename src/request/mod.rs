//! Facts about one request: its client, its cleaned path, and the fields in its head and body.
//! Pure.

mod body;
mod body_scanner;
mod client_ip;
mod error;
mod field_scanner;
mod field_search;
mod field_source;
pub mod forwarded_header;
pub mod graphql;
mod graphql_scanner;
mod head;
pub mod json;
mod json_path;
mod llm_model_name;
mod llm_prompt;
mod llm_usage_option;
pub mod method_override;
mod multipart;
mod multipart_filter;
mod name_folding;
mod path;
mod private_address;
mod raw_path;
mod urlencoded;

use std::net::IpAddr;

pub use body::{Body, MAX_BODY};
pub use body_scanner::BodyScanner;
pub use client_ip::{
    AddressSet, ClientIp, Via, X_FORWARDED_PROTO, carried, forwarded_for, mask, parse_address,
    parse_network, stated_scheme,
};
pub use error::Invalid;
pub use field_scanner::ValueTest;
pub use field_source::{Source, basic_credentials, cookies};
pub use head::{Head, Scheme, connection_options, items_of, list_items};
pub use llm_model_name::model_spellings;
pub use llm_prompt::{Extra, Prompt, PromptReader};
pub use llm_usage_option::BodyEdit;
pub use name_folding::{Fold, as_latin, fold};
pub use path::{CleanPath, Dots, Target, clean_segment, split_absolute};
pub use private_address::is_private;
pub use raw_path::RawPath;
pub use urlencoded::{Values, query_pairs};

/// Everything that a decision may look at.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub head: Head<'a>,
    /// The client's address, with proxies seen through.
    pub ip: IpAddr,
    pub target: &'a Target,
    /// Present once the body has been read for a decision.
    pub body: Option<&'a Body>,
}

impl<'a> Request<'a> {
    /// As a backend that obeys an override sees it.
    pub fn with_method(&self, method: &'a str) -> Request<'a> {
        Request {
            head: Head {
                method,
                ..self.head
            },
            ..*self
        }
    }

    pub fn without_query(&self) -> Request<'a> {
        Request {
            head: Head {
                target: self.head.path(),
                ..self.head
            },
            ..*self
        }
    }
}
