"""An application with logins, a key service, a webhook, models, slow and endless answers, and a tunnel.

It is given its port.
"""

import base64
import contextlib
import hashlib
import hmac
import json
import random
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Few enough for what Weir keeps about each to stop growing early in a run.
TICKETS = [f"ticket-{number}" for number in range(20)]
# What each API's model answers, with its type. Each reports 210 tokens.
MODEL_ANSWERS = {
    "/v1/responses": ("application/json", '{"usage":{"input_tokens":10,"output_tokens":200}}'),
    "/v1/embeddings": ("application/json", '{"usage":{"prompt_tokens":210,"total_tokens":210}}'),
    "/v1/models/small-1:generateContent": (
        "application/json", '{"usageMetadata":{"promptTokenCount":10,"candidatesTokenCount":200}}'
    ),
    "/api/generate": ("application/x-ndjson", '{"done":false}\n{"prompt_eval_count":10,"eval_count":200}\n'),
    "/v1/messages": (
        "text/event-stream",
        'data: {"type":"message_start","message":{"usage":{"input_tokens":10,"output_tokens":1}}}\n\n'
        'data: {"type":"message_delta","usage":{"output_tokens":200}}\n\n'
        'data: {"type":"message_stop"}\n\n',
    ),
}
# Set by `/keys/fail`, and cleared by `/keys/recover`.
keys_are_failing = threading.Event()
HOOK_KEY = b"only-for-the-webhook-of-the-soak"
HOOK_SECRET = f"whsec_{base64.b64encode(HOOK_KEY).decode()}"
# Set by `/hook/fail`, and cleared by `/hook/recover`.
hook_is_failing = threading.Event()
# By id, the events that the webhook has accepted.
received: dict[str, object] = {}
# A stream is silent between these two, until a request for `/streams/end-one` ends it.
FIRST_EVENT, LAST_EVENT = b"data: first\n\n", b"data: last\n\n"
streams_to_end = threading.Semaphore(0)
# What a request for each of these paths does.
CONTROLS: dict[str, Callable[[], object]] = {
    "/keys/fail": keys_are_failing.set, "/keys/recover": keys_are_failing.clear,
    "/hook/fail": hook_is_failing.set, "/hook/recover": hook_is_failing.clear,
    "/hook/received": received.copy, "/streams/end-one": streams_to_end.release,
}


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def answer_to_post(path: str, body: bytes) -> tuple[int, object]:
    """Every password is right, and every code and PIN is wrong."""
    if path.startswith("/password"):
        return 200, {"ok": True, "ticket": random.choice(TICKETS)}
    if path == "/welcome":
        return 200, "Welcome back"
    if path == "/costed":
        return 200, {"cost": 7}
    if path != "/key":
        return 401, {"ok": False}
    asked = json.loads(body)["sha256"]
    # One key is spared, so that its refusal is 401 throughout a run.
    if keys_are_failing.is_set() and asked != digest("unknown"):
        return 500, {}
    if asked == digest("verified"):
        return 200, {"id": "verified", "tenant": "other", "plan": "pro"}
    return 404, {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path in MODEL_ANSWERS:
            self.send(200, *MODEL_ANSWERS[self.path])
        elif self.path == "/hook":
            self.answer(self.take_event(body), {})
        else:
            self.answer(*answer_to_post(self.path, body))

    def do_GET(self) -> None:
        if self.path == "/tunnel":
            self.tunnel()
        elif self.path == "/git":
            self.answer(401, {})
        elif self.path == "/slow":
            time.sleep(0.2)
            self.answer(200, {})
        elif self.path == "/download":
            self.download()
        elif self.path == "/stream":
            self.stream()
        elif self.path in CONTROLS:
            self.answer(200, CONTROLS[self.path]())
        else:
            self.answer(200, f"{self.path} by {self.headers['X-Route']} with key {self.headers['X-API-Key']}")

    def answer(self, status: int, document: object) -> None:
        self.send(status, "application/json", json.dumps(document))

    def send(self, status: int, content_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        if self.path == "/password/cookie":
            self.send_header("Set-Cookie", "ticket=by-cookie")
        if self.path == "/password/header":
            self.send_header("X-Ticket", "by-header")
        self.end_headers()
        self.wfile.write(body)

    def take_event(self, body: bytes) -> int:
        """Checks the signature as the Standard Webhooks specification says, and returns a status."""
        if hook_is_failing.is_set():
            return 503
        signed = f"{self.headers['webhook-id']}.{self.headers['webhook-timestamp']}.".encode() + body
        signature = base64.b64encode(hmac.digest(HOOK_KEY, signed, "sha256")).decode()
        if self.headers["webhook-signature"] != f"v1,{signature}":
            return 401
        received[self.headers["webhook-id"]] = json.loads(body)
        return 200

    def stream(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.close_connection = True
        self.wfile.write(FIRST_EVENT)
        streams_to_end.acquire()
        self.wfile.write(LAST_EVENT)

    def download(self) -> None:
        """Goes on until the client has gone."""
        self.send_response(200)
        self.end_headers()
        self.close_connection = True
        with contextlib.suppress(ConnectionError):
            while True:
                self.wfile.write(bytes(65536))

    def tunnel(self) -> None:
        """Echoes only once the client has closed its sending side."""
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "tcp")
        self.end_headers()
        self.wfile.write(self.rfile.read())
        self.close_connection = True

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """A line for each request would fill the disk for nothing."""


if __name__ == "__main__":
    # A flood opens many connections at once.
    ThreadingHTTPServer.request_queue_size = 512
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
