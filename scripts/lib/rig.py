"""Processes on loopback for the benchmark, the soak and the training run. Each ends with the script."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
os.environ["PATH"] += ":/usr/sbin"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting until {what}")
        time.sleep(0.02)


def expect(what: str, seen: object, wanted: object) -> None:
    if seen != wanted:
        raise SystemExit(f"FAILED: {what}: {seen!r}, where {wanted!r} was due")
    print(f"ok: {what}", flush=True)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_running(pid: int) -> bool:
    """A process that has ended and that nobody has waited for is not."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def install(*packages: str) -> None:
    subprocess.run([ROOT / "scripts/install-tools", *packages], check=True)


def pinned(core: int | None, command: list[str]) -> list[str]:
    return command if core is None else ["taskset", "-c", str(core), *command]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log: Path
    # After an upgrade, the process that serves. It is no child of this one.
    successor: int | None = None

    @property
    def pid(self) -> int:
        return self.successor or self.process.pid

    def upgrade(self) -> None:
        """Has Weir hand over to whatever binary is now at the path that it was started from."""
        def successors() -> list[str]:
            return re.findall(r"process (\d+) has taken over", self.log.read_text())

        before = len(successors())
        os.kill(self.pid, signal.SIGUSR2)
        wait_until(f"{self.log} tells of an upgrade", lambda: len(successors()) > before)
        self.successor = int(successors()[-1])

    def cpu_seconds(self) -> float:
        """Of the threads that are alive. The scheduler counts in nanoseconds, and `stat` only in ticks."""
        total = 0
        for thread in Path(f"/proc/{self.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                total += int((thread / "schedstat").read_text().split()[0])
        return total / 1e9

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def descriptors(self, peer_ports: Container[int]) -> tuple[int, int]:
        """How many are connections to one of `peer_ports`, and how many are anything else."""
        targets = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(link))
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        sockets = {f"socket:[{row[9]}]" for row in rows if int(row[2].split(":")[1], 16) in peer_ports}
        connections = sum(target in sockets for target in targets)
        return connections, len(targets) - connections

    def stop(self) -> None:
        if self.successor:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.successor, signal.SIGTERM)
            wait_until("the successor stops", lambda: not is_running(self.pid))
            self.successor = None
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Rig:
    """A scratch folder, and the servers that were started in it."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self.stack = stack

    def write(self, name: str, text: str) -> str:
        (self.folder / name).write_text(text)
        return str(self.folder / name)

    def environment(self, port: int) -> dict[str, str]:
        """Gives each server a default `state_dir` of its own in the scratch folder, and not in the user's home."""
        inherited = {name: value for name, value in os.environ.items() if name != "STATE_DIRECTORY"}
        return inherited | {"XDG_STATE_HOME": str(self.folder / f"user-state-{port}")}

    def start(self, command: list[str], port: int, core: int | None) -> Server:
        log = self.folder / f"{port}.log"
        with log.open("ab") as out:
            process = subprocess.Popen(pinned(core, command), stdout=out, stderr=out, env=self.environment(port))
        server = Server(process, port, log)
        self.stack.callback(server.stop)
        wait_until(f"{command[0]} listens", lambda: is_listening(port) or server.process.poll() is not None)
        if server.process.poll() is not None:
            raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
        return server

    def nginx(self, http: str, port: int, core: int | None, connections: int = 16_000) -> Server:
        """One process, with `http` as the body of its http block."""
        # Not beside Weir's config, whose watcher each spilled body would wake.
        spills = self.folder / f"{port}.temp"
        temp = " ".join(f"{kind}_temp_path {spills};" for kind in "client_body proxy fastcgi uwsgi scgi".split())
        config = f"""
            daemon off; master_process off; pid {self.folder}/{port}.pid; error_log stderr crit;
            worker_rlimit_nofile 20000; events {{ worker_connections {connections}; }}
            http {{ access_log off; keepalive_requests 100000000; {temp} {http} }}"""
        return self.start(["nginx", "-e", "stderr", "-c", self.write(f"{port}.conf", config)], port, core)

    def backend(self, core: int | None, port: int | None = None) -> Server:
        """Answers `/big` with 64 KiB, `/page` with 8 KB of HTML, `/login` with 401, and all else with a few bytes."""
        port = port or free_port()
        # In a folder of its own, since each opening of a file beside Weir's config wakes its watcher.
        site = self.folder / f"{port}.site"
        site.mkdir(exist_ok=True)
        (site / "big").write_text("x" * 65536)
        locations = f"""
            location = /big {{ root {site}; error_page 405 =200 /big; }}
            location = /page {{ default_type text/html; return 200 "{"x" * 80}$page$page$page$page"; }}
            location = /login {{ return 401; }}
            location / {{ return 200 "hello\\n"; }}"""
        page = f"map '' $page {{ default {'x' * 1_980}; }}"
        return self.nginx(f"{page} server {{ listen 127.0.0.1:{port} backlog=4096; {locations} }}", port, core)

    def redis(self, core: int | None, port: int | None = None) -> Server:
        """Saves only when it is told to. One that is started on the same port loads that."""
        port = port or free_port()
        saving = ["--save", "", "--dir", str(self.folder), "--dbfilename", f"{port}.rdb"]
        return self.start(["redis-server", "--bind", "127.0.0.1", "--port", str(port), *saving], port, core)

    def weir(self, binary: str, config: str, port: int, core: int | None) -> Server:
        return self.start([binary, "run", "-c", self.write(f"{port}.yaml", config)], port, core)

    def python(self, module: str, core: int | None) -> Server:
        """One of the servers that are written in `scripts/lib`."""
        port = free_port()
        return self.start([sys.executable, f"{ROOT}/scripts/lib/{module}.py", str(port)], port, core)

    def certificate(self) -> tuple[str, str]:
        cert, key = str(self.folder / "cert.pem"), str(self.folder / "key.pem")
        if not Path(cert).exists():
            request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
            request += " -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE"
            subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
        return cert, key


@contextlib.contextmanager
def rig() -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="weir-") as folder, contextlib.ExitStack() as stack:
        yield Rig(Path(folder), stack)


def number(pattern: str, text: str) -> float:
    """The first group of `pattern` in a tool's output, or 0 where the tool leaves the line out."""
    found = re.search(pattern, text)
    return float(found.group(1)) if found else 0.0
