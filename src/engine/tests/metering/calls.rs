//! Which calls to a model are metered, free or refused, and what is held for them.

use super::*;

#[test]
fn no_spelling_of_a_model_lowers_its_price() {
    let azure = |name| format!("/openai/deployments/{name}/chat/completions");
    for (path, requested, responded, name, price) in [
        (
            CHAT.to_owned(),
            "library/BIG-1",
            "library/BIG-1",
            "big-1",
            3,
        ),
        (
            CHAT.to_owned(),
            "tiny://registry.ollama.ai/library/big-1",
            "",
            "big-1",
            3,
        ),
        (CHAT.to_owned(), "library/exact", "", "exact", 7),
        (CHAT.to_owned(), "tiny", "big-1", "big-1", 3),
        (CHAT.to_owned(), "big-1", "tiny", "tiny", 1),
        (CHAT.to_owned(), "big-1", "/models/weights.gguf", "big-1", 3),
        (CHAT.to_owned(), "exact", "exact-2026-08-06", "exact", 7),
        (CHAT.to_owned(), "exact", "exact-pro", "exact-pro", 9),
        (CHAT.to_owned(), "other", "other-0613", "other", 1),
        (azure("big-1"), "tiny", "", "big-1", 3),
        (azure("production"), "big-1", "", "big-1", 3),
        (azure("production"), "tiny", "big-2", "big-2", 3),
        (
            "/v1beta/models/big-2:generateContent".to_owned(),
            "tiny",
            "",
            "big-2",
            3,
        ),
    ] {
        let response = json!({ "model": responded, "usage": { "prompt_tokens": 1 } });
        let bill = bill(
            &path,
            &json!({ "model": requested }).to_string(),
            &response.to_string(),
        );
        assert_eq!(
            (bill.model_name(), bill.amounts.cost),
            (Some(name), price),
            "{requested}"
        );
    }
    let unlisted = bill(
        &azure("production"),
        r#"{"model":"tiny"}"#,
        r#"{"usage":{"prompt_tokens":100}}"#,
    );
    assert_eq!(unlisted.amounts.cost, 100);
    assert!(crate::request::model_spellings(b"a/exact:latest:local").contains(&"exact".to_owned()));
}

#[test]
fn each_call_is_metered_free_or_refused() {
    let outcome = |request: Call| admit("", &request).map(|meter| meter.is_variable());
    let each = |lines: &str, expected| {
        for line in lines.split(',').map(str::trim) {
            let line = if line.starts_with('/') {
                format!("POST {line}")
            } else {
                line.to_owned()
            };
            assert_eq!(outcome(call(&line)), expected, "{line}");
        }
    };
    each(
        "/v1/chat/completions, /v1/Completions/, /v1/embeddings, /v1/responses, /v1/responses/compact, /v1/messages?beta=true,
        /api/chat, /api/generate, /api/embed, /completion, /infill, /v1/rerank, /v1beta/interactions, /v1/decisions,
        /v1beta/models/a:streamGenerateContent, /v1beta/models/a%3AbatchEmbedContents, /v1/models/text-embedding-5:predict,
        /openai/deployments/audio/chat/completions, /model/a.b-v1:0/converse",
        Ok(true),
    );
    each(
        "/v1/messages/count_tokens, /v1/responses/input_tokens, /v1/moderations, /v1/files, /upload/v1beta/files, /tokenize,
        /v1/uploads/u/parts, /v1beta/models/a:countTokens, /api/show, /v1/responses/r/cancel, GET /v1/models,
        GET /v1/responses/r, HEAD /, DELETE /v1/files/f, OPTIONS /v1/chat/completions",
        Ok(false),
    );
    each(
        "/v1/batches, /v1/messages/batches, /v1beta/models/a:batchGenerateContent, /v1/fine_tuning/jobs, /v1/audio/speech,
        /v1/images/generations, /v1/videos, /v1beta/models/imagen:predict, /v1/threads/t/messages, /v1/vector_stores/v/files,
        /v1beta/cachedContents, /v1/realtime/calls, /api/pull, /api/create, /lora-adapters, /slots/0, /v1/new,
        /v1/batches;/files, /v1/new%2Ffiles, PUT /v1/responses, DELETE /api/delete, DELETE /v1/models/a",
        Err(403),
    );
    assert_eq!(
        outcome(call("GET /v1/responses").header("upgrade", "websocket")),
        Err(403)
    );
    assert_eq!(
        outcome(call("GET /v1/chat/completions").body("{}")),
        Ok(true)
    );
    let overridden =
        call("GET /v1/models/a:generateContent").header("x-http-method-override", "POST");
    assert_eq!(outcome(overridden), Ok(true));
    let allowed = admit(
        "allow: /v1/images/*",
        &call("POST /v1/images/edits").body("--form"),
    );
    assert!(allowed.unwrap().is_variable());
}

#[test]
fn an_argument_that_hides_or_raises_the_cost_is_refused_unless_it_is_allowed() {
    let status =
        |settings: &str, body: &str| admit(settings, &call("POST /v1/responses").body(body)).err();
    for (body, name) in [
        (r#"{"service_tier":"priority"}"#, "priority"),
        (r#"{"serviceTier":"PRIORITY"}"#, "service_tier"),
        (r#"{"speed":"fast"}"#, "fast"),
        (
            r#"{"tools":[{"type":"function"},{"type":"web_search_20250305"}]}"#,
            "web_search",
        ),
        (
            r#"{"input":[{"tools":[{"t\u0079pe":"image_generation"}]}]}"#,
            "image_generation",
        ),
        (
            r#"{"tools":[{"type":"shell","environment":{"type":"container_auto"}}]}"#,
            "shell",
        ),
        (r#"{"tools":[{"googleSearch":{}}]}"#, "google_search"),
        (r#"{"web_search_options":{}}"#, "web_search"),
        (r#"{"tools":[{"type":"next_years_tool"}]}"#, "tools"),
    ] {
        assert_eq!(
            [
                status("allow: other", body),
                status(&format!("allow: {name}"), body)
            ],
            [Some(403), None],
            "{body}"
        );
    }
    for (body, expected) in [
        (
            r#"{"service_tier":"flex","background":false,"tools":[{"type":"bash_20250124"}]}"#,
            None,
        ),
        (
            r#"{"tools":[{"type":"function","parameters":{"type":"object"}}],"metadata":{"background":true}}"#,
            None,
        ),
        (r#"{"background":true}"#, Some(403)),
        (r#"{"BACKGROUND":"yes"}"#, Some(403)),
        ("{\"bac\u{212a}ground\":true}", Some(400)),
        (r#"{/* "*/"background":true}"#, Some(400)),
        ("{\0\"\0a\0\"\0:\x001\0}\0", Some(400)),
        (r#"{} {"a":1}"#, Some(400)),
    ] {
        assert_eq!(status("allow: '*'", body), expected, "{body}");
    }
    let compressed = call("POST /v1/responses")
        .header("content-encoding", "zstd")
        .body("{}");
    assert_eq!(admit("", &compressed).err(), Some(415));
}

#[test]
fn an_attachment_counts_1600_tokens_and_only_text_and_images_can_be_estimated() {
    let data = "A".repeat(40_000);
    let in_message = |part| json!({ "messages": [{ "content": [part] }] });
    for (prompt, attachments, is_measurable) in [
        (
            in_message(json!({ "image_url": { "url": format!("data:image/png;base64,{data}") } })),
            1,
            true,
        ),
        (
            in_message(json!({ "source": { "data": data, "media_type": "image/png" } })),
            1,
            true,
        ),
        (json!({ "messages": [{ "images": [data, data] }] }), 2, true),
        (
            json!({ "contents": [{ "parts": [{ "inline_data": { "mime_type": "image/png", "data": data } }] }] }),
            1,
            true,
        ),
        (
            in_message(json!({ "source": { "data": data, "media_type": "text/plain" } })),
            1,
            false,
        ),
        (
            in_message(json!({ "input_audio": { "data": data } })),
            1,
            false,
        ),
        (
            json!({ "input": [{ "content": [{ "file_data": data }] }] }),
            1,
            false,
        ),
        (
            in_message(json!({ "image_url": { "url": "https://example.com/a.png" } })),
            1,
            false,
        ),
        (in_message(json!({ "file": { "file_id": "f" } })), 0, false),
        (
            json!({ "previous_response_id": "r", "input": "a" }),
            0,
            false,
        ),
        (
            in_message(
                json!({ "toolResult": { "content": [{ "image": { "source": { "bytes": data } } }] } }),
            ),
            1,
            true,
        ),
        (
            json!({ "contents": [{ "parts": [{ "functionResponse": { "parts": [{ "inlineData": { "data": data } }] } }] }] }),
            1,
            true,
        ),
        (json!({ "reasoning": { "enabled": true } }), 0, false),
        (
            json!({ "chat_template_kwargs": { "enable_thinking": true } }),
            0,
            false,
        ),
        (json!({ "prompt": [1, 2] }), 0, false),
        (json!({ "reasoning_effort": "high" }), 0, false),
        (
            json!({ "thinking": { "type": "disabled" }, "input": [{ "content": "a" }] }),
            0,
            true,
        ),
    ] {
        let meter = meter("/models/big-1/chat/completions", &prompt.to_string());
        let text_tokens = meter.estimate().input - 1_600 * attachments;
        assert!(text_tokens < 30, "{text_tokens}");
        assert_eq!(
            meter.tokens().unwrap().is_measurable(),
            is_measurable,
            "{:.200}",
            prompt.to_string()
        );
    }
    let posing =
        in_message(json!({ "input": { "image_url": format!("data:image/png;base64,{data}") } }));
    assert!(meter(CHAT, &posing.to_string()).estimate().input > 10_000);
}

#[test]
fn the_hold_is_the_prompt_and_the_most_that_may_come_back() {
    for (path, prompt, output, price) in [
        (CHAT, r#"{"max_tokens":7,"n":3}"#, 21, [1, 2]),
        (
            CHAT,
            r#"{"model":"a","MODEL":"BIG-1","max_tokens":1,"max_tokens":9}"#,
            9,
            [3, 15],
        ),
        (
            CHAT,
            r#"{"max_tokens":-1,"model":7,"messages":[{"max_tokens":1,"model":"big-1"}]}"#,
            50,
            [1, 2],
        ),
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
            meter(path, prompt).estimate(),
            Amounts {
                input,
                output,
                cost: input * price[0] + output * price[1]
            },
            "{prompt}"
        );
    }
}

#[test]
fn a_response_is_read_on_until_its_price_is_sure() {
    let is_measurable = |model: &str, event: &str| {
        let mut meter = meter("/completion", &json!({ "model": model }).to_string());
        meter.read_head(&UpstreamResponse::new(200, &HeaderMap::new()));
        meter.read_chunk(event.as_bytes());
        meter.tokens().unwrap().is_measurable()
    };
    assert!(!is_measurable("tiny", r#"{"content":"a"}"#));
    assert!(is_measurable("tiny", r#"{"content":"a","model":"big-1"}"#));
    assert!(is_measurable("big-1", r#"{"content":"a"}"#));
}

#[test]
fn a_client_cannot_turn_the_report_of_usage_off() {
    let status = |request: Call| admit("", &request).err();
    let options = r#"{"stream_options":{"include_usage":true,"include_uſage":false}}"#;
    assert_eq!(
        status(call("POST /v1/completions").body(options)),
        Some(400)
    );
    let gemini = |query: &str| call(&format!("POST /models/a:generateContent{query}")).body("{}");
    let masked = [
        gemini("?%24fields=a"),
        gemini("").header("x-goog-fieldmask", "a"),
        gemini("?alt=sse"),
    ];
    assert_eq!(masked.map(status), [Some(403), Some(403), None]);
}

#[test]
fn escapes_do_not_lengthen_a_prompt_and_loading_a_model_is_free() {
    let estimate =
        |text: &str| meter(CHAT, &format!(r#"{{"prompt":"{}"}}"#, text.repeat(100))).estimate();
    assert_eq!(estimate(r"\u044f\ud83d\ude00\/"), estimate("я😀/"));
    let loaded = bill(
        "/api/generate",
        PROMPT,
        r#"{"done":true,"done_reason":"load"}"#,
    );
    assert_eq!((figures(&loaded), loaded.is_estimated()), ([0; 3], false));
}

#[test]
fn a_prompt_may_name_16_models_and_16_tools_and_a_model_of_256_bytes() {
    let many =
        |count, item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(",");
    let models = |count| many(count, |number| format!(r#""model":"m{number}""#));
    let tools = |count| {
        let tools = many(count, |number| format!(r#"{{"type":"tool{number}"}}"#));
        format!(r#""tools":[{tools}]"#)
    };
    let name = |length| format!(r#""model":"{}""#, "m".repeat(length));
    let statuses = |bodies: [String; 3]| {
        bodies.map(|fields| {
            let request = call("POST /v1/responses").body(format!("{{{fields}}}"));
            admit("allow: [tools]", &request).err()
        })
    };
    let only_the_first = [None, Some(400), Some(400)];
    assert_eq!(statuses([16, 17, 160].map(models)), only_the_first);
    assert_eq!(statuses([16, 17, 160].map(tools)), only_the_first);
    assert_eq!(statuses([256, 257, 2_560].map(name)), only_the_first);
}
