//! The tokens that a model's answer reports, in the terms of any of the APIs, whole or streamed.
//!
//! Counts in a stream are cumulative, so the largest of each is kept. Text that has come since the
//! last count of output is estimated, for an answer that reports none or is cut short.

use super::llm::BYTES_PER_TOKEN;
use crate::request::json::{self, Token};

const MAX_NAME: usize = 256;

#[derive(Default)]
pub(super) struct Report {
    counts: [Option<u64>; Count::Total as usize + 1],
    /// Estimated tokens since the last count of output, and the bytes of the string being read.
    uncounted: u64,
    text: u64,
    /// Whether the current event has counted the output, and so its own text.
    has_counted: bool,
    pub has_json: bool,
    /// The first that it names.
    pub model: Vec<u8>,
    has_model: bool,
}

#[derive(Clone, Copy)]
enum Count {
    /// With any that were cached.
    Prompt,
    /// Anthropic's leave those out, and OpenAI's have them. Each names its cache differently.
    Input,
    CacheRead,
    CacheWrite,
    Cached,
    Tools,
    Output,
    Thoughts,
    /// llama.cpp's, which a stream has even if usage was not asked for. They add up to the prompt.
    Evaluated,
    Reused,
    Total,
}

fn count_at(path: &[u8]) -> Option<Count> {
    // At its start, Anthropic's stream counts one token of output that is yet to come.
    if path == b"message.usage.output_tokens" {
        return None;
    }
    let wrappers: [&[u8]; 3] = [b"response.", b"message.", b"x_groq."];
    let path = wrappers
        .iter()
        .find_map(|wrapper| path.strip_prefix(*wrapper))
        .unwrap_or(path);
    Some(match path {
        b"usage.prompt_tokens" | b"usageMetadata.promptTokenCount" | b"prompt_eval_count" => {
            Count::Prompt
        }
        b"usage.input_tokens" => Count::Input,
        b"usage.cache_read_input_tokens" => Count::CacheRead,
        b"usage.cache_creation_input_tokens" => Count::CacheWrite,
        b"usage.prompt_tokens_details.cached_tokens"
        | b"usage.input_tokens_details.cached_tokens"
        | b"usageMetadata.cachedContentTokenCount" => Count::Cached,
        b"usageMetadata.toolUsePromptTokenCount" => Count::Tools,
        b"usage.completion_tokens"
        | b"usage.output_tokens"
        | b"usageMetadata.candidatesTokenCount"
        | b"timings.predicted_n"
        | b"eval_count" => Count::Output,
        b"timings.prompt_n" => Count::Evaluated,
        b"timings.cache_n" => Count::Reused,
        b"usageMetadata.thoughtsTokenCount" => Count::Thoughts,
        b"usage.total_tokens" | b"usageMetadata.totalTokenCount" => Count::Total,
        _ => return None,
    })
}

/// Whether a string here is the model's own writing.
fn is_output(path: &[u8]) -> bool {
    let in_choice = path
        .strip_prefix(b"choices.delta.")
        .or_else(|| path.strip_prefix(b"choices.message."));
    match in_choice {
        Some(rest) => matches!(
            rest,
            b"content"
                | b"reasoning"
                | b"reasoning_content"
                | b"refusal"
                | b"tool_calls.function.arguments"
        ),
        None => matches!(
            path,
            b"choices.text"
                | b"delta"
                | b"output.content.text"
                | b"delta.text"
                | b"delta.thinking"
                | b"delta.partial_json"
                | b"content.text"
                | b"candidates.content.parts.text"
                | b"message.content"
                | b"message.thinking"
                | b"response"
                | b"thinking"
        ),
    }
}

impl Report {
    pub fn note(&mut self, path: &[u8], token: Token<'_>) {
        let is_model = |has_model: bool| {
            !has_model
                && matches!(
                    path,
                    b"model" | b"response.model" | b"message.model" | b"modelVersion"
                )
        };
        match token {
            Token::Object if path.is_empty() => {
                self.uncounted = self.uncounted();
                self.has_counted = false;
                self.has_json = true;
            }
            Token::Object => {}
            Token::Text(text) if is_output(path) => self.text += text.len() as u64,
            Token::Text(text) if is_model(self.has_model) => self
                .model
                .extend(text.iter().take(MAX_NAME - self.model.len())),
            Token::Text(_) => {}
            Token::TextEnd => {
                self.has_model = !self.model.is_empty();
                self.uncounted += tokens_in(std::mem::take(&mut self.text));
            }
            Token::Word(word) => {
                if let Some(count) = count_at(path)
                    && let Some(number) = json::count(word)
                {
                    self.counts[count as usize] = self.counts[count as usize].max(Some(number));
                    self.has_counted |= matches!(count, Count::Output) && number > 0;
                }
            }
        }
    }

    pub fn has_counts(&self) -> bool {
        self.counts.iter().any(Option::is_some)
    }

    fn uncounted(&self) -> u64 {
        if self.has_counted {
            0
        } else {
            self.uncounted + tokens_in(self.text)
        }
    }

    fn get(&self, count: Count) -> u64 {
        self.counts[count as usize].unwrap_or(0)
    }

    /// `None` if it reports none.
    pub fn input(&self) -> Option<u64> {
        let apart =
            self.get(Count::Input) + self.get(Count::CacheRead) + self.get(Count::CacheWrite);
        let stated = match self.get(Count::Prompt) {
            0 => apart,
            prompt => prompt + self.get(Count::Tools),
        };
        // Some embeddings report only a total.
        let rest = self
            .get(Count::Total)
            .saturating_sub(self.get(Count::Output) + self.get(Count::Thoughts));
        let has_any = self.counts.iter().flatten().any(|count| *count > 0);
        let is_zero = has_any
            && (self.counts[Count::Prompt as usize].is_some()
                || self.counts[Count::Input as usize].is_some());
        [
            stated,
            rest,
            self.get(Count::Evaluated) + self.get(Count::Reused),
        ]
        .into_iter()
        .find(|input| *input > 0)
        .or(is_zero.then_some(0))
    }

    pub fn cached(&self) -> u64 {
        self.get(Count::Cached)
            .max(self.get(Count::CacheRead))
            .max(self.get(Count::Reused))
    }

    /// Some APIs count a model's reasoning only in the total.
    pub fn output(&self) -> u64 {
        let rest = self
            .get(Count::Total)
            .saturating_sub(self.input().unwrap_or(0));
        rest.max(self.get(Count::Output) + self.get(Count::Thoughts)) + self.uncounted()
    }
}

/// A stream has at least a token in each piece of text.
fn tokens_in(bytes: u64) -> u64 {
    (bytes / BYTES_PER_TOKEN).max(bytes.min(1))
}
