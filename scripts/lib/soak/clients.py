"""The traffic that goes on through every fault, and what came of it."""

from __future__ import annotations

import contextlib
import http.client
import random
import socket
import ssl
import textwrap
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from datetime import datetime, timezone

from lib import challenge
from lib.soak.decisions import decision, job
from lib.soak.fleet import HUNG, Fleet, Ports, connect
from lib.soak.strangers import STEPS, Browser
from lib.soak.visits import PROMPT, VISITS, Visit, any_address

# What a request gets if its upstream dies under it. Any may, but only rarely.
UPSTREAM_DIED = 502
# Each problem is described in full this many times, and after that only counted.
REPORTS_OF_A_PROBLEM = 5
OPEN_TUNNEL = "GET /tunnel HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"
# What a client sends before it falls silent. Weir reads the first body, buffers the second and streams the third.
STALLS = [
    "GET / HT",
    *(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\nx" for path in ("/login", "/upload", "/big")),
    OPEN_TUNNEL,
]
DOWNLOAD = "GET /site/large.txt HTTP/1.1\r\nHost: a\r\n\r\n"
CHAT = f"POST /chat HTTP/1.1\r\nHost: a\r\nX-API-Key: free\r\nContent-Length: {len(PROMPT)}\r\n\r\n{PROMPT}"


class Clients:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.answers: Counter[tuple[str, int]] = Counter()
        self.problems: Counter[str] = Counter()
        # The name of each of the latest faults, and when it began.
        self.latest_faults: deque[tuple[str, float]] = deque(maxlen=3)
        self.counting = threading.Lock()
        self.stopped = threading.Event()
        # Cleared while an instance is being killed.
        self.may_send = threading.Event()
        self.may_send.set()
        # Set while the caps on memory are reached, when responses go uncompressed.
        self.is_crowded = False
        # The soak's small `max_buffered` has room for few encoders, and a further response would go uncompressed.
        self.compressing = threading.Lock()
        # The requests that need a connection of their own, and the status that is due to each.
        self.edge_visits: dict[Callable[[Ports], int], int] = {
            self.tunnel: 101, self.to_https: 308, self.https: 200, self.https_by_file: 200,
            decision: 200, job: 200,
        }
        # This compiles the solver, which would otherwise hold up a visit for seconds.
        challenge.library()
        self.trusting_the_file = ssl.create_default_context(cafile=fleet.certificate_file)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        work: list[Callable[[], None]] = [
            *[self.modest] * 4, *[self.stalling] * 4, self.leaving, self.at_the_edge, self.browsing
        ]
        threads = [threading.Thread(target=client, daemon=True) for client in work]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.check(all(thread.is_alive() for thread in threads), "a client ended early")
            self.stopped.set()
            for thread in threads:
                thread.join()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.may_send.clear()
        try:
            yield
        finally:
            self.may_send.set()

    def note_fault(self, name: str) -> None:
        with self.counting:
            self.latest_faults.append((name, time.monotonic()))

    def check(self, holds: bool, problem: str, detail: str = "") -> None:
        """Prints a problem at once, with the time, the latest faults and `detail`, such as the response."""
        if holds:
            return
        with self.counting:
            self.problems[problem] += 1
            if self.problems[problem] > REPORTS_OF_A_PROBLEM:
                return
            faults = [f"{name} {time.monotonic() - began:.3f} s ago" for name, began in reversed(self.latest_faults)]
            print(f"{datetime.now(timezone.utc).isoformat(timespec='milliseconds')} {problem}")
            print(textwrap.indent(f"faults began: {', '.join(faults)}\n{detail[:2000]}".strip(), "    "), flush=True)

    def count(self, name: str, status: int, allowed: tuple[int, ...], detail: str = "") -> None:
        with self.counting:
            self.answers[name, status] += 1
        self.check(status in allowed or status == UPSTREAM_DIED, f"{name} gave {status}", detail)

    def answers_so_far(self) -> Counter[tuple[str, int]]:
        with self.counting:
            return self.answers.copy()

    def due(self) -> dict[str, int]:
        """The status that each kind of request is there to get."""
        at_the_edge = {visit.__name__: status for visit, status in self.edge_visits.items()}
        return {visit.path: visit.statuses[0] for visit in VISITS} | at_the_edge | STEPS

    def modest(self) -> None:
        """Keeps a connection to each instance, as a trusted proxy in front of them would."""
        connections = [http.client.HTTPConnection("127.0.0.1", ports.plain, HUNG) for ports in self.fleet.ports]
        weights = [visit.weight for visit in VISITS]
        while not self.stopped.wait(0.01):
            if not self.may_send.is_set():
                for connection in connections:
                    connection.close()
                self.may_send.wait()
            connection = random.choice(connections)
            [visit] = random.choices(VISITS, weights)
            try:
                with contextlib.ExitStack() as held:
                    if "Accept-Encoding" in visit.headers:
                        held.enter_context(self.compressing)
                    self.pay(visit, connection)
            except (OSError, http.client.HTTPException) as error:
                self.check(False, f"{visit.path}: {error!r}")
                connection.close()

    def pay(self, visit: Visit, connection: http.client.HTTPConnection) -> None:
        body = random.choice(visit.bodies) if visit.bodies else None
        address, sent = any_address(), time.monotonic()
        headers = {"X-Forwarded-For": address, "X-API-Key": random.choice(["listed", "verified"])}
        connection.request("POST" if body else "GET", visit.path, body, headers | visit.headers)
        answer = connection.getresponse()
        try:
            text = f"{answer.headers}{answer.read().decode('latin-1')}"
        except http.client.IncompleteRead:
            self.count(visit.path, UPSTREAM_DIED, visit.statuses)
            connection.close()
            return
        instance = "steady" if connection.port == self.fleet.ports[0].plain else "upgraded"
        detail = f"{address} asked the {instance} instance, which took {time.monotonic() - sent:.3f} s\n{text}"
        self.count(visit.path, answer.status, visit.statuses, detail)
        if answer.status == visit.statuses[0] and not (self.is_crowded and "Accept-Encoding" in visit.headers):
            self.check(visit.shows.lower() in text.lower(), f"{visit.path} did not show {visit.shows}", detail)

    def browsing(self) -> None:
        """Comes as a new stranger each time, and solves the challenge."""
        browser = Browser(self.fleet.ports, self.count, self.check)
        while not self.stopped.wait(1):
            self.may_send.wait()
            try:
                browser.visit()
            except (OSError, http.client.HTTPException) as error:
                self.check(False, f"a browser: {error!r}")

    def stalling(self) -> None:
        while not self.stopped.is_set():
            self.send_and_leave(random.choice(STALLS), random.uniform(0, 4))

    def leaving(self) -> None:
        """Hangs up in the middle of a model's answer, and of a file."""
        while not self.stopped.wait(2):
            self.send_and_leave(CHAT, 0.1)
            self.send_and_leave(DOWNLOAD, 0.01)

    def send_and_leave(self, text: str, seconds: float) -> None:
        self.may_send.wait()
        with socket.create_connection(("127.0.0.1", random.choice(self.fleet.ports).plain)) as link:
            link.sendall(text.encode())
            self.stopped.wait(seconds)

    def at_the_edge(self) -> None:
        while not self.stopped.wait(0.1):
            self.may_send.wait()
            for visit, due in self.edge_visits.items():
                try:
                    self.count(visit.__name__, visit(random.choice(self.fleet.ports)), (due,))
                except (OSError, http.client.HTTPException) as error:
                    self.check(False, f"{visit.__name__}: {error!r}")

    def tunnel(self, ports: Ports) -> int:
        with socket.create_connection(("127.0.0.1", ports.plain), HUNG) as link:
            link.sendall(OPEN_TUNNEL.encode())
            with http.client.HTTPResponse(link) as answer:
                answer.begin()
            if answer.status == 101:
                link.sendall(b"echo")
                link.shutdown(socket.SHUT_WR)
                self.check(link.recv(4, socket.MSG_WAITALL) == b"echo", "a tunnel lost its bytes")
            return answer.status

    def to_https(self, ports: Ports) -> int:
        with connect(ports.redirecting) as connection:
            connection.request("GET", "/")
            return connection.getresponse().status

    def https(self, ports: Ports) -> int:
        """Its handshake fails if the certificate has run out."""
        with connect(ports.tls) as connection:
            connection.sock = self.fleet.authority.connect(ports.tls)
            connection.request("GET", "/old/page")
            return connection.getresponse().status

    def https_by_file(self, ports: Ports) -> int:
        with connect(ports.tls) as connection:
            connection.connect()
            connection.sock = self.trusting_the_file.wrap_socket(connection.sock, server_hostname="localhost")
            connection.request("GET", "/old/page")
            return connection.getresponse().status
