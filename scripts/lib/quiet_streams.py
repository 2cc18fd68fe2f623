"""A server that opens a WebSocket or an event stream, sends one message, and falls silent. It is given its port."""

import asyncio
import contextlib
import sys

WEBSOCKET = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n\x81\x05hello"
EVENTS = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nX-Accel-Buffering: no\r\n"
    b"Transfer-Encoding: chunked\r\n\r\nd\r\ndata: hello\n\n\r\n"
)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        writer.write(WEBSOCKET if b"websocket" in await reader.readuntil(b"\r\n\r\n") else EVENTS)
        await reader.read()
    writer.close()


async def main() -> None:
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]))).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
