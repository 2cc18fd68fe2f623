//! What a call to a model is charged, in each API's terms and wherever its response is split.

mod calls;

use bytes::Bytes;
use http::HeaderMap;
use serde_json::json;

use super::{Body, Call, Request, Target, UpstreamResponse, call, engine};
use crate::policy::{Amounts, Basis, Bill, Identity, Operation, Stage, UsageMeter};
use crate::request::PromptReader;

const PRICES: &str = "{ '*': { input: 1, output: 2 }, 'big-*': { input: 3, output: 15, cached: 0.3 }, \
    exact: { input: 7 }, 'exact*': { input: 9 }, 'tiny*': { input: 0.5 } }";
const CHAT: &str = "/v1/chat/completions";

/// Forty bytes, and so ten tokens.
const PROMPT: &str = r#"{"model":"big-1","prompt":"123456789ab"}"#;

/// The meter of a request on a route with these further `llm` settings, or else the status with which
/// it is refused. A call that is free has a fixed meter.
fn admit(settings: &str, request: &Call) -> Result<UsageMeter, u16> {
    let engine = engine(&format!(
        "routes: [{{ llm: {{ max_output: 50, prices: {PRICES}, {settings} }} }}]"
    ));
    let mut reader = PromptReader::default();
    request.body.chunks(3).for_each(|chunk| reader.feed(chunk));
    let mut body = Body::new(&HeaderMap::new(), Bytes::new(), None);
    body.prompt = Some(Box::new(reader.finish()));
    let target = Target::parse(request.head().path()).unwrap();
    let request = Request {
        head: request.head(),
        ip: request.ip,
        target: &target,
        body: Some(&body),
    };
    let identity = Identity::default();
    let pipeline = engine
        .policy
        .pipeline(&request, &identity)
        .unwrap()
        .unwrap();
    if let [Stage::RefuseCall(kind)] = pipeline.stages()[..] {
        return Err(Stage::call_refusal(kind).status);
    }
    pipeline
        .check_prompt(&request)
        .map_err(|invalid| invalid.status)?;
    let meter = pipeline.meter(&request, &identity);
    assert_eq!(
        pipeline.operation == Some(Operation::Free),
        !meter.is_variable()
    );
    Ok(meter)
}

fn meter(path: &str, prompt: &str) -> UsageMeter {
    admit("", &call(&format!("POST {path}")).body(prompt)).unwrap()
}

fn bill_with(path: &str, prompt: &str, response: UpstreamResponse<'_>, body: &[u8]) -> Bill {
    let read = |size: usize| {
        let mut meter = meter(path, prompt);
        meter.note_sent();
        meter.read_head(&response);
        body.chunks(size).for_each(|chunk| meter.read_chunk(chunk));
        meter.bill()
    };
    let bill = read(usize::MAX);
    assert!(
        [1, 2, 3, 7, 64].into_iter().all(|size| read(size) == bill),
        "{}",
        body.escape_ascii()
    );
    bill
}

fn bill(path: &str, prompt: &str, body: &str) -> Bill {
    bill_with(
        path,
        prompt,
        UpstreamResponse::new(200, &HeaderMap::new()),
        body.as_bytes(),
    )
}

/// Input, output and cost.
fn figures(bill: &Bill) -> [u64; 3] {
    let charged = bill.charged();
    [charged.input, charged.output, charged.cost]
}

fn charged(status: u16, body: &str) -> [u64; 3] {
    figures(&bill_with(
        CHAT,
        PROMPT,
        UpstreamResponse::new(status, &HeaderMap::new()),
        body.as_bytes(),
    ))
}

fn events(events: &[serde_json::Value]) -> String {
    events
        .iter()
        .map(|event| format!("data: {event}\n\n"))
        .collect()
}

#[test]
fn each_apis_usage_is_read() {
    // Each has 100 tokens of input, of which 40 were cached, and 20 of output.
    for response in [
        r#"{"choices":[{"message":{"content":"\"usage\":{\"prompt_tokens\":9999}"}}],"usage":{"prompt_tokens":100,"completion_tokens":20,"total_tokens":120,"prompt_tokens_details":{"cached_tokens":40}}}"#,
        ": it's \"alive\r\n\r\ndata: {\"choices\":[{\"delta\":{\"content\":\"Hello\"}}],\"usage\":null}\r\n\r\n\
         data: {\"choices\":[],\r\ndata: \"usage\":{\"prompt_tokens\":100,\"completion_tokens\":20,\"prompt_tokens_details\":{\"cached_tokens\":40}}}\r\n\r\ndata: [DONE]\r\n\r\n",
        r#"event: response.output_text.delta
data: {"type":"response.output_text.delta","delta":"Hello"}

event: response.completed
data: {"response":{"usage":{"input_tokens":100,"input_tokens_details":{"cached_tokens":40},"output_tokens":20,"total_tokens":120},"output":[{"content":[{"text":"Hello"}]}]}}
"#,
        r#"{"content":[{"text":"Hi"}],"usage":{"input_tokens":60,"cache_read_input_tokens":40,"cache_creation_input_tokens":0,"output_tokens":20}}"#,
        r#"{"usage":{"prompt_tokens":100,"prompt_cache_hit_tokens":40,"prompt_cache_miss_tokens":60,"completion_tokens":20}}"#,
        r#"data: {"choices":[{"delta":{},"usage":{"prompt_tokens":100,"cached_tokens":40,"completion_tokens":20}}]}"#,
        r#"{"usage":{"inputTokens":60,"cacheReadInputTokens":40,"outputTokens":20,"totalTokens":120}}"#,
        r#"data: {"event_type":"interaction.completed","interaction":{"usage":{"total_input_tokens":90,"total_tool_use_tokens":10,"total_cached_tokens":40,"total_output_tokens":5,"total_thought_tokens":15,"total_tokens":120}}}"#,
        // Ollama starts with a guess. Other servers end with zeros for what they have reported before.
        r#"{"message":{"usage":{"input_tokens":393}}} {"usage":{"input_tokens":60,"cache_read_input_tokens":40,"output_tokens":20}}"#,
        r#"{"message":{"usage":{"input_tokens":60,"cache_read_input_tokens":40}}} {"usage":{"input_tokens":0,"output_tokens":20}}"#,
        r#"data: {"type":"message_start","message":{"usage":{"input_tokens":60,"cache_read_input_tokens":40,"output_tokens":1}}}

data: {"type":"content_block_delta","delta":{"text":"Hello"}}

data: {"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":20}}

data: {"type":"message_stop"}
"#,
        r#"[{"candidates":[{"content":{"parts":[{"text":"He"}]}}],"usageMetadata":{"promptTokenCount":100,"candidatesTokenCount":1}},
{"usageMetadata":{"promptTokenCount":100,"cachedContentTokenCount":40,"candidatesTokenCount":5,"thoughtsTokenCount":15,"totalTokenCount":120}}]"#,
    ] {
        assert_eq!(
            charged(200, response),
            [100, 20, 60 * 3 + 12 + 20 * 15],
            "{response}"
        );
        assert_eq!(
            bill(CHAT, PROMPT, response).basis,
            Basis::Reported,
            "{response}"
        );
    }
    let ollama = "{\"message\":{\"content\":\"Hi\"},\"done\":false}\n{\"done\":true,\"prompt_eval_count\":7,\"eval_count\":2}\n";
    assert_eq!(charged(200, ollama), [7, 2, 51]);
    let llama = "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\ndata: {\"choices\":[],\"timings\":{\"cache_n\":10,\"prompt_n\":7,\"predicted_n\":2}}\n\n";
    assert_eq!(charged(200, llama), [17, 2, 54]);
    assert_eq!(
        charged(
            200,
            r#"{"data":[{"embedding":[0.1,-2e-3]}],"usage":{"prompt_tokens":8,"total_tokens":8}}"#
        ),
        [8, 0, 24]
    );
}

#[test]
fn a_response_that_reports_nothing_or_is_cut_short_is_charged_by_what_was_sent() {
    let delta = "data: {\"choices\":[{\"delta\":{\"content\":\"eight ch\"}}]}\n\n";
    assert_eq!(charged(200, &delta.repeat(3)), [10, 6, 120]);
    let begun = "data: {\"message\":{\"usage\":{\"input_tokens\":33,\"output_tokens\":1}}}\n\ndata: {\"delta\":{\"text\":\"a\"}}\n\ndata: {\"delta\":{\"text\":\"b";
    assert_eq!(charged(200, begun), [33, 2, 129]);
    assert_eq!(charged(500, r#"{"error":{"message":"no"}}"#), [0, 0, 0]);
    assert_eq!(charged(400, r#"{"usage":{"prompt_tokens":4}}"#), [4, 0, 12]);
    assert_eq!(
        charged(
            200,
            r#"{"usage":{"prompt_tokens":-1,"completion_tokens":"many"}}"#
        ),
        [10, 0, 30]
    );
    assert!(bill(CHAT, PROMPT, delta).is_estimated() && bill(CHAT, PROMPT, begun).is_estimated());
    let mut unanswered = meter(CHAT, PROMPT);
    assert_eq!(figures(&unanswered.bill()), [0, 0, 0]);
    unanswered.note_sent();
    assert_eq!(figures(&unanswered.bill()), [10, 0, 30]);
    unanswered.note_upstream_failure();
    assert!(unanswered.bill().is_waived);
}

#[test]
fn an_error_under_status_200_is_free_unless_work_was_delivered() {
    for error in [
        json!({ "error": { "message": "overloaded" } }),
        json!({ "error": "no such model" }),
        json!({ "type": "error", "code": "server_error" }),
        json!({ "type": "response.failed", "response": { "error": { "code": "x" }, "usage": null } }),
    ] {
        let alone = bill(CHAT, PROMPT, &events(std::slice::from_ref(&error)));
        assert!(
            alone.is_error && alone.is_waived && alone.amounts == Amounts::default(),
            "{error}"
        );
        let text = json!({ "choices": [{ "delta": { "content": "eight ch" } }] });
        assert_eq!(charged(200, &events(&[text, error])), [10, 2, 60]);
    }
    assert_eq!(charged(200, r#"{"error":null,"choices":[]}"#), [10, 0, 30]);
}

#[test]
fn writes_to_the_cache_and_iterations_have_their_own_prices() {
    let cost = |usage| charged(200, &json!({ "usage": usage }).to_string())[2];
    assert_eq!(
        cost(json!({ "input_tokens": 0, "cache_creation_input_tokens": 100_000 })),
        375_000
    );
    let by_term = json!({ "ephemeral_5m_input_tokens": 400, "ephemeral_1h_input_tokens": 600 });
    assert_eq!(
        cost(
            json!({ "input_tokens": 0, "cache_creation_input_tokens": 1_000, "cache_creation": by_term })
        ),
        1_500 + 3_600
    );
    let details = json!({ "cached_tokens": 100, "cache_write_tokens": 400 });
    assert_eq!(
        cost(json!({ "input_tokens": 1_000, "input_tokens_details": details })),
        1_500 + 30 + 1_500
    );

    let compaction =
        json!({ "type": "compaction", "input_tokens": 180_000, "output_tokens": 3_500 });
    let message = json!({ "type": "message", "input_tokens": 23_000, "output_tokens": 1_000 });
    let advisor = json!({ "type": "advisor_message", "model": "exact", "input_tokens": 10, "output_tokens": 0 });
    let with = |iterations| {
        cost(json!({ "input_tokens": 23_000, "output_tokens": 1_000, "iterations": iterations }))
    };
    assert_eq!(with(json!([compaction, message])), 676_500);
    assert_eq!(with(json!([compaction])), 676_500);
    assert_eq!(with(json!([message, advisor])), 84_070);
}

#[test]
fn each_of_llama_cpps_completions_is_counted() {
    let counts = |output: u64| json!({ "choices": [], "usage": { "prompt_tokens": 33, "completion_tokens": output }, "timings": { "predicted_n": output } });
    let of = |prompt: serde_json::Value, body: String| {
        let bill = bill(CHAT, &prompt.to_string(), &body);
        (bill.amounts.input, bill.amounts.output, bill.is_estimated())
    };
    assert_eq!(
        of(json!({ "n": 2 }), events(&[counts(40), counts(7)])),
        (33, 47, false)
    );
    assert_eq!(
        of(
            json!({ "prompt": ["a", "b"] }),
            events(&[counts(40), counts(7)])
        ),
        (66, 47, false)
    );
    for decoy in [
        json!({ "best_of": 2 }),
        json!({ "N": 2 }),
        json!({ "n": 1, "n_cmpl": 2 }),
    ] {
        assert_eq!(of(decoy, events(&[counts(40), counts(7)])), (66, 47, false));
    }
    let native = json!({ "stop": true, "tokens_evaluated": 3, "timings": { "predicted_n": 5 } });
    assert_eq!(
        of(json!({ "n": 2 }), json!([native, native]).to_string()),
        (3, 10, false)
    );

    let whole = |choices: &[(&str, &str)]| {
        let choice = |(text, reason): &(&str, &str)| json!({ "finish_reason": reason, "message": { "content": text } });
        let mut response = counts(40);
        response["choices"] = choices.iter().map(choice).collect();
        response.to_string()
    };
    assert_eq!(
        of(json!({ "n": 4 }), whole(&[("a", "length"); 4])),
        (33, 160, false)
    );
    let mixed = whole(&[("aa", "stop"), ("b", "stop"), ("c", "length")]);
    assert_eq!(
        of(json!({ "n": 3, "max_tokens": 90 }), mixed),
        (33, 150, true)
    );
    let prompts = json!({ "prompt": ["a", "b".repeat(4_000)] });
    assert_eq!(of(prompts, whole(&[("a", "length"); 2])), (1_005, 80, true));
}

#[test]
fn bedrocks_binary_stream_is_read() {
    let frame = |payload: &str| {
        let length = (payload.len() as u32 + 19).to_be_bytes();
        [
            &length[..],
            &3_u32.to_be_bytes(),
            b"{[\"\"",
            b"{\"[",
            payload.as_bytes(),
            b"[{\"x",
        ]
        .concat()
    };
    let body = [
        r#"{"delta":{"text":"Hi"}}"#,
        r#"{"usage":{"inputTokens":7,"outputTokens":2}}"#,
    ]
    .map(frame)
    .concat();
    let headers = call("GET /")
        .header("content-type", "application/vnd.amazon.eventstream")
        .headers;
    let bill = bill_with(
        "/model/big-1/converse-stream",
        "{}",
        UpstreamResponse::new(200, &headers),
        &body,
    );
    assert_eq!(figures(&bill), [7, 2, 51]);
}
