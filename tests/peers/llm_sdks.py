"""The official SDKs, with their default retries, against the gateway at the address that is given."""

import sys

import anthropic
import openai

URL = f"http://{sys.argv[1]}"
MESSAGES = [{"role": "user", "content": "Hello"}]


def with_openai(key):
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key=key)
    events = client.chat.completions.create(
        model="big-1", messages=MESSAGES, max_tokens=20, stream=True, stream_options={"include_usage": True})
    return "".join(choice.delta.content for event in events for choice in event.choices)


def with_anthropic(key):
    client = anthropic.Anthropic(base_url=URL, api_key=key)
    with client.messages.stream(model="big-1", messages=MESSAGES, max_tokens=20) as stream:
        return "".join(stream.text_stream)


for name, ask, module in [("openai", with_openai, openai), ("anthropic", with_anthropic, anthropic)]:
    print(name, "paced:", [ask(f"{name}-paced") for _ in range(2)])
    ask(f"{name}-monthly")
    try:
        ask(f"{name}-monthly")
    except module.RateLimitError as error:
        print(name, "monthly:", error.body.get("error", error.body)["message"])
    try:
        ask("unknown")
    except module.AuthenticationError as error:
        print(name, "unknown:", error.body.get("error", error.body)["message"])
