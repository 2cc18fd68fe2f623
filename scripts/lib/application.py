"""An application with logins, a key service, a costed endpoint and a tunnel that echoes. It is given its port."""

import json
import random
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Few enough for what Weir keeps about each to stop growing early in a run.
TICKETS = [f"ticket-{number}" for number in range(20)]


def answer_to(path: str) -> tuple[int, object]:
    """Every password is right, and every code, PIN and Basic credential is wrong."""
    if path == "/password":
        return 200, {"ok": True, "ticket": random.choice(TICKETS)}
    if path == "/key":
        return 200, {"id": "verified", "tenant": "other", "plan": "pro"}
    if path == "/costed":
        return 200, {"cost": 7}
    return 401, {"ok": False}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, document = answer_to(self.path)
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "tcp")
        self.end_headers()
        # It answers only once the client has closed its sending side.
        self.wfile.write(self.rfile.read())
        self.close_connection = True

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """A line for each request would fill the disk for nothing."""


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
