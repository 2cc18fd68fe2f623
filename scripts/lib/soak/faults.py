"""What is done to the fleet, in turn. Each ends the run if it does not have its effect."""

from __future__ import annotations

import contextlib
import http.client
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable

from lib.rig import is_running, number, wait_until
from lib.soak.clients import CHAT, Clients
from lib.soak.fleet import HUNG, Fleet, Ports, api, ask, connect
from lib.soak.full_disk import flood_with_a_full_disk
from lib.soak.streams import stream_through
from lib.soak.visits import RESET_ACCOUNTS

FLOODER = "192.0.2.1"
# Requests in flight end, and the state is saved every five seconds.
SECONDS_UNTIL_SAVED = 8
CROWD = [f"127.0.0.{last}" for last in range(3, 9)]


def visit_as(address: str, ports: Ports) -> http.client.HTTPResponse:
    with connect(ports.plain) as connection:
        connection.request("GET", "/robots.txt", headers={"X-Forwarded-For": address})
        return connection.getresponse()


def status_with_key(key: str, ports: Ports) -> int:
    with connect(ports.plain) as connection:
        connection.request("POST", "/costed", "{}", {"X-Forwarded-For": "10.0.0.1", "X-API-Key": key})
        return connection.getresponse().status


def times_reached(cap: str, ports: Ports) -> float:
    return number(r'weir_cap_reached_total\{cap="%s"\} (\d+)' % cap, ask(ports, "/metrics"))


def run_load(command: list[str]) -> str:
    flooder = ["-H", f"X-Forwarded-For: {FLOODER}"]
    return subprocess.run([*command, *flooder], check=True, capture_output=True, text=True, timeout=HUNG).stdout


def flood_one(ports: Ports) -> None:
    report = run_load(["wrk", "-t1", "-c32", "-d2s", f"http://127.0.0.1:{ports.plain}/"])
    if "Socket errors" in report or "Non-2xx" not in report:
        raise SystemExit(f"a flood was not answered and refused:\n{report}")


class Faults:
    def __init__(self, fleet: Fleet, clients: Clients) -> None:
        self.fleet = fleet
        self.clients = clients
        self.resets = 0
        self.flushes = 0
        # The processes that upgrades have replaced.
        self.retired: list[int] = []

    def in_turn(self) -> list[Callable[[], None]]:
        return [
            self.reload, self.kill_upstream, self.upgrade, self.flood, self.freeze_redis, self.flood_over_http2,
            self.fill_upstream, self.restart_redis, self.fail_key_service, self.upgrade_under_streams, self.fill_disk,
            self.operate, self.empty_redis, self.reconnect, self.cut_off_redis, self.crowd, self.kill_instance,
        ]

    def reload(self) -> None:
        self.fleet.edition += 1
        edition = str(self.fleet.edition)
        for ports in self.fleet.ports:
            self.fleet.scratch.write(f"{ports.plain}.yaml", self.fleet.config(ports))
            wait_until("the edit is in force", lambda: visit_as("10.0.0.1", ports).getheader("X-Edition") == edition)

    def kill_upstream(self) -> None:
        backends, index = self.fleet.backends, random.randrange(2)
        backends[index].process.kill()
        backends[index].process.wait()
        time.sleep(2)
        backends[index] = self.fleet.scratch.backend(None, backends[index].port)

    def upgrade(self) -> None:
        self.retired.append(self.fleet.upgraded.pid)
        self.fleet.upgraded.upgrade()

    def freeze_redis(self) -> None:
        self.fleet.redis.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(3)
        finally:
            self.fleet.redis.process.send_signal(signal.SIGCONT)

    def cut_off_redis(self) -> None:
        if int(self.fleet.redis_cli("CLIENT", "KILL", "TYPE", "normal")) < len(self.fleet.ports):
            raise SystemExit("an instance had no connection to Redis")

    def restart_redis(self) -> None:
        """It keeps its data, and forgets its scripts."""
        redis = self.fleet.redis
        self.fleet.redis_cli("SHUTDOWN", "SAVE")
        redis.process.wait(HUNG)
        time.sleep(1)
        self.fleet.redis = self.fleet.scratch.redis(None, redis.port)

    def empty_redis(self) -> None:
        self.flushes += 1
        self.fleet.redis_cli("FLUSHALL")

    def kill_instance(self) -> None:
        """During a model's answer, whose hold must be released. What a crash may lose has been saved by then."""
        fleet, ports = self.fleet, self.fleet.ports[1]
        with self.clients.paused():
            time.sleep(SECONDS_UNTIL_SAVED)
            with socket.create_connection(("127.0.0.1", ports.plain), HUNG) as link:
                link.sendall(CHAT.replace("X-API-Key: free", "X-API-Key: listed").encode())
                link.recv(1)
                os.kill(fleet.upgraded.pid, signal.SIGKILL)
            wait_until("it has died", lambda: not is_running(fleet.upgraded.pid))
            fleet.upgraded = fleet.scratch.weir(fleet.binary, fleet.config(ports), ports.plain, None)
            wait_until("it has its certificate", lambda: bool(fleet.authority.shown_on(ports.tls)))

    def fail_key_service(self) -> None:
        """For longer than an answer is kept. The key that was good must stay good."""
        self.fleet.tell_application("/keys/fail")
        time.sleep(6)
        for ports in self.fleet.ports:
            statuses = [status_with_key(key, ports) for key in ("verified", "stranger")]
            if statuses != [200, 503]:
                raise SystemExit(f"without the key service, a good key and a strange one got {statuses}")
        self.fleet.tell_application("/keys/recover")
        for ports in self.fleet.ports:
            wait_until("the key service is asked again", lambda: status_with_key("stranger", ports) == 401)

    def flood(self) -> None:
        for ports in self.fleet.ports:
            flood_one(ports)

    def fill_disk(self) -> None:
        flood_with_a_full_disk(self.fleet, flood_one)

    def upgrade_under_streams(self) -> None:
        stream_through(self.upgrade, self.fleet)

    def fill_upstream(self) -> None:
        self.flood_over_http2("/slow")

    def flood_over_http2(self, path: str = "/queue") -> None:
        for ports in self.fleet.ports:
            report = run_load(["h2load", "-c4", "-m64", "-n2000", f"https://127.0.0.1:{ports.tls}{path}"])
            if "protocol: h2" not in report or number(r"(\d+) errored", report) or not number(r"(\d+) 4xx", report):
                raise SystemExit(f"a flood over HTTP/2 was not answered and refused:\n{report}")

    def reconnect(self) -> None:
        """A flood with a new connection for each request, until accepts are deferred, and then an upgrade."""
        ports = self.fleet.ports[1]

        def has_deferred() -> bool:
            for _ in range(300):
                with connect(ports.plain, source="127.0.0.2") as connection:
                    connection.request("GET", "/", headers={"Connection": "close"})
                    connection.getresponse().read()
            return "\nweir_accepts_deferred 1\n" in ask(ports, "/metrics")

        wait_until("accepts are deferred", has_deferred)
        self.upgrade()

    def crowd(self) -> None:
        """Fills the steady instance with idle connections, uploads in memory and on disk, and unread downloads."""
        upload = b"POST /upload HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n"
        self.clients.is_crowded = True
        self.reach_caps(["connections", "connections_per_ip"], CROWD, b"")
        self.reach_caps(["buffered"], CROWD, upload + bytes(60_000))
        self.reach_caps(["spilled"], CROWD[:1], upload + bytes(900_000))
        self.reach_caps(["buffered"], CROWD[:3], b"GET /download HTTP/1.1\r\nHost: a\r\n\r\n")
        time.sleep(1)
        self.clients.is_crowded = False

    def reach_caps(self, caps: list[str], sources: list[str], sent: bytes) -> None:
        ports = self.fleet.ports[0]
        before = {cap: times_reached(cap, ports) for cap in caps}

        def is_reached() -> bool:
            return all(times_reached(cap, ports) > before[cap] for cap in caps)

        # Weir ends a stalled connection after 2 s. On a busy machine, too few of one crowd may have stalled by then.
        def has_crowded() -> bool:
            with contextlib.ExitStack() as links:
                for source in sorted(sources * 60):
                    link = links.enter_context(socket.create_connection(("127.0.0.1", ports.plain), HUNG, (source, 0)))
                    # Weir closes some of these.
                    with contextlib.suppress(ConnectionError):
                        link.sendall(sent)
                deadline = time.monotonic() + 4
                wait_until("the crowd has had its time", lambda: is_reached() or time.monotonic() > deadline)
            return is_reached()

        wait_until(f"{sent[:14]!r} reaches the caps {caps}", has_crowded)

    def operate(self) -> None:
        """Gives orders at one instance, and sees them in force at the other."""
        desk, front = random.sample(self.fleet.ports, 2)
        address = f"192.0.2.{random.randrange(2, 250)}"
        # Its record is kept for that long even when it is lifted.
        api(desk, "block", {"ip": address, "for": "1min"})
        # Polling with a request would not do, since the block would end one in flight.
        wait_until("the block has spread", lambda: address in ask(front, "/v1/blocks"))
        if visit_as(address, front).status != 403:
            raise SystemExit("a blocked address was served")
        if "is blocked until" not in self.explain_live(address, front):
            raise SystemExit("`explain --live` does not know of a block")
        api(desk, "unblock", {"ip": address})
        wait_until("the block is lifted", lambda: visit_as(address, front).status == 200)

        api(desk, "grant", {"ip": address, "for": "2min", "limit": "per-ip", "rate": "777/s"})
        wait_until("a grant has spread", lambda: "777/s" in ask(front, "/v1/grants"))
        api(desk, "ungrant", {"ip": address})
        wait_until("the grant has ended", lambda: "777/s" not in ask(front, "/v1/grants"))

        # It lasts into the next flood, which then meets the fair share instead.
        api(desk, "grant", {"ip": FLOODER, "for": "45s", "limit": "per-ip", "rate": "5000/s"})
        wait_until("the grant has spread", lambda: "5000/s" in ask(front, "/v1/grants"))
        self.resets += 1
        for account in RESET_ACCOUNTS:
            api(desk, "reset", {"account": account})
        api(front, "top")
        api(front, "status")

    def explain_live(self, address: str, ports: Ports) -> str:
        config = self.fleet.scratch.folder / f"{ports.plain}.yaml"
        command = [self.fleet.binary, "explain", "--live", "-c", str(config), "--ip", address, "/robots.txt"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=HUNG).stdout
