"""Floods an instance whose disk is full and whose webhook is down, and upgrades it. No event may be lost.

It is an instance of its own, because the other two refuse so many requests that their one flood never ends.
"""

from __future__ import annotations

import errno
import json
from collections.abc import Callable
from pathlib import Path

from lib.rig import Server, wait_until
from lib.soak.application import HOOK_SECRET
from lib.soak.fleet import Fleet, Ports, api, connect, metric, require

EVENTS = ["block", "flood_began", "lockout", "quota_spent", "quota_warning"]
# Runs a command with a small disk on the folder `$0`. Only that command sees the disk, which ends with it.
ON_A_SMALL_DISK = [
    "unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m,mode=700 none "$0" && exec "$@"'
]


def start(fleet: Fleet, ports: Ports, disk: Path) -> Server:
    config = {
        "listen": f"127.0.0.1:{ports.plain}",
        "admin": {"listen": f"127.0.0.1:{ports.admin}"},
        "threads": 1,
        "state_dir": str(disk),
        "log": {"access": "off"},
        "client_ip": {"trusted_proxies": "127.0.0.1"},
        "events": {"webhook": f"http://127.0.0.1:{fleet.application.port}/hook", "secret": HOOK_SECRET},
        "upstreams": {"app": f"http://127.0.0.1:{fleet.backends[0].port}"},
        "limits": {
            "per-ip": {"key": "ip", "rate": "100/min", "lockout": "1min"},
            "daily": {"key": "ip", "rate": "4/d", "warn_at": "50%", "routes": "quota"},
        },
        "routes": [{"name": "quota", "path": "/quota"}, {"name": "rest"}],
    }
    command = [fleet.binary, "run", "-c", fleet.scratch.write("small-disk.yaml", json.dumps(config))]
    return fleet.scratch.start([*ON_A_SMALL_DISK, str(disk), *command], ports.plain, None)


def fill(file: Path) -> None:
    try:
        file.write_bytes(bytes(8 << 20))
    except OSError as error:
        require("the error of a full disk", error.errno, errno.ENOSPC)
    else:
        raise SystemExit("the small disk has room for too much")


def status_of(path: str, ports: Ports) -> int:
    with connect(ports.plain) as connection:
        connection.request("GET", path, headers={"X-Forwarded-For": "10.0.0.1"})
        return connection.getresponse().status


def flood_with_a_full_disk(fleet: Fleet, flood: Callable[[Ports], None]) -> None:
    ports, disk = Ports(), fleet.scratch.folder / "small-disk"
    disk.mkdir(exist_ok=True)
    weir = start(fleet, ports, disk)

    def filler() -> Path:
        return Path(f"/proc/{weir.pid}/root{disk}/filler")

    def types() -> list[str]:
        return sorted(event["type"] for event in fleet.events(ports))

    try:
        fill(filler())
        fleet.tell_application("/hook/fail")
        flood(ports)
        require("a quota in a flood", [status_of("/quota", ports) for _ in range(2)], [200, 200])
        wait_until("the quota has given a warning", lambda: "quota_warning" in types())
        require("the end of the quota", [status_of("/quota", ports) for _ in range(3)], [200, 200, 429])
        api(ports, "block", {"ip": "192.0.2.2", "for": "1min"})
        wait_until(f"a full disk's history has {EVENTS}", lambda: types() == EVENTS)
        wait_until("the status names the full disk", lambda: "No space left" in str(api(ports, "status")["problems"]))
        require("events that wait for the webhook", metric(ports, "weir_webhook_pending_events"), len(EVENTS))
        events = fleet.events(ports)

        weir.upgrade()
        require("a request after an upgrade on a full disk", status_of("/", ports), 200)
        fleet.tell_application("/hook/recover")
        wait_until("the webhook has a full disk's events", lambda: not fleet.undelivered(events))

        filler().unlink()
        wait_until("the status has no problem left", lambda: not api(ports, "status")["problems"])
        stored = "".join(file.read_text() for file in filler().parent.glob("history/*.events.*"))
        require("copies of each event on disk", [stored.count(event["id"]) for event in events], [1] * len(EVENTS))
        require("the events after a full disk", fleet.events(ports), events)
    finally:
        weir.stop()
    require("a panic on a full disk", "panicked" in weir.log.read_text(), False)
