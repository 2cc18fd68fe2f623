"""Clients of the `decide` listener and of the decision API. Each returns a status."""

from __future__ import annotations

import json
import random
import uuid
from typing import Any

from lib.soak.fleet import Ports, connect


def decision(ports: Ports) -> int:
    """Asks about a request as Caddy does."""
    original = {"Method": "GET", "Uri": "/decided", "Host": "a", "Proto": "http", "For": "10.0.0.1"}
    with connect(ports.decide) as connection:
        connection.request("GET", "/", headers={f"X-Forwarded-{name}": value for name, value in original.items()})
        return connection.getresponse().status


def call(ports: Ports, name: str, body: object) -> tuple[int, Any]:
    with connect(ports.decision_api) as connection:
        connection.request("POST", f"/v1/{name}", json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def job(ports: Ports) -> int:
    """Holds units and a slot. It settles most holds, and leaves the others to expire."""
    units: dict[str, object] = {"limit": "jobs", "units": 5, "hold": "2s"}
    # Ids are remembered for ten minutes. They are rare, so that their memory stays level enough.
    if random.random() < 0.01:
        units["id"] = uuid.uuid4().hex
    status, reply = call(ports, "take", [units, {"limit": "job-slots"}])
    if status != 200 or not reply["allowed"] or random.random() < 0.1:
        return status
    status, _ = call(ports, "settle", {"hold_id": reply["hold_id"], "units": 2})
    # A frozen Redis can delay the settlement until the hold has expired.
    return 200 if status == 404 else status
