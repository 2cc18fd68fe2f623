//! Makes the JSON Schema of the config file, for editors.

use serde_json::{Map, Value, json};

use super::schema::Shape::{self, Either, Fields, Flag, List, Named, Scalar, Word};
use super::schema::{FILE, Field, Section};

impl Section {
    fn json(&self) -> Value {
        let described = |field: &Field| {
            let mut schema = field.shape.json();
            schema["description"] = field.about.into();
            (field.name.to_owned(), schema)
        };
        let properties: Map<String, Value> = self.fields.iter().map(described).collect();
        let mut schema =
            json!({ "type": "object", "properties": properties, "additionalProperties": false });
        if !self.required.is_empty() {
            schema["required"] = self.required.into();
        }
        if let Some(prefix) = self.open_prefix() {
            schema["patternProperties"] =
                json!({ format!("^{}", regex::escape(prefix).replace("\\-", "-")): {} });
        }
        schema
    }
}

impl Shape {
    fn json(self) -> Value {
        let variable = json!({ "type": "string", "pattern": "\\$\\{" });
        match self {
            Scalar => json!({ "type": ["string", "number", "boolean"] }),
            Flag => json!({ "anyOf": [{ "type": "boolean" }, variable] }),
            // YAML 1.1 tools read `off` as a boolean.
            Word(words) if words.contains(&"off") => {
                json!({ "anyOf": [{ "enum": words }, { "const": false }, variable] })
            }
            Word(words) => json!({ "anyOf": [{ "enum": words }, variable] }),
            Fields(section) => section.json(),
            Named(value) => json!({ "type": "object", "additionalProperties": value.json() }),
            List(item) => {
                json!({ "anyOf": [item.json(), { "type": "array", "items": item.json() }] })
            }
            Either(one, other) => json!({ "anyOf": [one.json(), other.json()] }),
        }
    }
}

/// For editors. It checks names and shapes; `weir check` also checks values and how they fit
/// together.
pub fn json_schema() -> Value {
    let mut schema = json!({ "$schema": "http://json-schema.org/draft-07/schema#", "title": "Weir configuration" });
    if let (Some(schema), Value::Object(file)) = (schema.as_object_mut(), FILE.json()) {
        schema.extend(file);
    }
    schema
}
