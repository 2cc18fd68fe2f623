"""A browser that meets `challenge: always` before files, a sign-in, a model and a `decide` listener."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

from lib.challenge import solve
from lib.soak.fleet import STAFF_PASSWORD, Ports, connect
from lib.soak.visits import PROMPT, any_address, basic

SITE, STAFF, CHAT = "/guarded/site/", "/guarded/staff", "/guarded/chat"
PAGE = {"Accept": "text/html"}
CHALLENGE = "weir_challenge="
# The status of each step. A step is counted under its name, and so must still work late in a run.
STEPS = {
    "a stranger's page": 429, "a stranger's file": 403, "a stranger's password": 429, "a stranger's chat": 403,
    "a solution": 204, "a forged cookie": 429,
    "a visitor's page": 200, "a visitor without a password": 401, "a visitor's password": 200, CHAT: 200,
    "a stranger's decision": 500, "a solution's decision": 500, "a visitor's decision": 500,
}


@dataclass
class Browser:
    """Each of its requests goes to either instance, so they must accept each other's challenges and cookies."""

    instances: list[Ports]
    # Takes the name of a step, its status, the statuses that are allowed, and the response.
    count: Callable[[str, int, tuple[int, ...], str], None]
    check: Callable[[bool, str, str], None]

    def visit(self) -> None:
        address = {"X-Forwarded-For": any_address()}
        password = basic("ann", STAFF_PASSWORD)
        page = self.ask("a stranger's page", SITE, address | PAGE, shows=CHALLENGE)
        self.ask("a stranger's file", f"{SITE}app.js", address)
        self.ask("a stranger's password", STAFF, address | PAGE | password, shows=CHALLENGE)
        self.ask("a stranger's chat", CHAT, address, PROMPT)
        self.decide("a stranger's decision", address | PAGE)

        solution = solve(page, SITE)
        if not solution:
            return
        # A proxy would take the 204 of a right solution for permission to forward the request.
        self.decide("a solution's decision", address | solution.headers)
        solved = self.ask("a solution", solution.target, address | solution.headers, "", shows="weir_visitor=")
        value = solved.partition("weir_visitor=")[2].partition(";")[0]
        self.ask("a forged cookie", SITE, address | PAGE | {"Cookie": f"weir_visitor={value[::-1]}"}, shows=CHALLENGE)

        visitor = address | {"Cookie": f"weir_visitor={value}"}
        self.ask("a visitor's page", SITE, visitor | PAGE, shows="The guarded")
        self.ask("a visitor without a password", STAFF, visitor | PAGE, shows="Basic realm")
        self.ask("a visitor's password", STAFF, visitor | PAGE | password, shows=f"{STAFF} by ann")
        # Only the first instance keeps its metrics through a run, and they have the tokens of these chats.
        self.exchange(CHAT, self.instances[0].plain, CHAT, visitor, PROMPT, "completion_tokens")
        self.decide("a visitor's decision", visitor | PAGE)

    def ask(self, step: str, path: str, headers: dict[str, str], body: str | None = None, shows: str = "") -> str:
        return self.exchange(step, random.choice(self.instances).plain, path, headers, body, shows)

    def decide(self, step: str, headers: dict[str, str]) -> None:
        """A `decide` listener cannot send the challenge. It must fail, and never skip the rule."""
        original = {"Method": "GET", "Uri": "/guarded/decided", "Host": "a", "Proto": "http"}
        forwarded = {f"X-Forwarded-{name}": value for name, value in original.items()}
        self.exchange(step, random.choice(self.instances).decide, "/", headers | forwarded, None, "")

    def exchange(self, step: str, port: int, path: str, headers: dict[str, str], body: str | None, shows: str) -> str:
        with connect(port) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            text = f"{response.headers}{response.read().decode()}"
        self.count(step, response.status, (STEPS[step],), text)
        self.check(response.status != STEPS[step] or shows in text, f"{step} did not show {shows}", text)
        return text
