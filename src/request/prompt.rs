//! What a request to a language model says of its own size. None of its text is kept.

use super::json::{Scanner, Token};

/// Of a model's name, and of the names that one request may have.
const MAX_NAME: usize = 256;
const MAX_MODELS: usize = 4;

/// Where the APIs state the most tokens that may come back, and how many answers are wanted.
const MAXIMA: [&str; 8] = [
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "options.num_predict",
    "generationConfig.maxOutputTokens",
    "generationConfig.max_output_tokens",
    "generation_config.max_output_tokens",
    "generation_config.maxOutputTokens",
];
const CHOICES: [&str; 4] = [
    "n",
    "best_of",
    "generationConfig.candidateCount",
    "generation_config.candidate_count",
];

/// Where a field is given twice, servers differ in which they believe. So the largest counts.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    pub bytes: u64,
    pub models: Vec<Vec<u8>>,
    /// Whether it names more models than those.
    pub has_more_models: bool,
    pub max_output: Option<u64>,
    pub choices: u64,
}

/// Makes a [`Prompt`] of a body as it arrives. One that is not JSON has only a size.
#[derive(Default)]
pub struct PromptReader {
    scanner: Scanner,
    /// The name that is being read.
    model: Vec<u8>,
    pub prompt: Prompt,
}

impl PromptReader {
    pub fn feed(&mut self, bytes: &[u8]) {
        let PromptReader {
            scanner,
            model,
            prompt,
        } = self;
        prompt.bytes += bytes.len() as u64;
        scanner.feed(bytes, &mut |path, token| {
            let is = |name: &&str| path.eq_ignore_ascii_case(name.as_bytes());
            match token {
                Token::Text(text) if is(&"model") => {
                    model.extend(text.iter().take(MAX_NAME - model.len()))
                }
                Token::TextEnd if is(&"model") && prompt.models.len() < MAX_MODELS => {
                    prompt.models.push(std::mem::take(model))
                }
                Token::TextEnd if is(&"model") => prompt.has_more_models = true,
                Token::Word(word) if MAXIMA.iter().any(is) => {
                    prompt.max_output = prompt
                        .max_output
                        .max(super::json::count(word).filter(|most| *most > 0))
                }
                Token::Word(word) if CHOICES.iter().any(is) => {
                    prompt.choices = prompt.choices.max(super::json::count(word).unwrap_or(0))
                }
                _ => {}
            }
        });
    }
}
