//! `--decisions`: one JSON line for each request.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use super::simulation::Decided;
use crate::engine::Refusal;
use crate::limit::micros;

#[derive(Serialize)]
struct Line<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    line: u64,
    outcome: &'static str,
    limit: Option<&'a str>,
    retry_after_ms: Option<u64>,
    delay_ms: u64,
    remaining: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    fair_share: bool,
}

/// Requests are decided in order of time, and written in the order of their file.
pub struct Decisions(Vec<File>);

#[derive(Default)]
struct File {
    /// The file's name, if there are several files.
    name: Option<String>,
    next: u64,
    early: BTreeMap<u64, Vec<u8>>,
}

impl Decisions {
    pub fn new(paths: &[PathBuf]) -> Decisions {
        let file = |path: &PathBuf| File {
            name: (paths.len() > 1).then(|| path.display().to_string()),
            ..File::default()
        };
        Decisions(paths.iter().map(file).collect())
    }

    pub fn write(&mut self, decided: &Decided<'_>, out: &mut dyn Write) -> io::Result<()> {
        let place = decided.record.place;
        let verdicts = &decided.info.verdicts;
        let file = &mut self.0[place.file];
        let millis = |span: Duration| micros(span).div_ceil(1_000);
        let (outcome, limit, retry_after_ms) = match decided.refusal {
            None if decided.delay.is_zero() => ("allowed", None, Some(0)),
            None => ("delayed", decided.waited_for, Some(0)),
            Some(Refusal::Limited { retry_after }) => (
                "refused",
                verdicts.decisive().map(|verdict| verdict.index),
                retry_after.map(millis),
            ),
            Some(Refusal::OverShare) => ("refused", None, Some(1_000)),
            Some(refusal) => ("refused", None, (refusal.status() == 503).then_some(1_000)),
        };
        let line = Line {
            file: file.name.as_deref(),
            line: place.line,
            outcome,
            limit: limit.map(|index| decided.policy.limits[index].name.as_str()),
            retry_after_ms,
            delay_ms: millis(decided.delay),
            fair_share: decided
                .refusal
                .is_some_and(|refusal| decided.info.is_over_share(refusal)),
            remaining: verdicts
                .iter()
                .filter(|verdict| !verdict.limit.shadow)
                .map(|verdict| verdict.reading.remaining)
                .min(),
        };
        file.early.insert(place.ordinal, serde_json::to_vec(&line)?);
        while let Some(text) = file.early.remove(&file.next) {
            file.next += 1;
            out.write_all(&text).and_then(|()| out.write_all(b"\n"))?;
        }
        Ok(())
    }
}
