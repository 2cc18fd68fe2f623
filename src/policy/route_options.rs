//! What is done with a route's requests once they are admitted.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderName;

use super::{Statuses, Template};

/// A route's settings, with those of its upstream and of the whole file worked in.
#[derive(Clone, Debug, Default)]
pub struct RouteOptions {
    /// The largest request body, in bytes.
    pub max_body: Option<u64>,
    pub buffer_body: bool,
    pub compress: bool,
    /// Whether the upstream's request is closed as soon as its client leaves, even if it holds a slot.
    pub cancel: bool,
    /// The edits of headers, in the order in which they apply.
    pub request_headers: Vec<Arc<HeaderEdit>>,
    pub response_headers: Vec<Arc<HeaderEdit>>,
    /// The route's own pages for browsers by status, the narrowest range first.
    pub pages: Vec<(RangeInclusive<u16>, Template)>,
    /// The headers that tell this route's upstream who has signed in. A client's own are removed.
    pub auth_headers: Vec<HeaderName>,
    /// The route's own timeouts, in place of the upstream's.
    pub response_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
}

/// One change to a message's headers.
#[derive(Debug)]
pub struct HeaderEdit {
    /// The header's name, as the config spells it.
    pub name: String,
    /// Whether the message's own lines of that name go.
    pub removes: bool,
    /// A line to add, unless it comes out empty.
    pub value: Option<Template>,
    /// The statuses of the responses that it is for, if the file names any.
    pub statuses: Option<Statuses>,
}

/// A response that a route gives with no upstream.
#[derive(Debug)]
pub enum Reply {
    Redirect {
        status: u16,
        to: Template,
    },
    Respond {
        status: u16,
        content_type: String,
        body: ReplyBody,
    },
    /// The caller's own limits and use.
    Usage,
}

#[derive(Debug)]
pub enum ReplyBody {
    Template(Template),
    /// A file's bytes.
    Fixed(Bytes),
}

impl Reply {
    pub fn status(&self) -> u16 {
        match self {
            Reply::Redirect { status, .. } | Reply::Respond { status, .. } => *status,
            Reply::Usage => 200,
        }
    }
}
