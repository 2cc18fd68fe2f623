//! Makes a model's server report its usage without the client noticing: edits the prompt on its way
//! out, and takes the extra event out of the stream that comes back.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::request::BodyEdit;
use crate::wire::Chunk;

/// An event that is longer than this is not the one with the usage, and is passed on as it comes.
const MAX_EVENT: usize = 16 * 1024;

/// Applies edits to a request's body, chunk by chunk.
pub struct BodyEditor {
    /// The edits that are not finished, in the order of their positions.
    edits: VecDeque<BodyEdit>,
    /// The offset of the next chunk in the body as the client sent it.
    offset: u64,
}

impl BodyEditor {
    pub fn new(edits: &[BodyEdit]) -> BodyEditor {
        BodyEditor {
            edits: edits.iter().cloned().collect(),
            offset: 0,
        }
    }

    /// The length that a body of `length` bytes will have. Ask before the first chunk.
    pub fn edited_length(&self, length: u64) -> u64 {
        let edit = |length, edit: &BodyEdit| {
            length + edit.text.len() as u64 - (edit.range.end - edit.range.start)
        };
        self.edits.iter().fold(length, edit)
    }

    pub fn edit(&mut self, Chunk { bytes, is_last }: Chunk) -> Chunk {
        let (start, end) = (self.offset, self.offset + bytes.len() as u64);
        self.offset = end;
        let index = |offset: u64| (offset.clamp(start, end) - start) as usize;
        let (mut edited, mut copied) = (Vec::new(), 0);
        while let Some(edit) = self.edits.front().filter(|edit| edit.range.start <= end) {
            edited.extend_from_slice(&bytes[copied..index(edit.range.start)]);
            copied = index(edit.range.end);
            if edit.range.end > end {
                break;
            }
            edited.extend_from_slice(edit.text.as_bytes());
            self.edits.pop_front();
        }
        if edited.is_empty() {
            return Chunk {
                bytes: bytes.slice(copied..),
                is_last,
            };
        }
        edited.extend_from_slice(&bytes[copied..]);
        Chunk {
            bytes: edited.into(),
            is_last,
        }
    }
}

/// Whether the body of an error says that the server does not take the option that Weir has added.
pub fn rejects_usage_option(body: &[u8]) -> bool {
    let names: [&[u8]; 2] = [b"stream_options", b"include_usage"];
    names
        .iter()
        .any(|name| memchr::memmem::find(body, name).is_some())
}

/// Drops the server-sent events that have usage and no choices. Clients that have not asked for them
/// read `choices[0]` of every event.
#[derive(Default)]
pub struct UsageEventFilter {
    /// The part of the current event that has been held back.
    event: BytesMut,
    /// Whether the current event was too long to hold back.
    is_passing: bool,
    /// Whether the current line has anything on it.
    is_line_begun: bool,
}

#[derive(Deserialize)]
struct CompletionChunk {
    usage: Option<IgnoredAny>,
    choices: Option<Vec<IgnoredAny>>,
    error: Option<IgnoredAny>,
}

impl UsageEventFilter {
    /// The bytes that can be sent on now. At the end of the stream that is all that is left.
    pub fn filter(&mut self, chunk: &[u8], is_last: bool) -> Bytes {
        let mut passed = BytesMut::with_capacity(chunk.len());
        for part in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.event.extend_from_slice(part);
            let is_blank = !self.is_line_begun && matches!(part, b"\n" | b"\r\n" | b"\r");
            let ends_line = part.ends_with(b"\n");
            self.is_line_begun = !ends_line && !is_blank;
            if is_blank && ends_line {
                self.end_event(&mut passed);
            } else if self.is_passing || self.event.len() > MAX_EVENT {
                self.is_passing = true;
                passed.extend_from_slice(&self.event.split());
            }
        }
        if is_last {
            self.end_event(&mut passed);
        }
        passed.freeze()
    }

    fn end_event(&mut self, passed: &mut BytesMut) {
        if std::mem::take(&mut self.is_passing) || !is_usage_event(&self.event) {
            passed.extend_from_slice(&self.event);
        }
        self.event.clear();
    }
}

fn is_usage_event(event: &[u8]) -> bool {
    // Most events have no `usage`, or a null one, and need not be parsed.
    if memchr::memmem::find(event, b"_tokens\"").is_none() {
        return false;
    }
    let lines = event.split(|byte| *byte == b'\n');
    let data: Vec<&[u8]> = lines
        .filter_map(|line| line.strip_prefix(b"data:"))
        .collect();
    serde_json::from_slice(&data.concat()).is_ok_and(|chunk: CompletionChunk| {
        chunk.usage.is_some()
            && chunk.error.is_none()
            && chunk.choices.unwrap_or_default().is_empty()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::PromptReader;

    #[test]
    fn a_prompt_is_edited_alike_wherever_it_is_split() {
        let asking = r#""stream_options":{"include_usage":true}"#;
        for (members, expected) in [
            (r#""stream":true"#, format!(r#""stream":true,{asking}"#)),
            (r#""stream":false"#, r#""stream":false"#.to_owned()),
            (
                r#""stream_options":null,"stream":1"#,
                format!(r#"{asking},"stream":1"#),
            ),
            (
                r#""stream_options":{},"stream":true"#,
                format!(r#"{asking},"stream":true"#),
            ),
            (
                r#""stream_options":{"include_usage":false},"stream":"true""#,
                format!(r#"{asking},"stream":"true""#),
            ),
            (
                r#""stream":true,"stream_options":{"a":[]}"#,
                r#""stream":true,"stream_options":{"a":[],"include_usage":true}"#.to_owned(),
            ),
            (
                r#""stream":true,"STREAM_options":{"include_usage":null}"#,
                format!(
                    r#""stream":true,"STREAM_options":{{"include_usage":true,"include_usage":true}},{asking}"#
                ),
            ),
            (
                r#""response_fields":["a","b"],"x":{"stream":true}"#,
                r#""response_fields":["a","b","model","stop","timings"],"x":{"stream":true}"#
                    .to_owned(),
            ),
        ] {
            let [body, expected] =
                [members, &expected].map(|members| format!("\u{feff}{{{members}}}\n"));
            let edits = PromptReader::read(body.as_bytes()).usage_edits(true);
            for size in 1..=body.len() {
                let mut editor = BodyEditor::new(&edits);
                assert_eq!(
                    editor.edited_length(body.len() as u64),
                    expected.len() as u64,
                    "{body}"
                );
                let chunks = body.as_bytes().chunks(size).map(Bytes::copy_from_slice);
                let edited: Vec<u8> = chunks
                    .flat_map(|chunk| editor.edit(Chunk::last(chunk)).bytes)
                    .collect();
                assert_eq!(String::from_utf8_lossy(&edited), expected);
            }
        }
    }

    #[test]
    fn only_an_event_with_usage_and_no_choices_is_dropped_wherever_the_stream_is_split() {
        let long = format!("data: {}\n\n", "x".repeat(2 * MAX_EVENT));
        let kept = [
            ": ping\n\n",
            "data: {\"choices\":[],\"prompt_filter_results\":[],\"usage\":null}\r\n\r\n",
            "data: {\"choices\":[{\"text\":\"a\"}],\"usage\":{\"prompt_tokens\":1}}\n\n",
            &long,
            "data: [DONE]",
        ];
        let dropped = "data: {\"choices\":[],\r\ndata: \"usage\":{\"prompt_tokens\":1}}\r\n\r\n";
        let stream = kept.join(dropped);
        for size in [1, 2, 3, 7, 100, stream.len()] {
            let mut filter = UsageEventFilter::default();
            let mut passed: Vec<u8> = stream
                .as_bytes()
                .chunks(size)
                .flat_map(|chunk| filter.filter(chunk, false))
                .collect();
            passed.extend(filter.filter(b"", true));
            assert!(passed == kept.concat().as_bytes(), "in chunks of {size}");
        }
    }
}
