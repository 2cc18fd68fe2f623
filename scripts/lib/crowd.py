"""Floods from several loopback addresses, a slow backend, and modest clients that keep count.

Each flood is bounded in connections and in time.
"""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

MODEST = [f"127.0.1.{last}" for last in range(1, 6)]
BACKEND_SECONDS, BACKEND_SLOTS, BIG = 0.05, 32, 4 << 20
REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
# The preface, a SETTINGS frame that closes every stream's window, and 256 requests for /big.
DEAF = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000006 04 00 00000000 0004 00000000") + b"".join(
    bytes.fromhex("00000b 01 05") + stream.to_bytes(4, "big") + b"\x82\x86\x04\x04/big\x01\x01a"
    for stream in range(1, 512, 2)
)
FAILURES = (OSError, EOFError, asyncio.TimeoutError)
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Outcome:
    served: float
    p99_seconds: float | None


async def serve_slowly(port: int) -> None:
    """Works on a few requests at once, and queues the rest. `/big` is a static file, and takes no slot."""
    slots, big = asyncio.Semaphore(BACKEND_SLOTS), memoryview(b"x" * 65536)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(*FAILURES), contextlib.closing(writer):
            while b"/big" not in await reader.readuntil(b"\r\n\r\n"):
                async with slots:
                    await asyncio.sleep(BACKEND_SECONDS)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % BIG)
            for _ in range(BIG // len(big)):
                writer.write(big)
                await writer.drain()
                await asyncio.sleep(0)

    await (await asyncio.start_server(serve, "127.0.0.1", port, backlog=4096)).serve_forever()


async def connect(source: str, port: int) -> Streams:
    return await asyncio.open_connection("127.0.0.1", port, local_addr=(source, 0))


async def status(streams: Streams) -> int:
    reader, writer = streams
    writer.write(REQUEST)
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0))
    return int(head[9:12])


async def requests(streams: Streams) -> None:
    while True:
        await status(streams)
        await asyncio.sleep(1 / 15)


async def idle(streams: Streams) -> None:
    await streams[0].read()


async def dripping(streams: Streams) -> None:
    reader, writer = streams
    writer.write(b"GET / HTTP/1.1\r\nHost: a\r\nX: ")
    while not reader.at_eof():
        writer.write(b"x")
        await writer.drain()
        await asyncio.sleep(1)


async def deaf(streams: Streams) -> None:
    streams[1].write(DEAF)
    await streams[0].read()


async def again_and_again(behave: Callable[[Streams], Awaitable[None]], source: str, port: int) -> None:
    while True:
        with contextlib.suppress(*FAILURES):
            streams = await connect(source, port)
            with contextlib.closing(streams[1]):
                await behave(streams)
        await asyncio.sleep(2)


async def visit(source: str, port: int, delay: float) -> float | None:
    """The time that one request on a new connection takes. None unless it gets 200 within two seconds."""
    async def ask() -> int:
        streams = await connect(source, port)
        with contextlib.closing(streams[1]):
            return await status(streams)

    await asyncio.sleep(delay)
    started = time.monotonic()
    with contextlib.suppress(*FAILURES):
        if await asyncio.wait_for(ask(), 2) == 200:
            return time.monotonic() - started
    return None


async def flood(
    behave: Callable[[Streams], Awaitable[None]], connections: int, addresses: int, port: int, flood_port: int,
    seconds: int,
) -> Outcome:
    """After three seconds of flood, each modest client sends two requests a second."""
    tasks = []
    for number in range(connections):
        tasks.append(asyncio.create_task(again_and_again(behave, f"127.0.2.{number % addresses + 1}", flood_port)))
        if number % 50 == 49:
            await asyncio.sleep(0.02)
    visits = await asyncio.gather(*(
        visit(MODEST[tick % len(MODEST)], port, 3 + tick / 10) for tick in range(10 * seconds)
    ))
    for task in tasks:
        task.cancel()
    times = [taken for taken in visits if taken is not None]
    p99 = statistics.quantiles(times, n=100, method="inclusive")[98] if len(times) > 1 else None
    return Outcome(len(times) / len(visits), p99)
