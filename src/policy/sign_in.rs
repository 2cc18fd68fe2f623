//! The result of signing in by a route's `auth`.

use http::{HeaderName, HeaderValue};

/// What is known of a client that has signed in.
#[derive(Debug, Default)]
pub struct SignIn {
    /// The index of the `auth` entry in the policy.
    pub auth: usize,
    pub user: Option<String>,
    /// The headers that the upstream gets.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// The service's `Set-Cookie` values, which the client gets. They may renew its session.
    pub cookies: Vec<HeaderValue>,
}
