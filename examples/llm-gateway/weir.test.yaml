# Tests of this example's policy. Run them with `weir test -c examples/llm-gateway/weir.yaml`.
- name: a key gets 100,000 tokens a minute, as the server reports them
  steps:
    - &chat
      request: POST /v1/chat/completions
      api_key: trial
      body: { model: small, max_tokens: 50, messages: [{ role: user, content: Hello }] }
      response: { body: { usage: { prompt_tokens: 24950, completion_tokens: 50 } } }
      expect: allowed
    - { <<: *chat, repeat: 3 }
    - { <<: *chat, expect: { refused: tpm } }
    - { <<: *chat, after: 1min }

- name: the ninth request at once waits for the server
  steps:
    - { <<: *chat, api_key: "customer-{{n}}", repeat: 8, response: { takes: 10s } }
    - { <<: *chat, expect: delayed }

- name: a request that would wait for more than 30 seconds is refused
  steps:
    - { <<: *chat, api_key: "customer-{{n}}", repeat: 8, response: { takes: 1min } }
    - { <<: *chat, expect: { refused: server } }

- name: calls that cannot be billed are not forwarded
  steps:
    - { request: POST /v1/chat/completions, body: { model: small }, expect: unauthenticated }
    - { request: POST /v1/batches, api_key: trial, body: { input_file_id: file-1 }, expect: 403 }
    - { request: GET /v1/models, api_key: trial, expect: allowed }
