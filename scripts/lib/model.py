"""A model server that streams 200 events, a millisecond apart, and then their usage. It is given its port."""

import asyncio
import json
import re
import sys


def chunk(event: object) -> bytes:
    text = f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
    return f"{len(text):x}\r\n{text}\r\n".encode()


ABOUT = {"id": "chatcmpl-0123456789abcdef", "object": "chat.completion.chunk", "created": 1, "model": "small-1"}
DELTA = chunk({**ABOUT, "choices": [{"index": 0, "delta": {"content": " word"}, "finish_reason": None}]})
USAGE = chunk({**ABOUT, "choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 200}})


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            length = re.search(rb"content-length: (\d+)", (await reader.readuntil(b"\r\n\r\n")).lower())
            await reader.readexactly(int(length.group(1)) if length else 0)
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
            for _ in range(200):
                writer.write(DELTA)
                await writer.drain()
                await asyncio.sleep(0.001)
            writer.write(USAGE + b"0\r\n\r\n")
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main() -> None:
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]))).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
