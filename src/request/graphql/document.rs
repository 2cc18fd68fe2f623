//! Walks a GraphQL document, through its fragments, for the calls of one field.

use std::collections::BTreeSet;
use std::fmt;

use graphql_parser::query::{self, Definition, OperationDefinition, Selection};

use crate::request::Invalid;

/// The deepest nesting of selections and fragments. The parser has a cap of its own on all brackets.
const MAX_DEPTH: usize = 32;
const MAX_FRAGMENTS: usize = 100;

/// The most selections. Those of a fragment count each time that it is used.
const MAX_SELECTIONS: usize = 10_000;

type Selections<'a> = query::SelectionSet<'a, &'a str>;
type Variables<'a> = [query::VariableDefinition<'a, &'a str>];
type Value<'a> = query::Value<'a, &'a str>;

/// `graphql.FIELD.ARG[.KEY]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Argument {
    pub field: String,
    /// The argument's name, and then any keys inside it.
    pub path: Vec<String>,
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "graphql.{}.{}", self.field, self.path.join("."))
    }
}

pub struct Document<'a>(query::Document<'a, &'a str>);

/// What a document does with the field.
#[derive(Default)]
pub struct Survey {
    /// Whether any operation calls it, be that one that is not to be run.
    pub has_field: bool,
    pub calls: Vec<Found>,
    pub other_fields: BTreeSet<Selected>,
}

/// A field, as a document asks for it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Selected {
    /// What its result is called in the response: its alias, or else its name.
    pub key: String,
    pub name: String,
}

/// One call.
pub struct Found {
    pub alias: Option<String>,
    pub passed: Vec<Passed>,
}

/// Where an argument's value is.
pub enum Passed {
    Literal(String),
    /// The variable's name, and then any keys inside it.
    Variable(Vec<String>),
}

struct Walk<'w, 'a> {
    document: &'w Document<'a>,
    argument: &'w Argument,
    /// Those of the operation that is being walked, and whether it is to be run.
    variables: &'w Variables<'a>,
    is_chosen: bool,
    selections: usize,
    survey: Survey,
}

fn too_much(what: &str) -> Invalid {
    Invalid::new(400, format!("the GraphQL document has {what}"))
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Result<Document<'a>, Invalid> {
        // The parser's own words could quote a password.
        let parsed = query::parse_query(text).map_err(|_| {
            Invalid::new(
                400,
                "the GraphQL document is malformed, or nested too deeply",
            )
        })?;
        let fragments = parsed
            .definitions
            .iter()
            .filter(|definition| matches!(definition, Definition::Fragment(_)));
        if fragments.count() > MAX_FRAGMENTS {
            return Err(too_much("over 100 fragments"));
        }
        Ok(Document(parsed))
    }

    /// `names` choose among the operations. If none of them does, all count.
    pub fn survey(&self, argument: &Argument, names: &[String]) -> Result<Survey, Invalid> {
        let is_named =
            |name: Option<&str>| names.iter().any(|wanted| Some(wanted.as_str()) == name);
        let has_choice = self.operations().any(|(name, ..)| is_named(name));
        let mut walk = Walk {
            document: self,
            argument,
            variables: &[],
            is_chosen: true,
            selections: 0,
            survey: Survey::default(),
        };
        for (name, variables, selections) in self.operations() {
            walk.variables = variables;
            walk.is_chosen = !has_choice || is_named(name);
            walk.visit(selections, 0)?;
        }
        Ok(walk.survey)
    }

    fn operations(
        &self,
    ) -> impl Iterator<Item = (Option<&'a str>, &Variables<'a>, &Selections<'a>)> {
        use OperationDefinition::{Mutation, Query, SelectionSet, Subscription};
        self.0
            .definitions
            .iter()
            .filter_map(|definition| match definition {
                Definition::Fragment(_) => None,
                Definition::Operation(SelectionSet(bare)) => Some((None, &[][..], bare)),
                Definition::Operation(Query(one)) => {
                    Some((one.name, &one.variable_definitions[..], &one.selection_set))
                }
                Definition::Operation(Mutation(one)) => {
                    Some((one.name, &one.variable_definitions[..], &one.selection_set))
                }
                Definition::Operation(Subscription(one)) => {
                    Some((one.name, &one.variable_definitions[..], &one.selection_set))
                }
            })
    }

    fn fragments(&self, name: &str) -> impl Iterator<Item = &Selections<'a>> {
        self.0
            .definitions
            .iter()
            .filter_map(move |definition| match definition {
                Definition::Fragment(fragment) if fragment.name == name => {
                    Some(&fragment.selection_set)
                }
                _ => None,
            })
    }
}

impl<'w, 'a> Walk<'w, 'a> {
    fn visit(&mut self, selections: &'w Selections<'a>, depth: usize) -> Result<(), Invalid> {
        self.selections += selections.items.len();
        if depth > MAX_DEPTH || self.selections > MAX_SELECTIONS {
            return Err(too_much("over 32 levels, or over 10,000 selections"));
        }
        for selection in &selections.items {
            match selection {
                Selection::Field(field) => {
                    self.note(field)?;
                    self.visit(&field.selection_set, depth + 1)?;
                }
                Selection::InlineFragment(fragment) => {
                    self.visit(&fragment.selection_set, depth + 1)?
                }
                Selection::FragmentSpread(spread) => {
                    for fragment in self.document.fragments(spread.fragment_name) {
                        self.visit(fragment, depth + 1)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// A field of that name with no arguments, as in `viewer { login }`, is no call.
    fn note(&mut self, field: &query::Field<'a, &'a str>) -> Result<(), Invalid> {
        let alias = field
            .alias
            .filter(|alias| *alias != field.name)
            .map(str::to_owned);
        if field.name != self.argument.field || field.arguments.is_empty() {
            self.survey.other_fields.insert(Selected {
                key: field.alias.unwrap_or(field.name).to_owned(),
                name: field.name.to_owned(),
            });
            return Ok(());
        }
        self.survey.has_field = true;
        // Two are enough to refuse the request.
        if !self.is_chosen || self.survey.calls.len() > 1 {
            return Ok(());
        }
        let mut passed = Vec::new();
        if let [name, keys @ ..] = &self.argument.path[..] {
            for (_, value) in field
                .arguments
                .iter()
                .filter(|(given, _)| given == name)
                .take(3)
            {
                self.resolve(value, keys, self.variables, &mut passed)?;
            }
        }
        self.survey.calls.push(Found { alias, passed });
        Ok(())
    }

    /// A variable's default counts beside its value, since a server may not look where that is.
    fn resolve(
        &self,
        value: &Value<'a>,
        keys: &[String],
        variables: &Variables<'a>,
        passed: &mut Vec<Passed>,
    ) -> Result<(), Invalid> {
        match (value, keys) {
            (Value::Variable(name), _) => {
                passed.push(Passed::Variable([&[(*name).to_owned()], keys].concat()));
                let declared = variables.iter().filter(|variable| variable.name == *name);
                for default in declared.filter_map(|variable| variable.default_value.as_ref()) {
                    self.resolve(default, keys, &[], passed)?;
                }
            }
            (Value::Object(members), [key, rest @ ..]) => {
                if let Some(member) = members.get(key.as_str()) {
                    self.resolve(member, rest, variables, passed)?;
                }
            }
            (Value::Null, _) => {}
            (Value::String(text), []) => passed.push(Passed::Literal(text.clone())),
            (Value::Int(_) | Value::Float(_) | Value::Enum(_), []) => {
                passed.push(Passed::Literal(value.to_string()))
            }
            _ => {
                return Err(Invalid::new(
                    400,
                    format!("{} must be a string or a number", self.argument),
                ));
            }
        }
        Ok(())
    }
}
