//! Reads what a request has used from its answer's body, as that goes by. It keeps none of it.

use std::sync::Arc;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::llm::{BYTES_PER_TOKEN, Estimate};
use super::report::Report;
use super::{Amounts, Answer, Llm};
use crate::limit::MAX_COUNT;
use crate::request::json::{self, Scanner, Token};

/// It borrows nothing, so a stream can keep it through reloads.
pub struct Gauge {
    kind: Kind,
    scanner: Scanner,
    answer: Progress,
}

#[expect(clippy::large_enum_variant, reason = "a gauge is boxed as a whole")]
enum Kind {
    Llm {
        llm: Arc<Llm>,
        estimate: Estimate,
        report: Report,
    },
    /// A cost at this path. A batch has one for each of its items.
    Cost {
        path: String,
        estimate: u64,
        sum: Option<u64>,
        text: Vec<u8>,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Unsent,
    Unanswered,
    Reading {
        is_error: bool,
        is_text: bool,
        bytes: u64,
    },
    /// The upstream has compressed it, though it was asked not to.
    Unreadable {
        is_error: bool,
    },
}

impl Gauge {
    pub fn of_tokens(llm: Arc<Llm>, estimate: Estimate) -> Gauge {
        Gauge::new(Kind::Llm {
            llm,
            estimate,
            report: Report::default(),
        })
    }

    pub fn of_cost(path: &str, estimate: u64) -> Gauge {
        Gauge::new(Kind::Cost {
            path: path.to_owned(),
            estimate,
            sum: None,
            text: Vec::new(),
        })
    }

    fn new(kind: Kind) -> Gauge {
        Gauge {
            kind,
            scanner: Scanner::default(),
            answer: Progress::Unsent,
        }
    }

    pub fn sent(&mut self) {
        self.answer = Progress::Unanswered;
    }

    pub fn answered(&mut self, answer: &Answer<'_>) {
        let is_error = answer.status >= 300;
        let is_encoded = answer
            .headers
            .get(CONTENT_ENCODING)
            .is_some_and(|coding| coding != "identity");
        let is_text = answer
            .headers
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/"));
        self.answer = if is_encoded {
            Progress::Unreadable { is_error }
        } else {
            Progress::Reading {
                is_error,
                is_text,
                bytes: 0,
            }
        };
    }

    pub fn feed(&mut self, piece: &[u8]) {
        let Progress::Reading { bytes, .. } = &mut self.answer else {
            return;
        };
        *bytes += piece.len() as u64;
        match &mut self.kind {
            Kind::Llm { report, .. } => self
                .scanner
                .feed(piece, &mut |path, token| report.note(path, token)),
            Kind::Cost {
                path, sum, text, ..
            } => self.scanner.feed(piece, &mut |found, token| {
                let number = match token {
                    _ if found != path.as_bytes() => None,
                    Token::Object => None,
                    Token::Text(part) => return text.extend(part.iter().take(32 - text.len())),
                    Token::TextEnd => json::count(&std::mem::take(text)),
                    Token::Word(word) => json::count(word),
                };
                if let Some(number) = number {
                    *sum = Some((sum.unwrap_or(0) + number).min(MAX_COUNT));
                }
            }),
        }
    }

    /// What the request has used, if nothing more comes.
    pub fn read(&self) -> Amounts {
        let (llm, estimate, report) = match &self.kind {
            Kind::Cost { estimate, sum, .. } => return Amounts::costing(sum.unwrap_or(*estimate)),
            Kind::Llm {
                llm,
                estimate,
                report,
            } => (llm, estimate, report),
        };
        let output = match self.answer {
            Progress::Unsent | Progress::Unreadable { is_error: true } => {
                return Amounts::default();
            }
            Progress::Reading { is_error: true, .. } if !report.has_counts() => {
                return Amounts::default();
            }
            Progress::Unreadable { .. } => return estimate.amounts,
            Progress::Reading {
                is_text: true,
                bytes,
                ..
            } if !report.has_json => bytes / BYTES_PER_TOKEN,
            Progress::Unanswered | Progress::Reading { .. } => report.output(),
        };
        let input = report.input().unwrap_or(estimate.amounts.input);
        // A server may know a model by more names than the file does.
        let price = llm
            .price_of(&report.model)
            .filter(|_| !estimate.is_model_known)
            .or(estimate.price);
        let cost = price.map_or(estimate.amounts.cost, |price| {
            price.of(input, report.cached(), output)
        });
        Amounts {
            cost,
            input,
            output,
        }
    }
}
