"""Two instances of Weir, and the servers around them."""

from __future__ import annotations

import base64
import contextlib
import gzip
import http.client
import json
import re
import string
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lib.authority import HOST, Authority
from lib.rig import Rig, free_port, number, wait_until
from lib.soak.application import HOOK_SECRET, digest

# The bucket whose exactness is checked: its rate for each second, and its burst.
RATE, BURST = 5, 50
GUESSES_AN_HOUR = 20
SLOTS = 8
# Those of the upstream `streams`. The limit in Redis has room for twice as many streams.
STREAM_SLOTS = SLOTS // 2
# A renewal starts at two thirds of this. The rest is room for orders that a fault interrupts.
CERTIFICATE_SECONDS = 180
# A request that takes this many seconds has hung.
HUNG = 20
EXTERNAL_ACCOUNT_KEY = base64.urlsafe_b64encode(b"the-soak-has-an-external-account-too").decode()
JWT_SECRET = "only-for-the-tokens-of-the-soak-users"
STAFF_PASSWORD = "only-for-the-soak"
# The last line of a file that is too large to be sent from memory.
END_OF_LARGE_FILE = "the end"


@dataclass
class Ports:
    """Those of one instance."""

    plain: int = field(default_factory=free_port)
    tls: int = field(default_factory=free_port)
    redirecting: int = field(default_factory=free_port)
    admin: int = field(default_factory=free_port)
    decide: int = field(default_factory=free_port)
    decision_api: int = field(default_factory=free_port)


def connect(port: int, source: str = "127.0.0.1") -> contextlib.closing[http.client.HTTPConnection]:
    """127.0.0.1 is a trusted proxy. Any other source is a client of its own."""
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, HUNG, (source, 0)))


def ask(ports: Ports, path: str, order: dict[str, str] | None = None) -> str:
    with connect(ports.admin) as connection:
        connection.request("POST" if order else "GET", path, json.dumps(order) if order else None)
        answer = connection.getresponse()
        if answer.status != 200:
            raise SystemExit(f"{path} gave {answer.status}: {answer.read()!r}")
        return answer.read().decode()


def api(ports: Ports, command: str, order: dict[str, str] | None = None) -> Any:
    return json.loads(ask(ports, f"/v1/{command}", order))


def metric(ports: Ports, name: str) -> float:
    """`name` includes the labels."""
    found = re.search(rf"^{re.escape(name)} (\S+)$", ask(ports, "/metrics"), re.MULTILINE)
    if not found:
        raise SystemExit(f"there is no metric {name}")
    return float(found[1])


def require(what: str, seen: object, wanted: object) -> None:
    """Ends the run unless the two are equal."""
    if seen != wanted:
        raise SystemExit(f"FAILED: {what}: {seen!r}, where {wanted!r} was due")


class Fleet:
    def __init__(self, scratch: Rig, binary: str) -> None:
        self.scratch = scratch
        self.binary = binary
        self.redis = scratch.redis(None)
        self.backends = [scratch.backend(None), scratch.backend(None)]
        self.model = scratch.python("model", None)
        self.application = scratch.python("soak/application", None)
        self.ports = [Ports(), Ports()]
        # Whichever instance orders, the first must give the proof.
        self.authority = Authority(
            scratch, CERTIFICATE_SECONDS, self.ports[0].redirecting, self.ports[0].tls, {"soak": EXTERNAL_ACCOUNT_KEY}
        )
        # For `localhost`, beside the certificate that is ordered.
        self.certificate_file, self.key_file = scratch.certificate()
        self.edition = 0
        scratch.write("page.html", "<p>{{status}} for {{path}}</p>")
        self.write_sites()
        # Only the second is ever upgraded, since a new process would hide a leak.
        self.steady, self.upgraded = (
            scratch.weir(binary, self.config(ports), ports.plain, None) for ports in self.ports
        )
        wait_until("both have a certificate", lambda: all(self.authority.shown_on(ports.tls) for ports in self.ports))

    def write_sites(self) -> None:
        """The folders of the routes with `files`, and the passwords of `auth`."""
        folder = self.scratch.folder
        for site in ("site", "handbook", "guarded"):
            (folder / site).mkdir()
            self.scratch.write(f"{site}/index.html", f"<p>The {site}</p>")
        self.scratch.write("site/large.txt", "a line\n" * 100_000 + END_OF_LARGE_FILE)
        self.scratch.write("site/app.js", "start()")
        self.scratch.write("guarded/app.js", "start()")
        (folder / "site/app.js.gz").write_bytes(gzip.compress(b"start()"))
        with (folder / "staff.htpasswd").open("w") as users:
            for user, flags in {"ann": "-nbB", "bob": "-nbm", "guessed": "-nbB"}.items():
                subprocess.run(["htpasswd", flags, user, STAFF_PASSWORD], check=True, stdout=users)

    def config(self, ports: Ports) -> str:
        return string.Template(Path(__file__).with_name("weir.yaml").read_text()).substitute(
            port=ports.plain, tls_port=ports.tls, redirecting_port=ports.redirecting, admin=ports.admin,
            decide_port=ports.decide, decision_api_port=ports.decision_api,
            host=HOST, directory=self.authority.directory, ca=self.authority.own_certificate,
            external_account_key=EXTERNAL_ACCOUNT_KEY, cert=self.certificate_file, key=self.key_file,
            jwt_secret=JWT_SECRET, hook_secret=HOOK_SECRET, redis=self.redis.port,
            application=self.application.port, model=self.model.port,
            backends=json.dumps([f"http://127.0.0.1:{backend.port}" for backend in self.backends]),
            listed_key=digest("listed"), free_key=digest("free"), expired_key=digest("expired"),
            rate=RATE, burst=BURST, slots=SLOTS, stream_slots=STREAM_SLOTS, guesses=GUESSES_AN_HOUR,
            edition=self.edition, per_ip=100 + self.edition % 2,
        )

    def sizes(self) -> Counter[str]:
        """Of all that must stay level."""
        sizes: Counter[str] = Counter()
        for name, weir in {"steady": self.steady, "upgraded": self.upgraded}.items():
            sizes[f"resident bytes of the {name} instance"] = weir.resident_bytes()
            sizes[f"descriptors of the {name} instance, but for upstreams"] = weir.descriptors(self.upstream_ports())[1]
        sizes["bytes in Redis"] = int(number(r"used_memory_dataset:(\d+)", self.redis_cli("INFO", "memory")))
        for file in self.scratch.folder.glob("state-*/**/*"):
            # A draft is there only while it is written.
            if file.suffix != ".new" and not file.name.startswith((".", "draft.")):
                kind = file.relative_to(self.scratch.folder).parts[1]
                with contextlib.suppress(FileNotFoundError):
                    sizes[f"bytes on disk in `{kind}`"] += file.stat().st_size
        return sizes

    def upstream_ports(self) -> list[int]:
        return [server.port for server in (*self.backends, self.model)]

    def upstream_connections(self) -> int:
        """Their number follows the latest flood, since idle ones are kept for 30 s. So it shows no trend."""
        return sum(weir.descriptors(self.upstream_ports())[0] for weir in (self.steady, self.upgraded))

    def tell_application(self, path: str) -> Any:
        with connect(self.application.port) as connection:
            connection.request("GET", path)
            return json.loads(connection.getresponse().read())

    def events(self, ports: Ports) -> list[dict[str, Any]]:
        """Those in the history of one instance."""
        return list(api(ports, "events")["events"])

    def undelivered(self, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Those of `events` that the webhook has not received, unchanged and with the right signature."""
        received = self.tell_application("/hook/received")
        return [event for event in events if received.get(event["id"]) != event]

    def redis_cli(self, *words: str) -> str:
        command = ["redis-cli", "-p", str(self.redis.port), *words]
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=HUNG).stdout
