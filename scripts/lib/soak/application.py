"""An application with logins, a key service, a costed endpoint and a tunnel that echoes. It is given its port."""

import hashlib
import json
import random
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Few enough for what Weir keeps about each to stop growing early in a run.
TICKETS = [f"ticket-{number}" for number in range(20)]


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def answer_to_post(path: str, body: bytes) -> tuple[int, object]:
    """Every password is right, and every code and PIN is wrong."""
    if path == "/password":
        return 200, {"ok": True, "ticket": random.choice(TICKETS)}
    if path == "/welcome":
        return 200, "Welcome back"
    if path == "/costed":
        return 200, {"cost": 7}
    if path != "/key":
        return 401, {"ok": False}
    if json.loads(body)["sha256"] == digest("verified"):
        return 200, {"id": "verified", "tenant": "other", "plan": "pro"}
    return 404, {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer(*answer_to_post(self.path, body))

    def do_GET(self) -> None:
        if self.path == "/tunnel":
            self.tunnel()
        elif self.path == "/git":
            self.answer(401, {})
        else:
            self.answer(200, f"{self.path} by {self.headers['X-Route']} with key {self.headers['X-API-Key']}")

    def answer(self, status: int, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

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
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
