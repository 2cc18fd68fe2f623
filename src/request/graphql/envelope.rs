//! The places where a GraphQL request has its documents and variables: the query, a form, a JSON
//! object or a batch of them, a multipart `operations` field, or the bare body.

use serde_json::Value;
use serde_json::value::RawValue;

use crate::request::body::malformed;
use crate::request::field_search;
use crate::request::field_search::FieldQuery;
use crate::request::graphql_scanner::EscapedMention;
use crate::request::method_override::Syntax;
use crate::request::{Invalid, Request, fold};

/// The first is made of the query's and the form's fields. Some servers merge it with the others.
pub struct Envelopes(Vec<Envelope>);

#[derive(Default)]
struct Envelope {
    documents: Vec<String>,
    operation_names: Vec<String>,
    /// Each is JSON.
    variables: Vec<String>,
    is_persisted: bool,
}

impl Envelopes {
    /// `field` tells a bare document from a body that is none.
    pub fn gather(request: &Request<'_>, field: &str) -> Result<Envelopes, Invalid> {
        let texts = |name: &str| -> Vec<String> {
            let values = field_search::in_forms(
                &FieldQuery::strictly(&name, &[fold(name.as_bytes())]),
                request,
            );
            values
                .unwrap_or_default()
                .iter()
                .map(|value| String::from_utf8_lossy(value).into_owned())
                .collect()
        };
        // A second spelling of `query`, as a list, must not hide the first.
        field_search::in_forms(
            &FieldQuery::strictly(&"`query`", &["query".to_owned()]),
            request,
        )?;
        let mut all = vec![Envelope {
            documents: texts("query"),
            operation_names: texts("operationName"),
            variables: texts("variables"),
            is_persisted: is_persisted(&texts("extensions").concat()),
        }];
        for operations in texts("operations") {
            all.extend(in_json(operations.as_bytes())?);
        }
        let Some(body) = request.body.filter(|body| body.parts.is_empty()) else {
            return Ok(Envelopes(all));
        };
        let is_form =
            Syntax::of(request.head.headers)[..] == [Syntax::Form] && !all[0].documents.is_empty();
        match in_json(&body.bytes) {
            Ok(envelopes) => all.extend(envelopes),
            Err(_) if is_form || !EscapedMention::is_in(field, &body.bytes) => {}
            Err(_) => all[0]
                .documents
                .push(String::from_utf8_lossy(&body.bytes).into_owned()),
        }
        Ok(Envelopes(all))
    }

    /// The documents, each with the index of its envelope.
    pub fn documents(&self) -> impl Iterator<Item = (usize, &str)> {
        let all = self.0.iter().enumerate();
        all.flat_map(|(index, envelope)| {
            envelope
                .documents
                .iter()
                .map(move |text| (index, text.as_str()))
        })
    }

    /// The envelopes from which a server may complete the one at `index`.
    fn around(&self, index: usize) -> impl Iterator<Item = &Envelope> {
        let all = self.0.iter().enumerate();
        all.filter(move |(other, _)| index == 0 || *other == 0 || *other == index)
            .map(|(_, envelope)| envelope)
    }

    pub fn operation_names(&self, index: usize) -> Vec<String> {
        self.around(index)
            .flat_map(|envelope| envelope.operation_names.clone())
            .collect()
    }

    pub fn is_persisted(&self, index: usize) -> bool {
        self.around(index).any(|envelope| envelope.is_persisted)
    }

    /// The values at `path` among the variables.
    pub fn variable(
        &self,
        index: usize,
        path: &[String],
        request: &Request<'_>,
    ) -> Result<Vec<Vec<u8>>, Invalid> {
        let folded: Vec<String> = path.iter().map(|name| fold(name.as_bytes())).collect();
        let mut values = Vec::new();
        for json in self.around(index).flat_map(|envelope| &envelope.variables) {
            values.extend(field_search::in_json(
                &FieldQuery::strictly(&"a variable", &folded),
                json.as_bytes(),
            )?);
        }
        // Rails also takes `variables[name]`.
        let nested = [&["variables".to_owned()], &folded[..]].concat();
        values.extend(field_search::in_forms(
            &FieldQuery::strictly(&"a variable", &nested),
            request,
        )?);
        Ok(values
            .into_iter()
            .map(std::borrow::Cow::into_owned)
            .collect())
    }
}

fn in_json(text: &[u8]) -> Result<Vec<Envelope>, Invalid> {
    let text = field_search::without_mark(text);
    let whole: &RawValue = serde_json::from_slice(text).map_err(|_| malformed("JSON"))?;
    let items = serde_json::from_str::<Vec<&RawValue>>(whole.get()).unwrap_or_else(|_| vec![whole]);
    items
        .into_iter()
        .map(|item| envelope(item.get().as_bytes()))
        .collect()
}

fn envelope(json: &[u8]) -> Result<Envelope, Invalid> {
    // Variables may be JSON inside a string.
    let texts = |name: &str| -> Result<Vec<String>, Invalid> {
        let text = |raw: &RawValue| match serde_json::from_str(raw.get()) {
            Ok(Value::Null) => None,
            Ok(Value::String(text)) => Some(text),
            _ => Some(raw.get().to_owned()),
        };
        let members = field_search::members(json, &[name.to_owned()])?;
        Ok(members.into_iter().filter_map(text).collect())
    };
    let extensions = texts("extensions")?.concat();
    Ok(Envelope {
        documents: texts("query")?,
        operation_names: texts("operationname")?,
        variables: texts("variables")?,
        is_persisted: is_persisted(&extensions),
    })
}

fn is_persisted(extensions: &str) -> bool {
    field_search::members(extensions.as_bytes(), &["persistedquery".to_owned()])
        .map_or(true, |found| !found.is_empty())
}
