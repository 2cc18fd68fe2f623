"""Solves Weir's challenge at native speed. docs/stored-data.md describes the format."""

from __future__ import annotations

import base64
import ctypes
import functools
import hashlib
import hmac
import itertools
import re
import struct
import subprocess
import tempfile
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

VERSION = 1
PUZZLES = 16
ITERATIONS = 500
LANES = 16
PRIMES = [n for n in range(2, 312) if all(n % divisor for divisor in range(2, n))]
# SHA-256's round constants and initial words: the fractions of the cube and square roots of the first primes.
CONSTANTS = struct.pack("72I", *(int(Decimal(prime) ** (Decimal(1) / root) % 1 * 2**32)
                                 for root, count in ((3, 64), (2, 8)) for prime in PRIMES[:count]))


class Redemption(NamedTuple):
    """The request that redeems a challenge. It has no body. Weir responds with 204 and sets `weir_visitor`."""

    method: str
    target: str
    headers: dict[str, str]


@functools.cache
def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("pbkdf2_lanes.c")
        flags = "-O3 -march=native -Wall -Wextra -Werror -shared -fPIC".split()
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/lanes.so"], check=True)
        return ctypes.CDLL(f"{folder}/lanes.so")


def first_words(password: bytes, salts: list[bytes]) -> tuple[int, ...]:
    """The first four bytes of PBKDF2 for each of 16 salts. The call releases the GIL."""
    key = (hashlib.sha256(password).digest() if len(password) > 64 else password).ljust(64, b"\0")
    digests = [struct.unpack(">8I", hmac.digest(password, salt + b"\0\0\0\1", "sha256")) for salt in salts]
    state = ctypes.create_string_buffer(struct.pack(f"{8 * LANES}I", *itertools.chain(*zip(*digests))))
    result = ctypes.create_string_buffer(4 * LANES)
    library().derive(CONSTANTS, struct.pack("16I", *struct.unpack(">16I", key)), state, ITERATIONS, result)
    return struct.unpack(f"{LANES}I", result.raw)


def answers(challenge: bytes, tries: int) -> list[int]:
    """The lanes are divided among the puzzles that are still open."""
    found: dict[int, int] = {}
    counters = [itertools.count() for _ in range(PUZZLES)]
    while unsolved := [puzzle for puzzle in range(PUZZLES) if puzzle not in found]:
        guesses = [(puzzle, next(counters[puzzle])) for puzzle in itertools.islice(itertools.cycle(unsolved), LANES)]
        words = first_words(challenge, [b"%d.%d" % guess for guess in guesses])
        found.update(guess for guess, word in zip(guesses, words) if word % tries == 0)
    return [found[puzzle] for puzzle in range(PUZZLES)]


def solve(response_head: str, target: str = "/") -> Redemption | None:
    """`response_head` is a response's headers, or just its Set-Cookie. Returns None if it is no challenge."""
    found = re.search(r"\bweir_challenge=([\w-]+)", response_head)
    if not found:
        return None
    challenge = found[1]
    version, tries, _ = base64.urlsafe_b64decode(challenge[:4])
    if version != VERSION:
        raise ValueError(f"the challenge has version {version}, and this solver knows version {VERSION}")
    solution = ".".join([challenge, *map(str, answers(challenge.encode(), tries))])
    return Redemption("POST", target, {"Weir-Solution": solution})
