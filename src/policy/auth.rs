//! The entries of `auth`: ways in which a client signs in before a route serves it.

use bytes::Bytes;
use foldhash::HashMap;
use http::{HeaderName, HeaderValue};

use super::{Login, PasswordHash};

#[derive(Debug)]
pub struct Auth {
    pub name: String,
    pub kind: AuthKind,
}

#[derive(Debug)]
pub enum AuthKind {
    Basic(Box<BasicAuth>),
    Forward(ForwardAuth),
}

/// Basic authentication against an `htpasswd` file.
#[derive(Debug)]
pub struct BasicAuth {
    pub users: HashMap<String, PasswordHash>,
    /// Has the budgets that wrong passwords draw on.
    pub login: Login,
}

/// A service that is asked about each request.
#[derive(Clone, Debug)]
pub struct ForwardAuth {
    pub url: String,
    /// The headers of the service's response that go to the upstream.
    pub copy_headers: Vec<HeaderName>,
    /// The first of these that the response has names the user.
    pub user_headers: Vec<HeaderName>,
    /// Where a browser is sent after a 401, for a service that does not redirect by itself. The page's own
    /// URL is appended.
    pub sign_in_url: Option<&'static str>,
}

/// The response to a client that has not signed in.
#[derive(Debug, PartialEq, Eq)]
pub struct AuthResponse {
    pub status: u16,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// If it is empty, an error gets Weir's own body.
    pub body: Bytes,
}
