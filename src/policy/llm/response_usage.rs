//! Follows a model's response, whole or streamed, and works out the tokens that it has used.
//!
//! A response is a series of events: the JSON objects of a stream, the items of a list, or one
//! object. Their counts are cumulative, with three exceptions:
//!
//! - llama.cpp reports each of several completions by itself, so those are added up.
//! - In a whole response with several choices, llama.cpp counts only the first.
//! - Anthropic lists compactions and calls to other models in `usage.iterations`, and leaves them
//!   out of the counts beside it.
//!
//! Text that has come since the last count of output is estimated from its size.

use super::BYTES_PER_TOKEN;
use super::token_counts::{Count, Counts};
use crate::policy::Tokens;
use crate::request::json::{self, Token};

/// The longest string that is kept, in bytes.
const MAX_NAME: usize = 256;
/// The most models whose iterations are kept apart. Any others count as the last.
const MAX_MODELS: usize = 8;

#[derive(Clone, Default)]
pub(super) struct Report {
    /// The latest counts of the completion that is under way.
    counts: Counts,
    /// The sum of the completions that have been reported by themselves, and the largest input
    /// among them.
    finished: Tokens,
    largest_input: u64,
    event: Event,
    /// The iterations of the latest event that listed any.
    iterations: Iterations,
    /// The estimated tokens of the text that has come since the last count of output.
    uncounted: u64,
    /// The length and the first bytes of the string that is being read.
    string_length: u64,
    string: Vec<u8>,
    /// Set if some choices were left out of the counts, and their length is a guess.
    has_guessed: bool,
    /// The number of choices that were left out of the counts.
    pub uncounted_choices: u64,
    /// The last model that the response names.
    pub model: Vec<u8>,
    pub has_json: bool,
    pub has_error: bool,
    pub has_reasoning: bool,
    /// Set if Ollama has only loaded or unloaded a model. It reports no counts for that.
    pub has_only_loaded: bool,
}

/// What is known of the event that is being read.
#[derive(Clone, Default)]
struct Event {
    counts: Counts,
    /// Whether it ends one of llama.cpp's completions.
    is_stop: bool,
    /// The choice that is being read, the first one, and the sums of the others.
    choice: Choice,
    first_choice: Option<Choice>,
    other_choices: u64,
    other_choices_at_limit: u64,
    other_choices_bytes: u64,
    iteration: Iteration,
    iterations: Iterations,
}

#[derive(Clone, Copy, Default)]
struct Choice {
    bytes: u64,
    /// Whether it ended because it reached the request's maximum of tokens.
    is_at_limit: bool,
}

#[derive(Clone, Default)]
struct Iteration {
    counts: Counts,
    model: Vec<u8>,
    is_message: bool,
}

#[derive(Clone, Default)]
struct Iterations {
    /// An empty name stands for the response's own model.
    by_model: Vec<(Vec<u8>, Tokens)>,
    /// Whether they include the messages that the counts beside them are the sum of.
    has_messages: bool,
}

/// The tokens that a response has used.
pub(super) struct Usage {
    /// The tokens that the response's own model has used.
    pub tokens: Tokens,
    pub has_input: bool,
    pub has_output: bool,
    /// Whether some of the output is estimated.
    pub is_guessed: bool,
    /// The tokens of iterations, by the model that ran them.
    pub iterations: Vec<(Vec<u8>, Tokens)>,
}

/// Whether a string at `path` is the model's own writing.
fn is_output(path: &[u8]) -> bool {
    let in_choice = path
        .strip_prefix(b"choices.delta.")
        .or_else(|| path.strip_prefix(b"choices.message."));
    match in_choice {
        Some(member) => matches!(
            member,
            b"content"
                | b"reasoning"
                | b"reasoning_content"
                | b"refusal"
                | b"tool_calls.function.arguments"
                | b"function_call.arguments"
        ),
        None => matches!(
            path,
            b"choices.text"
                | b"delta"
                | b"output.content.text"
                | b"delta.text"
                | b"delta.thinking"
                | b"delta.partial_json"
                | b"delta.arguments"
                | b"content"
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
    /// Takes one token of the response. `max_output` is the request's own maximum, if it has one.
    pub fn note(&mut self, path: &[u8], token: Token<'_>, max_output: Option<u64>) {
        match token {
            Token::Object => {
                self.has_json = true;
                self.has_error |= matches!(path, b"error" | b"response.error");
            }
            Token::ObjectEnd { .. } => match path {
                b"" => self.end_event(max_output),
                b"choices" => self.event.end_choice(),
                b"usage.iterations" => self.event.end_iteration(),
                _ => {}
            },
            Token::Text(part) => {
                self.string_length += part.len() as u64;
                let room = MAX_NAME - self.string.len();
                self.string.extend(part.iter().take(room));
            }
            Token::TextEnd => self.end_string(path),
            Token::Word(word) => self.note_word(path, word),
        }
    }

    fn end_string(&mut self, path: &[u8]) {
        let length = std::mem::take(&mut self.string_length);
        let text = &self.string[..];
        match path {
            _ if length == 0 => {}
            b"model" | b"response.model" | b"message.model" | b"interaction.model"
            | b"modelVersion" => {
                text.clone_into(&mut self.model);
            }
            b"error" => self.has_error = true,
            b"done_reason" => self.has_only_loaded = matches!(text, b"load" | b"unload"),
            b"type" | b"object" => {
                self.has_error |= text.ends_with(b"error");
                self.event.is_stop |= text == b"response";
            }
            b"choices.finish_reason" => self.event.choice.is_at_limit = text == b"length",
            b"usage.iterations.model" => text.clone_into(&mut self.event.iteration.model),
            b"usage.iterations.type" => {
                self.event.iteration.is_message = matches!(text, b"message" | b"fallback_message");
            }
            _ if is_output(path) => {
                self.event.choice.bytes += length;
                self.uncounted += tokens_in(length);
            }
            _ => {}
        }
        self.string.clear();
    }

    fn note_word(&mut self, path: &[u8], word: &[u8]) {
        let event = &mut self.event;
        let (counts, count) = match path.strip_prefix(b"usage.iterations.") {
            Some(member) => (&mut event.iteration.counts, Count::in_usage(member)),
            None => (&mut event.counts, Count::at(path)),
        };
        if let Some(count) = count
            && let Some(number) = json::count(word)
        {
            counts.set(count, number);
        } else if path == b"stop" {
            event.is_stop = word == b"true";
        } else if path == b"predictions.embeddings.statistics.token_count" {
            // Vertex AI counts each input of a list by itself.
            let sum = counts.get(Count::Prompt) + json::count(word).unwrap_or(0);
            counts.set(Count::Prompt, sum);
        }
    }

    fn end_event(&mut self, max_output: Option<u64>) {
        let event = std::mem::take(&mut self.event);
        self.counts.update(&event.counts);
        self.has_reasoning |= event.counts.has_reasoning();
        if event.counts.output() > 0 {
            self.uncounted = 0;
        }
        if !event.iterations.by_model.is_empty() {
            self.iterations = event.iterations.clone();
        }
        let is_llama_cpp = event.counts.has(Count::Predicted) && event.counts.has(Count::Output);
        if !(is_llama_cpp || event.is_stop) || !event.counts.has_output() {
            return;
        }
        let mut tokens = std::mem::take(&mut self.counts).tokens();
        if is_llama_cpp && event.counts.get(Count::Predicted) == tokens.output {
            tokens.output += self.count_other_choices(&event, tokens.output, max_output);
        }
        self.largest_input = self.largest_input.max(tokens.input);
        self.finished += tokens;
    }

    /// The output of all choices but the first, which has `first_tokens`. A choice that reached the
    /// maximum has exactly that many. The others are taken to have as many for each byte as the first.
    fn count_other_choices(
        &mut self,
        event: &Event,
        first_tokens: u64,
        max_output: Option<u64>,
    ) -> u64 {
        let first = event.first_choice.unwrap_or_default();
        let limit = first.is_at_limit.then_some(first_tokens).or(max_output);
        let at_limit = event.other_choices_at_limit * limit.unwrap_or(first_tokens);
        let by_size = match first.bytes {
            0 => event.other_choices_bytes / BYTES_PER_TOKEN,
            bytes => event.other_choices_bytes.saturating_mul(first_tokens) / bytes,
        };
        self.uncounted_choices += event.other_choices;
        self.has_guessed |= event.other_choices > event.other_choices_at_limit
            || (limit.is_none() && event.other_choices > 0);
        at_limit + by_size
    }

    /// What has been used, if nothing more comes. The request asked for `choices` completions of
    /// each prompt, and a prompt is paid for once.
    pub fn usage(&self, choices: u64) -> Usage {
        let mut ended = self.clone();
        ended.uncounted += tokens_in(self.string_length);
        ended.end_event(None);
        let mut tokens = ended.finished;
        if choices > 1 {
            tokens.input = (tokens.input / choices).max(ended.largest_input);
            tokens.cached /= choices;
        }
        let is_finished = tokens != Tokens::default();
        let mut current = ended.counts.tokens();
        if is_finished {
            current = Tokens::of(0, current.output);
        }
        tokens += current;
        if ended.iterations.has_messages {
            tokens = Tokens::default();
        }
        tokens.output += ended.uncounted;
        Usage {
            tokens,
            has_input: is_finished || ended.counts.input().is_some(),
            has_output: is_finished || ended.counts.has_output(),
            is_guessed: ended.has_guessed || ended.uncounted > 0,
            iterations: ended.iterations.by_model,
        }
    }
}

impl Event {
    fn end_choice(&mut self) {
        let choice = std::mem::take(&mut self.choice);
        if self.first_choice.is_none() {
            self.first_choice = Some(choice);
            return;
        }
        self.other_choices += 1;
        if choice.is_at_limit {
            self.other_choices_at_limit += 1;
        } else {
            self.other_choices_bytes += choice.bytes;
        }
    }

    fn end_iteration(&mut self) {
        let Iteration {
            counts,
            model,
            is_message,
        } = std::mem::take(&mut self.iteration);
        let Iterations {
            by_model,
            has_messages,
        } = &mut self.iterations;
        *has_messages |= is_message;
        let same = by_model.iter().position(|(name, _)| *name == model);
        match same.or((by_model.len() == MAX_MODELS).then_some(MAX_MODELS - 1)) {
            Some(index) => by_model[index].1 += counts.tokens(),
            None => by_model.push((model, counts.tokens())),
        }
    }
}

/// The estimated tokens in a string of output. A stream has at least one in each.
fn tokens_in(bytes: u64) -> u64 {
    (bytes / BYTES_PER_TOKEN).max(bytes.min(1))
}
