"""What the modest clients ask for, and how each request may be answered."""

from __future__ import annotations

import base64
import hmac
import json
import random
import time
from dataclasses import dataclass, field

from lib.soak.application import MODEL_ANSWERS, TICKETS
from lib.soak.fleet import END_OF_LARGE_FILE, JWT_SECRET, STAFF_PASSWORD

PROMPT = '{"model":"small-1","max_tokens":200}'
# Wrong at a login whose budgets run out, and are closed while Redis is down.
GUESSED = (401, 429, 503)
# The accounts that an operator keeps resetting. That of `/pin` is left to run out for good.
RESET_ACCOUNTS = ["pat@example.com", "+44 20 7946 0000", "sam", "kim"]


@dataclass(frozen=True)
class Visit:
    path: str
    # The first is due, and must still be seen late in a run. The others are allowed.
    statuses: tuple[int, ...] = (200,)
    # It is a POST of one of these, or a GET if there are none.
    bodies: list[str] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    # Text in the headers or the body of an answer with the status that is due.
    shows: str = ""
    # How often it is chosen, beside the others.
    weight: float = 1


def any_address() -> str:
    """There are few enough for whatever is kept about each client to stop growing early in a run."""
    return f"10.0.{random.randrange(2)}.{random.randrange(256)}"


def as_json(name: str, values: list[str]) -> list[str]:
    return [json.dumps({name: value}) for value in values]


def compressed(encoding: str) -> Visit:
    return Visit(f"/big?{encoding}", headers={"Accept-Encoding": encoding}, shows=f"Content-Encoding: {encoding}")


def basic(user: str, password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def token_of(user: str) -> str:
    def encoded(part: bytes) -> bytes:
        return base64.urlsafe_b64encode(part).rstrip(b"=")

    claims = {"sub": user, "exp": int(time.time()) + 365 * 86400}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"alg": "HS256"}, claims))
    return (signed + b"." + encoded(hmac.digest(JWT_SECRET.encode(), signed, "sha256"))).decode()


VISITS = [
    # These three share their limits with the floods, and may never be refused.
    Visit("/"),
    Visit("/queue"),
    Visit("/slow", weight=0.3),
    Visit("/local", (200, 429), weight=2),
    Visit("/shared", (200, 429, 503), weight=2),
    *map(compressed, ["gzip", "br", "zstd"]),
    Visit("/old/page", shows="/new/page by old with key None"),
    Visit("/moved-7", (308,), shows="Location: /items/7"),
    Visit("/index.php", (404,), headers={"Accept": "text/html"}, shows="<p>404 for /index.php</p>"),
    Visit("/robots.txt", shows="Hello, 10.0."),
    Visit("/file", shows="{{status}}"),
    Visit("/site/", shows="The site"),
    Visit("/site/large.txt", shows=END_OF_LARGE_FILE, weight=0.3),
    Visit("/site/large.txt?range", (206,), headers={"Range": "bytes=-7"}, shows=END_OF_LARGE_FILE),
    Visit("/site/app.js", headers={"Accept-Encoding": "gzip"}, shows="Content-Encoding: gzip"),
    Visit("/site/missing", (404,)),
    Visit("/spa/users/7", shows="The site"),
    Visit("/assets/app.js", shows="start()"),
    Visit("/assets/missing.js", shows="by assets"),
    Visit("/handbook/", headers=basic("ann", STAFF_PASSWORD), shows="The handbook"),
    Visit("/handbook/?nobody", (401,), shows="WWW-Authenticate: Basic"),
    Visit("/staff", headers=basic("bob", STAFF_PASSWORD), shows="/staff by bob"),
    Visit("/staff?guess", (429, 401), headers=basic("guessed", "wrong")),
    Visit("/tried"),
    # A new process sends requests there until two checks have failed.
    Visit("/given-up", (503, 200)),
    Visit("/bucket/a/../b"),
    Visit("/upload", bodies=["x" * 100_000]),
    Visit("/note", (413,), ["x" * 2_000]),
    Visit("/usage", shows='"tenant"'),
    Visit("/usage?user", headers={"Authorization": f"Bearer {token_of('ada')}"}, shows="per-user"),
    Visit("/costed", bodies=["{}"]),
    Visit("/costed?unknown", (401,), ["{}"], {"X-API-Key": "unknown"}),
    Visit("/costed?expired", (401,), ["{}"], {"X-API-Key": "expired"}),
    # An answer takes a fifth of a second.
    Visit("/chat", bodies=[PROMPT], weight=0.3),
    Visit("/chat?free", (429, 200), [PROMPT], {"X-API-Key": "free"}, shows="retry-after-ms", weight=0.3),
    *(Visit(path, bodies=[PROMPT], weight=0.3) for path in MODEL_ANSWERS),
    # The backend's 200 has no token in it, and so is a failure.
    Visit("/graphql", (200, 429, 503), as_json("query", ['mutation { login(user: "sam") { token } }'])),
    Visit("/graphql?other", bodies=as_json("query", ["{ posts { title } }"])),
    Visit("/login", GUESSED, ["user=pat@example.com", "user=Pat%2Bother@example.com"]),
    Visit("/welcome", bodies=["user=lee&password=right"]),
    Visit("/password", bodies=as_json("phone", ["020 7946 0000", "+44 20 7946 0000"])),
    # A ticket that has not been handed out yet gets 400.
    Visit("/code", (*GUESSED, 400), as_json("ticket", TICKETS)),
    Visit("/password/cookie", bodies=["user=kim"]),
    Visit("/code/cookie", (*GUESSED, 400), ["code=0000"], {"Cookie": "ticket=by-cookie"}),
    Visit("/password/header", bodies=["user=sam"]),
    Visit("/code/header", (*GUESSED, 400), ["code=0000"], {"X-Ticket": "by-header"}),
    Visit("/pin", (429, 401, 503), ["pin=0000"]),
    Visit("/git", (401, 429), headers=basic("kim", "stale")),
]
