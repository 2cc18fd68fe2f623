//! Applies `request_headers` and `response_headers`.

use std::sync::Arc;

use crate::policy::{Facts, HeaderEdit};
use crate::wire::Fields;

pub fn apply(edits: &[Arc<HeaderEdit>], facts: &Facts<'_>, fields: &mut Fields) {
    for edit in edits {
        if edit.removes {
            fields.remove(&[&edit.name]);
        }
        let value = edit
            .value
            .as_ref()
            .map(|value| facts.fill(value))
            .unwrap_or_default();
        if !value.trim_ascii().is_empty() {
            fields.add_spelled(&edit.name, value.trim_ascii());
        }
    }
}
