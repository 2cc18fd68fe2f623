"""What the soak's clients ask for, and what each request may be answered with."""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass, field

from lib.application import TICKETS

# Any request may get these: a limit refuses it, or an upstream or Redis is down.
TURNED_AWAY = (429, 502, 503, 504)
# The config lists the first. It asks the application about the second.
API_KEYS = ("listed", "verified")


@dataclass(frozen=True)
class Visit:
    path: str
    # The first must be seen at least once.
    statuses: tuple[int, ...] = (200,)
    # With any, it is a POST of one of them.
    bodies: list[str] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    weight: float = 1


def as_json(name: str, values: list[str]) -> list[str]:
    return [json.dumps({name: value}) for value in values]


VISITS = [
    Visit("/", headers={"Accept": "text/html"}),
    Visit("/local"),
    Visit("/shared"),
    Visit("/big"),
    Visit("/old/page"),
    Visit("/moved-7", (308,)),
    Visit("/index.php", (404,), headers={"Accept": "text/html"}),
    Visit("/robots.txt"),
    Visit("/bucket/a/../b"),
    Visit("/upload", bodies=["x" * 100_000]),
    Visit("/usage"),
    Visit("/costed", bodies=["{}"]),
    # Each takes a fifth of a second.
    Visit("/chat", bodies=['{"model":"small-1","max_tokens":200}'], weight=0.2),
    Visit("/graphql", bodies=as_json("query", ['mutation { login(user: "sam") { token } }'])),
    Visit("/login", (401,), ["user=pat@example.com", "user=Pat%2Bother@example.com"]),
    Visit("/password", bodies=as_json("phone", ["020 7946 0000", "+44 20 7946 0000"])),
    # A ticket that has not been handed out yet gets 400.
    Visit("/code", (401, 400), as_json("ticket", TICKETS)),
    Visit("/pin", (401,), ["pin=0000"]),
    Visit("/git", (401,), ["0000"], {"Authorization": "Basic " + base64.b64encode(b"kim:stale").decode()}),
]
