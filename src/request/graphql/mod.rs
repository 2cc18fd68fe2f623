//! Finds the call of one field in a GraphQL request, and what is passed to it.
//!
//! `envelope` gathers documents and variables from every place where a server may look, and
//! `document` finds the calls. A request that does not mention the field is not parsed at all.

mod document;
mod envelope;

pub use document::Argument;

use super::graphql_scanner::EscapedMention;
use super::{Invalid, Request};
use document::{Document, Passed, Selected};
use envelope::Envelopes;

/// The one call that a request makes of a field.
pub struct Call {
    /// Every value that a server could take for the argument.
    pub values: Vec<Vec<u8>>,
    /// The name that its result has in the response, if that is not the field's.
    alias: Option<String>,
    /// All the request's other fields.
    others: Vec<Selected>,
}

impl Call {
    /// Whether another field is given `name` as its alias.
    pub fn is_alias_of_other_field(&self, name: &str) -> bool {
        self.others
            .iter()
            .any(|other| other.key == name && other.name != name)
    }

    /// A path of the schema's names, as the response has it. `field` is the one that is called. Aliases
    /// reach nothing outside `data`.
    pub fn in_response(&self, field: &str, path: &str) -> String {
        let mut names: Vec<&str> = path.split('.').collect();
        if let ["data", fields @ ..] = &mut names[..] {
            let called = fields.iter().position(|name| *name == field);
            for (position, name) in fields.iter_mut().enumerate() {
                let alias = if Some(position) == called {
                    self.alias.as_deref()
                } else {
                    self.alias_of(name)
                };
                *name = alias.unwrap_or(name);
            }
        }
        names.join(".")
    }

    /// The alias under which the response has the field `name`, if nothing else can stand there.
    fn alias_of(&self, name: &str) -> Option<&str> {
        let mut keys = self
            .others
            .iter()
            .filter(|other| other.name == name)
            .map(|other| &other.key);
        let key = keys.next().filter(|key| *key != name)?;
        let is_shared = self
            .others
            .iter()
            .any(|other| other.key == *key && other.name != name);
        (!is_shared && keys.all(|other| other == key)).then_some(key)
    }
}

impl Argument {
    /// `None` if the request does not call the field.
    pub fn find(&self, request: &Request<'_>) -> Result<Option<Call>, Invalid> {
        let field = &self.field;
        let body = request.body.map_or(&[][..], |body| &body.bytes);
        if !EscapedMention::is_in(field, request.head.query())
            && !EscapedMention::is_in(field, body)
        {
            return Ok(None);
        }
        let envelopes = Envelopes::gather(request, field)?;
        let texts: Vec<(usize, &str)> = envelopes.documents().collect();
        if !texts
            .iter()
            .any(|(_, text)| EscapedMention::is_in(field, text.as_bytes()))
        {
            return Ok(None);
        }

        let mut calls = Vec::new();
        let mut others = Vec::new();
        for (envelope, text) in &texts {
            let survey =
                Document::parse(text)?.survey(self, &envelopes.operation_names(*envelope))?;
            // The server would run it again for its digest alone, and Weir could not tell.
            if survey.has_field && envelopes.is_persisted(*envelope) {
                return Err(Invalid::new(
                    400,
                    "a GraphQL login cannot be a persisted query",
                ));
            }
            calls.extend(survey.calls.into_iter().map(|call| (*envelope, call)));
            others.extend(survey.other_fields);
        }
        let Some((envelope, call)) = calls.pop() else {
            return Ok(None);
        };
        if !calls.is_empty() {
            return Err(Invalid::new(
                400,
                format!("the request calls `{field}` more than once"),
            ));
        }
        // Another operation's result could then stand under the same name.
        if call.alias.is_some() && texts.len() > 1 {
            return Err(Invalid::new(
                400,
                format!("`{field}` cannot have an alias in a batch"),
            ));
        }
        if request.body.is_some_and(super::Body::is_partial) {
            return Err(Invalid::new(
                400,
                "a GraphQL request that logs in must be under 64 KiB",
            ));
        }

        let mut values = Vec::new();
        for passed in call.passed {
            match passed {
                Passed::Literal(text) => values.push(text.into_bytes()),
                Passed::Variable(path) => {
                    values.extend(envelopes.variable(envelope, &path, request)?)
                }
            }
        }
        Ok(Some(Call {
            values,
            alias: call.alias,
            others,
        }))
    }
}
