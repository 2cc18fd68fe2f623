"""What scripts and programs can rely on in one build of Weir, as a set of lines."""

from __future__ import annotations

import hashlib
import http.client
import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from lib.rig import Rig, Server, free_port

KEY = "raw"


def config(port: int, admin: int, backend: Server, more: str = "") -> str:
    """Each algorithm admits 100 on its own path, and none gives any back during a run."""
    limits = {
        "bucket": "100/366d", "fixed": "100/366d, algorithm: fixed_window", "log": "100/366d, algorithm: sliding_log",
        "sliding": "100/366d, algorithm: sliding_window",
    }
    lines = [f"  {name}: {{ key: api_key, rate: {rate}, when: {{ path: /{name} }} }}" for name, rate in limits.items()]
    return f"""
listen: 127.0.0.1:{port}
admin: {{ listen: '127.0.0.1:{admin}' }}
secret: only-for-this-check
client_ip: {{ trusted_proxies: 127.0.0.1 }}
upstreams: {{ app: 'http://127.0.0.1:{backend.port}' }}
api_keys: {{ keys: {{ acme: {{ sha256: '{hashlib.sha256(KEY.encode()).hexdigest()}' }} }} }}
routes:
  - name: login
    path: [/login, /in]
    methods: POST
    login: {{ account: form.user, success: {{ status: 200 }}, per_account: 3/d, per_account_ip: 2/d }}
  - {{ name: rest }}
limits:
  plenty: {{ key: api_key, rate: 1/366d, burst: 100000000, when: {{ path: /plenty }} }}
{chr(10).join(lines)}
{more}
"""


def send(port: int, path: str, client: int = 1, body: str | None = None, cookie: str = "") -> tuple[int, str, bytes]:
    """The status, the cookie that is set, and the body."""
    headers = {"X-API-Key": KEY, "X-Forwarded-For": f"10.0.0.{client}", "Cookie": cookie}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("POST" if body else "GET", path, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.getheader("Set-Cookie", "").split(";")[0], answer.read()
    finally:
        connection.close()


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def fields(value: object, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield f"{path}.{name}"
            yield from fields(member, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")


def flags(binary: str) -> Iterator[str]:
    for command in re.findall(r"^  ([a-z]+)  ", output(binary, "--help").split("Options:")[0], re.M):
        yield f"command {command}"
        if command != "help":
            options = output(binary, command, "--help").split("Options:")[1].split("Example")[0]
            named = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", options, re.M)
            yield from (f"flag {command} {flag}" for pair in named for flag in pair if flag)


def settings(binary: str) -> Iterator[str]:
    """By name alone, since the schema may come to nest them in another way."""
    for path in fields(json.loads(output(binary, "schema")), ""):
        if found := re.search(r"\.properties\.(\w+)$", path):
            yield f"setting {found.group(1)}"


def functions(source: Path) -> Iterator[str]:
    """Those of `weir::limit`'s public types, with their arguments and results."""
    files = [re.sub(r"\s+", " ", file.read_text()) for file in source.glob("src/limit/*.rs")]
    for name in ["limiter", "quota", "time"]:
        (text,) = (text for text in files if re.search(rf"pub struct {name.title()}\b", text))
        for signature in re.findall(r"pub (?:const )?fn (.*?) \{", text):
            yield f"function {name} " + signature.replace("( ", "(").replace(", )", ")")


def served(binary: str, scratch: Rig, backend: Server) -> Iterator[str]:
    port, admin = free_port(), free_port()
    server = scratch.weir(binary, config(port, admin, backend), port, None)
    file = scratch.folder / f"{port}.yaml"
    for _ in range(101):
        refusal = send(port, "/bucket")[2]
    yield from fields(json.loads(refusal), "json refusal")
    for _ in range(3):
        send(port, "/login", body="user=pat")

    log = scratch.write("log", '{"time":1700000000,"ip":"10.0.0.1","path":"/bucket","api_key":"acme"}\n' * 101)
    for words in [
        "check", f"explain -H X-API-Key:{KEY} /bucket", f"replay {log}", "reload", "status", "top",
        "block --api-key acme --for 1h", "blocks", "why --api-key acme", "unblock --api-key acme",
        "reset --api-key acme",
    ]:
        command, *rest = words.split()
        yield from fields(json.loads(output(binary, command, "-c", file, "--json", *rest)), f"json {command}")
    decision = output(binary, "replay", "-c", file, "--decisions", log).splitlines()[-1]
    yield from fields(json.loads(decision), "json decision")
    for path, methods in json.loads(send(admin, "/v1/openapi.json")[2])["paths"].items():
        yield from (f"route {method} {path}" for method in methods)
    for name, labels in re.findall(r"^(weir_\w+)(?:\{(.*)\})? ", send(admin, "/metrics")[2].decode(), re.M):
        yield " ".join(["metric", name, *sorted(re.findall(r'(\w+)="', labels))])
    server.stop()


def of(binary: str, source: Path, scratch: Rig, backend: Server) -> set[str]:
    return {*flags(binary), *settings(binary), *functions(source), *served(binary, scratch, backend)}
