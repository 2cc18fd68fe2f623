//! YAML as a tree whose scalars keep their text and position. The only file that knows
//! `serde_yaml`.
//!
//! `serde_yaml` has no positions, but it lends plain scalars straight from the input, and the
//! address of such a slice is its position. It also turns `1.10` and `0x1F` into numbers, so a
//! second pass, guided by the shape that the first found, asks for every scalar as text.

use std::cell::Cell;
use std::fmt;

use foldhash::HashSet;
use serde::de::{DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, Visitor};

/// Caps on what aliases may expand to. A key file of 100,000 entries has under a million nodes.
const MAX_NODES: usize = 10_000_000;
const MAX_TEXT: usize = 256 << 20;
/// The scanner takes quadratic time in the depth of brackets, before the parser's own limit of 128
/// applies.
const MAX_BRACKETS: usize = 512;

/// A stretch of one of the reader's files, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub file: u32,
    pub start: u32,
    pub len: u32,
}

#[derive(Clone, Debug)]
pub struct Node {
    /// A scalar's own text. For anything else, or text that has escapes, the key that it belongs
    /// to.
    pub span: Span,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

/// Where, and what is wrong.
pub type Fault = (Span, String);

impl Node {
    pub fn as_str(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value {
            Some(text)
        } else {
            None
        }
    }
}

/// Parses one document and applies merge keys. Faults that leave the tree usable come with it.
pub fn parse(file: u32, text: &str) -> Result<(Node, Vec<Fault>), Fault> {
    let mut depth = 0_usize;
    for (at, byte) in text.bytes().enumerate() {
        depth = (depth + usize::from(b"[{".contains(&byte)))
            .saturating_sub(usize::from(b"]}".contains(&byte)));
        if depth > MAX_BRACKETS {
            return Err((
                Span {
                    file,
                    start: at as u32,
                    len: 1,
                },
                "brackets are nested too deeply".into(),
            ));
        }
    }
    let pass = |guide: Option<&Node>| {
        let state = Pass {
            text,
            nodes: Cell::new(0),
            bytes: Cell::new(0),
            lost_text: Cell::new(false),
        };
        let seed = Seed {
            pass: &state,
            guide,
            near: Span {
                file,
                start: 0,
                len: 0,
            },
        };
        let node = seed
            .deserialize(serde_yaml::Deserializer::from_str(text))
            .map_err(|error| fault(file, &error))?;
        Ok((node, state.lost_text.get()))
    };
    let mut root = match pass(None)? {
        (shape, true) => pass(Some(&shape))?.0,
        (root, false) => root,
    };
    let mut faults = Vec::new();
    merge(&mut root, &mut faults);
    Ok((root, faults))
}

fn fault(file: u32, error: &serde_yaml::Error) -> Fault {
    let start = error
        .location()
        .map_or(0, |location| location.index() as u32);
    let message = error.to_string();
    // The position is shown with the line, so the message need not repeat it.
    let message = match message.split_once(" at line ") {
        Some((what, rest)) => rest
            .split_once(", ")
            .map_or(what.to_owned(), |(_, context)| format!("{what}, {context}")),
        None if message.contains("more than one document") => {
            "the file has more than one document".to_owned()
        }
        None if message.contains("repetition limit") => "aliases expand too many times".to_owned(),
        None => message,
    };
    (
        Span {
            file,
            start,
            len: 1,
        },
        message,
    )
}

/// Applies `<<` and reports duplicate keys, throughout.
fn merge(node: &mut Node, faults: &mut Vec<Fault>) {
    match &mut node.value {
        Value::List(items) => items.iter_mut().for_each(|item| merge(item, faults)),
        Value::Map(pairs) => {
            pairs.iter_mut().for_each(|(_, value)| merge(value, faults));
            let mut seen = HashSet::default();
            for (key, _) in pairs.iter() {
                match key.as_str() {
                    None => faults.push((key.span, "a key must be plain text".into())),
                    Some(name) if !seen.insert(name) => {
                        faults.push((key.span, format!("`{name}` is given twice")))
                    }
                    Some(_) => {}
                }
            }
            let Some(at) = pairs.iter().position(|(key, _)| key.as_str() == Some("<<")) else {
                return;
            };
            let mut seen: HashSet<String> = seen.into_iter().map(str::to_owned).collect();
            let (key, merged) = pairs.remove(at);
            for source in if let Value::List(sources) = merged.value {
                sources
            } else {
                vec![merged]
            } {
                let Value::Map(more) = source.value else {
                    faults.push((key.span, "`<<` takes a map or a list of maps".into()));
                    continue;
                };
                pairs.extend(
                    more.into_iter()
                        .filter(|(key, _)| key.as_str().is_some_and(|k| seen.insert(k.into()))),
                );
            }
        }
        Value::Null | Value::Text(_) => {}
    }
}

struct Pass<'t> {
    text: &'t str,
    nodes: Cell<usize>,
    bytes: Cell<usize>,
    /// Whether a scalar came as a number or a boolean.
    lost_text: Cell<bool>,
}

#[derive(Clone, Copy)]
struct Seed<'a> {
    pass: &'a Pass<'a>,
    /// This node, as the first pass saw it.
    guide: Option<&'a Node>,
    near: Span,
}

impl Seed<'_> {
    fn node<E: Error>(self, span: Span, value: Value) -> Result<Node, E> {
        let Pass { nodes, bytes, .. } = self.pass;
        nodes.set(nodes.get() + 1);
        bytes.set(
            bytes.get()
                + if let Value::Text(text) = &value {
                    text.len()
                } else {
                    0
                },
        );
        if nodes.get() > MAX_NODES || bytes.get() > MAX_TEXT {
            return Err(E::custom(
                "the file, with its aliases expanded, is too large",
            ));
        }
        Ok(Node { span, value })
    }

    fn typed<E: Error>(self) -> Result<Node, E> {
        self.pass.lost_text.set(true);
        self.node(self.near, Value::Text(String::new()))
    }
}

impl<'de> DeserializeSeed<'de> for Seed<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        match self.guide {
            Some(Node {
                value: Value::Text(_),
                ..
            }) => deserializer.deserialize_str(self),
            _ => deserializer.deserialize_any(self),
        }
    }
}

macro_rules! typed_scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E: Error>(self, _: $type) -> Result<Node, E> {
            self.typed()
        }
    )*};
}

impl<'de> Visitor<'de> for Seed<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list or a map")
    }

    typed_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E: Error>(self) -> Result<Node, E> {
        self.node(self.near, Value::Null)
    }

    fn visit_none<E: Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Node, E> {
        let start = (text.as_ptr() as usize).wrapping_sub(self.pass.text.as_ptr() as usize);
        let lent = Span {
            start: start as u32,
            len: text.len() as u32,
            ..self.near
        };
        self.node(
            if start < self.pass.text.len() {
                lent
            } else {
                self.near
            },
            Value::Text(text.to_owned()),
        )
    }

    fn visit_enum<A: EnumAccess<'de>>(self, _: A) -> Result<Node, A::Error> {
        Err(A::Error::custom(
            "a value that starts with `!` needs quotes",
        ))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let guides = if let Some(Node {
            value: Value::List(items),
            ..
        }) = self.guide
        {
            &items[..]
        } else {
            &[]
        };
        let mut items = Vec::new();
        while let Some(mut item) = access.next_element_seed(Seed {
            guide: guides.get(items.len()),
            ..self
        })? {
            if let Value::Map(pairs) = &item.value {
                item.span = pairs.first().map_or(item.span, |(key, _)| key.span);
            }
            items.push(item);
        }
        self.node(self.near, Value::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let guides = if let Some(Node {
            value: Value::Map(pairs),
            ..
        }) = self.guide
        {
            &pairs[..]
        } else {
            &[]
        };
        let mut pairs = Vec::new();
        while let Some(key) = access.next_key_seed(Seed {
            guide: guides.get(pairs.len()).map(|g| &g.0),
            ..self
        })? {
            let guide = guides.get(pairs.len()).map(|guide| &guide.1);
            let value = access.next_value_seed(Seed {
                guide,
                near: key.span,
                ..self
            })?;
            pairs.push((key, value));
        }
        self.node(self.near, Value::Map(pairs))
    }
}
