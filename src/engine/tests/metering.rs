//! What an answer is charged, in each API's terms and wherever its pieces are split.

use bytes::Bytes;
use http::HeaderMap;

use super::{Answer, Body, Request, Target, call, engine};
use crate::policy::{Amounts, Gauge, Identity};
use crate::request::PromptReader;

const ROUTE: &str = "routes: [{ llm: { max_output: 50, prices: { '*': { input: 1, output: 2 }, 'big-*': { input: 3, output: 15, cached: 0.3 } } } }]";

/// Forty bytes, and so ten tokens.
const PROMPT: &str = r#"{"model":"big-1","prompt":"123456789ab"}"#;

fn gauge(path: &str, prompt: &str) -> (Amounts, Box<Gauge>) {
    let (engine, request) = (engine(ROUTE), call(&format!("POST {path}")).body(prompt));
    let mut reader = PromptReader::default();
    prompt
        .as_bytes()
        .chunks(3)
        .for_each(|piece| reader.feed(piece));
    let mut body = Body::new(&HeaderMap::new(), Bytes::new(), None);
    body.prompt = Some(Box::new(reader.prompt));
    let target = Target::parse(path.as_bytes()).unwrap();
    let request = Request {
        head: request.head(),
        ip: request.ip,
        target: &target,
        body: Some(&body),
    };
    let (estimate, gauge) = engine
        .policy
        .plan(&request, &Identity::default())
        .unwrap()
        .unwrap()
        .estimate(&request);
    (estimate, gauge.unwrap())
}

/// Input, output and cost.
fn charged(status: u16, answer: &str) -> [u64; 3] {
    let read = |size: usize| {
        let (_, mut gauge) = gauge("/v1", PROMPT);
        gauge.sent();
        gauge.answered(&Answer::new(status, &HeaderMap::new()));
        answer
            .as_bytes()
            .chunks(size)
            .for_each(|piece| gauge.feed(piece));
        gauge.read()
    };
    let used = read(usize::MAX);
    assert!(
        [1, 2, 3, 7, 64].into_iter().all(|size| read(size) == used),
        "{answer}"
    );
    [used.input, used.output, used.cost]
}

#[test]
fn each_apis_usage_is_read() {
    // Each has 100 tokens of input, of which 40 were cached, and 20 of output.
    for answer in [
        r#"{"choices":[{"message":{"content":"\"usage\":{\"prompt_tokens\":9999}"}}],"usage":{"prompt_tokens":100,"completion_tokens":20,"total_tokens":120,"prompt_tokens_details":{"cached_tokens":40}}}"#,
        ": it's \"alive\r\n\r\ndata: {\"choices\":[{\"delta\":{\"content\":\"Hello\"}}],\"usage\":null}\r\n\r\n\
         data: {\"choices\":[],\r\ndata: \"usage\":{\"prompt_tokens\":100,\"completion_tokens\":20,\"prompt_tokens_details\":{\"cached_tokens\":40}}}\r\n\r\ndata: [DONE]\r\n\r\n",
        r#"event: response.output_text.delta
data: {"type":"response.output_text.delta","delta":"Hello"}

event: response.completed
data: {"response":{"usage":{"input_tokens":100,"input_tokens_details":{"cached_tokens":40},"output_tokens":20,"total_tokens":120},"output":[{"content":[{"text":"Hello"}]}]}}
"#,
        r#"{"content":[{"text":"Hi"}],"usage":{"input_tokens":50,"cache_read_input_tokens":40,"cache_creation_input_tokens":10,"output_tokens":20}}"#,
        r#"data: {"type":"message_start","message":{"usage":{"input_tokens":60,"cache_read_input_tokens":40,"output_tokens":1}}}

data: {"type":"content_block_delta","delta":{"text":"Hello"}}

data: {"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":20}}

data: {"type":"message_stop"}
"#,
        r#"[{"candidates":[{"content":{"parts":[{"text":"He"}]}}],"usageMetadata":{"promptTokenCount":100,"candidatesTokenCount":1}},
{"usageMetadata":{"promptTokenCount":100,"cachedContentTokenCount":40,"candidatesTokenCount":5,"thoughtsTokenCount":15,"totalTokenCount":120}}]"#,
    ] {
        assert_eq!(
            charged(200, answer),
            [100, 20, 60 * 3 + 12 + 20 * 15],
            "{answer}"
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
fn an_answer_that_reports_nothing_or_is_cut_short_is_charged_by_what_was_sent() {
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
    let (_, mut unanswered) = gauge("/v1", PROMPT);
    assert_eq!(unanswered.read(), Amounts::default());
    unanswered.sent();
    assert_eq!(
        unanswered.read(),
        Amounts {
            cost: 30,
            input: 10,
            output: 0
        }
    );
}

#[test]
fn the_hold_is_the_prompt_and_the_most_that_may_come_back() {
    for (path, prompt, output, price) in [
        ("/v1", r#"{"max_tokens":7,"n":3}"#, 21, [1, 2]),
        (
            "/v1",
            r#"{"model":"a","MODEL":"BIG-1","max_tokens":1,"max_tokens":9}"#,
            9,
            [3, 15],
        ),
        (
            "/v1",
            r#"{"max_tokens":-1,"model":7,"messages":[{"max_tokens":1,"model":"big-1"}]}"#,
            50,
            [1, 2],
        ),
        ("/v1", "not JSON", 50, [1, 2]),
        ("/v1/embeddings", r#"{"input":"a"}"#, 1, [1, 2]),
        (
            "/v1beta/models/big-2:generateContent",
            r#"{"generationConfig":{"maxOutputTokens":8}}"#,
            8,
            [3, 15],
        ),
        ("/api/chat", r#"{"options":{"num_predict":6}}"#, 6, [1, 2]),
    ] {
        let input = prompt.len().div_ceil(4) as u64;
        assert_eq!(
            gauge(path, prompt).0,
            Amounts {
                input,
                output,
                cost: input * price[0] + output * price[1]
            },
            "{prompt}"
        );
    }
}
