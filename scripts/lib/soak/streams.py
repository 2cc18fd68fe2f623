"""Holds streams open through an upgrade, under `max_in_flight: auto` and a concurrency limit in Redis."""

from __future__ import annotations

import contextlib
import http.client
from collections.abc import Callable

from lib.rig import wait_until
from lib.soak.application import FIRST_EVENT, LAST_EVENT
from lib.soak.fleet import SLOTS, STREAM_SLOTS, Fleet, Ports, api, connect, metric, require

IN_FLIGHT = 'weir_upstream_in_flight{upstream="streams"}'


def slots_in_redis(ports: Ports) -> int:
    """How many are taken."""
    [use] = [use for use in api(ports, "why?ip=127.0.0.1")["limits"] if use["limit"] == "stream-slots"]
    return SLOTS - int(use["left"])


def ask_for(path: str, ports: Ports, links: contextlib.ExitStack) -> http.client.HTTPResponse:
    connection = links.enter_context(connect(ports.plain))
    connection.request("GET", path, headers={"X-Forwarded-For": "10.0.0.1"})
    return connection.getresponse()


def open_streams(ports: Ports, links: contextlib.ExitStack) -> list[http.client.HTTPResponse]:
    """Opens one for each slot of the upstream."""
    streams = [ask_for("/stream", ports, links) for _ in range(STREAM_SLOTS)]
    require("the starts of the streams", {stream.read(len(FIRST_EVENT)) for stream in streams}, {FIRST_EVENT})
    return streams


def stream_through(upgrade: Callable[[], None], fleet: Fleet) -> None:
    """A silent stream frees its slot at the upstream, but keeps the one in Redis until it ends."""
    steady, upgraded = fleet.ports
    with contextlib.ExitStack() as links:
        streams = open_streams(upgraded, links)
        require("streams with a slot at the upstream", metric(upgraded, IN_FLIGHT), STREAM_SLOTS)
        # These wait until the first ones have been silent for 5 s.
        streams += open_streams(upgraded, links)
        require("slots in Redis before the upgrade", slots_in_redis(steady), SLOTS)
        upgrade()
        for ports in fleet.ports:
            require("one stream too many", ask_for("/stream", ports, links).status, 429)
            require("a request beside the streams", ask_for("/beside-streams", ports, links).status, 200)
        for _ in streams:
            fleet.tell_application("/streams/end-one")
        require("the ends of the streams", {stream.read() for stream in streams}, {LAST_EVENT})
    for ports in fleet.ports:
        wait_until("the streams' slots are back", lambda: slots_in_redis(ports) == metric(ports, IN_FLIGHT) == 0)
