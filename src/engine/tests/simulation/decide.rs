//! Asks about a request as a `decide` listener does.

use crate::engine::tests::Call;
use crate::engine::{Engine, Phase, Refusal, Visibility};
use crate::limit::Time;
use crate::request::{Request, Target};

/// Checks that a decision about `call`, whose route has `challenge: always`, fails and charges nothing. Such a
/// listener cannot send the challenge, and to allow the request would skip it.
pub async fn never_skips_a_challenge(engine: &Engine, call: &Call, now: Time) {
    let target = Target::parse(call.head().path()).unwrap();
    let request = Request {
        head: call.head(),
        ip: call.ip,
        target: &target,
        body: None,
    };
    let Phase::Refused(refused) = engine.admit(&request, Visibility::HeadOnly, now).await else {
        panic!("exact: a decision skips the challenge");
    };
    assert!(
        matches!(refused.refusal, Refusal::Invalid(_)) && refused.refusal.status() == 500,
        "honest: a decision that meets the challenge gives {:?}",
        refused.refusal
    );
    assert_eq!(
        refused.info.verdicts.iter().count(),
        0,
        "all or nothing: a decision that fails meets a limit"
    );
}
