"""A botnet of 100,000 addresses scrapes a slow site behind `fair: visitor`, while people and a crawler use it.

Everything is on loopback, and ends after a set time. Clients state their addresses in X-Forwarded-For. The bots ask for
20 times the backend's capacity, and people for a fifth of it.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass

from lib.challenge import Redemption, library, solve
from lib.crowd import FAILURES, Streams
from lib.rig import free_port, rig

WORKERS, SERVICE_SECONDS = 10, 0.1
CAPACITY = WORKERS / SERVICE_SECONDS
ASSETS, REGULARS, BOT_ADDRESSES = 50, 200, 100_000
# The most connections that are open at once. A bot's request that finds none free is not sent.
MAX_CONNECTIONS = 3_000
# In seconds. It is longer than a page may wait, and short enough for bots' cookies to reach it during a run.
RETURNING_AFTER = 10
CRAWLER_ADDRESS, CRAWLER_AGENT = "192.0.2.1", "Googlebot/2.1"
BOTS = ["none", "keep no cookies", "copy one cookie", "solve each time", "solve and keep", "claim Googlebot"]
CONFIG = """
listen: 127.0.0.1:{port}
state_dir: off
log: {{ access: off }}
client_ip: {{ trusted_proxies: 127.0.0.1 }}
visitors: {{ returning_after: {returning_after}s }}
crawlers: [{{ name: search, user_agent: "*Googlebot*", ranges: [{crawler}] }}]
upstreams: {{ app: {{ servers: 'http://127.0.0.1:{backend}', max_in_flight: auto, fair: visitor }} }}
"""


@dataclass
class Client:
    address: str
    agent: str = "Mozilla/5.0"
    cookie: str = ""


def address(network: int, number: int) -> str:
    return f"{network}.{number >> 16}.{number >> 8 & 255}.{number & 255}"


class Site:
    """The backend, and the clients' connections to Weir."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.workers = asyncio.Semaphore(WORKERS)
        self.idle: list[Streams] = []
        self.busy = 0
        self.counts: Counter[str] = Counter()
        self.bot_cookies: dict[str, str] = {}
        # The solver has one thread, so that it leaves a core to the others.
        self.solver = asyncio.Lock()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.CancelledError, *FAILURES), contextlib.closing(writer):
            while head := await reader.readuntil(b"\r\n\r\n"):
                async with self.workers:
                    await asyncio.sleep(SERVICE_SECONDS * random.uniform(0.5, 1.5))
                self.counts["work"] += 1
                kind = b"image/png" if head.startswith(b"GET /asset") else b"text/html"
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nContent-Length: 0\r\n\r\n" % kind)

    async def send(self, client: Client, line: str, headers: dict[str, str]) -> tuple[int, str]:
        """The status and the head of the response. The client keeps any cookie that it is given."""
        headers = headers | {"Host": "a", "X-Forwarded-For": client.address, "User-Agent": client.agent}
        headers |= {"Cookie": client.cookie} if client.cookie else {}
        text = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.busy += 1
        try:
            reader, writer = self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
            writer.write(f"{line} HTTP/1.1\r\n{text}\r\n".encode())
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"(?i)content-length: (\d+)", head)
            await reader.readexactly(int(length[1]) if length else 0)
        except FAILURES:
            return 0, ""
        finally:
            self.busy -= 1
        self.idle.append((reader, writer))
        if cookie := re.search(r"weir_visitor=[\w-]+", head):
            client.cookie = cookie[0]
        return int(head[9:12]), head

    async def page(self, client: Client, solves: Callable[[str], Awaitable[Redemption | None]] | None) -> bool:
        status, head = await self.send(client, "GET /", {"Accept": "text/html"})
        if status == 429 and solves and (redemption := await solves(head)):
            self.counts["solved"] += 1
            await self.send(client, f"{redemption.method} /", redemption.headers | {"Content-Length": "0"})
            status, _ = await self.send(client, "GET /", {"Accept": "text/html"})
        return status == 200

    async def person(self, regulars: list[Client]) -> None:
        is_regular = random.random() < 0.5
        client = random.choice(regulars) if is_regular else Client(address(11, random.getrandbits(24)))
        started = time.monotonic()
        is_served = await self.page(client, lambda head: asyncio.to_thread(solve, head))
        self.count("regulars" if is_regular else "newcomers", is_served and time.monotonic() - started < 10)
        if is_served:
            assets = await asyncio.gather(*(self.send(client, "GET /asset", {}) for _ in range(ASSETS)))
            self.count("whole pages", all(status == 200 for status, _ in assets))

    async def crawler(self) -> None:
        self.count("crawler", await self.page(Client(CRAWLER_ADDRESS, CRAWLER_AGENT), None))

    async def bot(self, kind: str, copied: str) -> None:
        if self.busy >= MAX_CONNECTIONS:
            return
        self.counts["bots"] += 1
        client = Client(address(12, random.randrange(BOT_ADDRESSES)))
        if kind == "claim Googlebot":
            client.agent = CRAWLER_AGENT
        elif kind == "copy one cookie":
            client.cookie = copied
        elif kind == "solve and keep" and self.bot_cookies and random.random() < 0.9:
            client.address, client.cookie = random.choice(list(self.bot_cookies.items()))
        await self.page(client, self.solve_if_free if kind.startswith("solve") else None)
        if client.cookie and len(self.bot_cookies) < 1_000:
            self.bot_cookies[client.address] = client.cookie

    async def solve_if_free(self, head: str) -> Redemption | None:
        if self.solver.locked():
            return None
        async with self.solver:
            return await asyncio.to_thread(solve, head)

    def count(self, name: str, is_good: bool) -> None:
        self.counts[name] += 1
        self.counts[f"good {name}"] += is_good


async def at_rate(rate: float, seconds: float, act: Callable[[], Coroutine[None, None, None]]) -> None:
    """Starts `act` at random moments, whether or not the earlier ones have ended."""
    due = time.monotonic()
    end = due + seconds
    running: set[asyncio.Task[None]] = set()
    while rate and (due := due + random.expovariate(rate)) < end and time.monotonic() < end:
        await asyncio.sleep(max(0.0, due - time.monotonic()))
        task = asyncio.create_task(act())
        running.add(task)
        task.add_done_callback(running.discard)
    await asyncio.gather(*running)


async def scrape(port: int, backend: int, kind: str, seconds: float) -> str:
    site = Site(port)
    async with await asyncio.start_server(site.serve, "127.0.0.1", backend, backlog=4096):
        regulars = [Client(address(10, number)) for number in range(REGULARS + 1)]
        for start in range(0, len(regulars), WORKERS // 2):
            await asyncio.gather(*(site.page(client, None) for client in regulars[start:start + WORKERS // 2]))
        copied = regulars.pop().cookie
        await asyncio.sleep(RETURNING_AFTER)
        site.counts.clear()
        await asyncio.gather(
            at_rate(CAPACITY / 5 / (1 + ASSETS), seconds, lambda: site.person(regulars)),
            at_rate(CAPACITY * 0.08, seconds, site.crawler),
            at_rate(0 if kind == "none" else 20 * CAPACITY, seconds, lambda: site.bot(kind, copied)),
        )
    counts = site.counts
    parts = (f"{counts['good ' + name]}/{counts[name]}" for name in ("regulars", "newcomers", "crawler", "whole pages"))
    rates = (f"{counts[name] / seconds:.0f}" for name in ("bots", "solved", "work"))
    return "".join(f"{figure:>12}" for figure in (*parts, *rates))


def measure(binary: str, seconds: float) -> None:
    # Compiling the solver takes seconds, which would count against the first newcomers.
    library()
    titles = ["regulars", "newcomers", "crawler", "whole pages", "bots/s", "solved/s", "backend/s"]
    print(f"\nA botnet before a backend that serves {CAPACITY:.0f} requests a second")
    print(f"{'The bots':18}" + "".join(f"{title:>12}" for title in titles))
    for kind in BOTS:
        with rig() as scratch:
            port, backend = free_port(), free_port()
            config = CONFIG.format(port=port, backend=backend, crawler=CRAWLER_ADDRESS, returning_after=RETURNING_AFTER)
            scratch.weir(binary, config, port, None)
            print(f"{kind:18}{asyncio.run(scrape(port, backend, kind, seconds))}", flush=True)
