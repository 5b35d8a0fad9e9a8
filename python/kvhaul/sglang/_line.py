"""Carries lines of JSON between servers that trust each other, and ends when the other falls silent.

Each end first sends the protocol's version and a nonce. Every later line begins with a signature, made with
the sender's secret over both nonces, the line's number and its text. An end says nothing but a greeting
until it has checked the other's. Without a secret, the other end must be this user's, on this machine.
"""

from __future__ import annotations

import asyncio
import hmac
import itertools
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._engine.trust import Terms, sign, unmapped
from .._process import unpinned

VERSION = 2
BEAT_SECONDS = 0.25
_MAX_UNSENT_BYTES = 16 << 20
_NONSENSE = (ArithmeticError, LookupError, RecursionError, TypeError, ValueError)

Message = dict[str, Any]


class _Stranger(Exception):
    """Its text completes a sentence about the other end."""


def start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    with unpinned():
        threading.Thread(target=loop.run_forever, name="kvhaul-rooms", daemon=True).start()
    return loop


class Line:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        patience: float,
        terms: Terms,
        dialed: bool,
    ) -> None:
        self.patience = patience
        self._reader, self._writer = reader, writer
        self._terms, self._dialed = terms, dialed
        self._accepted = terms.secrets  # Narrowed to one secret as soon as the other end has used it.
        self._nonces = ""
        self._sent, self._received = itertools.count(), itertools.count()
        self._silence = 0.0
        self._cause = ""

    def send(self, message: Message) -> None:
        """For use once `listen` has passed on the other end's greeting."""
        if self._writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.end("does not read")
        if not self._writer.is_closing():
            text = json.dumps(message).encode()
            signature = self._signature(self._terms.secrets[0], self._dialed, next(self._sent), text)
            self._writer.write(signature + b" " + text + b"\n")

    def end(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._writer.transport.abort()

    async def listen(self, greeting: Message, take: Callable[[Message], None]) -> str:
        """Returns what became of the peer. `take` gets its greeting first, and raises for nonsense."""
        beating = asyncio.ensure_future(self._beat())
        try:
            await self._exchange_nonces()
            self.send(greeting)
            while line := await self._reader.readline():
                self._silence = 0
                if message := self._checked(line):
                    take(message)
        except _Stranger as stranger:
            self.end(str(stranger))
        except OSError:
            pass
        except _NONSENSE:
            self.end("does not speak this version of kvhaul's protocol")
        finally:
            beating.cancel()
            self.end("has closed its connection")
        return self._cause

    async def _exchange_nonces(self) -> None:
        ours = secrets.token_hex(16)
        self._writer.write(json.dumps({"kvhaul": VERSION, "nonce": ours}).encode() + b"\n")
        if not (line := await self._reader.readline()):
            raise ConnectionError
        theirs = json.loads(line)
        if theirs["kvhaul"] != VERSION:
            raise ValueError(theirs)
        ends = self._writer.get_extra_info("peername"), self._writer.get_extra_info("sockname")
        if not self._terms.has_secret and os.geteuid() not in _owners(*ends):
            raise _Stranger("is not this user's on this machine, and other servers need a secret")
        self._nonces = json.dumps([ours, theirs["nonce"]] if self._dialed else [theirs["nonce"], ours])

    def _signature(self, secret: bytes, by_dialer: bool, number: int, text: bytes) -> bytes:
        return sign(secret, f"line {self._nonces} {by_dialer} {number}", text).encode()

    def _checked(self, line: bytes) -> Any:
        (signature, _, text), number = line.rstrip().partition(b" "), next(self._received)
        for secret in self._accepted:
            if hmac.compare_digest(signature, self._signature(secret, not self._dialed, number, text)):
                self._accepted = [secret]
                return json.loads(text)
        raise _Stranger("has sent a line that was changed on its way" if number else "has another secret")

    async def _beat(self) -> None:
        while self._silence < max(self.patience, 4 * BEAT_SECONDS):
            if self._nonces:
                self.send({})
            began = time.monotonic()
            await asyncio.sleep(BEAT_SECONDS)
            # Any longer time was a pause of our own.
            self._silence += min(time.monotonic() - began, 2 * BEAT_SECONDS)
        self.end(f"has been silent for {self.patience:g} s")


def _owners(local: Any, remote: Any) -> Iterator[int]:
    """Yields the user of the open TCP socket with those addresses, if this machine has one."""

    def address(text: str) -> tuple[object, int]:
        ip, port = text.split(":")
        packed = b"".join(int(ip[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(ip), 8))
        return unmapped(
            socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
        ), int(port, 16)

    wanted = [(unmapped(ip), port) for ip, port, *_ in (local, remote)]
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[1].endswith(f":{local[1]:04X}") and list(map(address, row[1:3])) == wanted and int(row[9]):
                yield int(row[7])
