"""A connection that carries lines of JSON, and ends when its peer falls silent."""

from __future__ import annotations

import asyncio
import json
import threading
import time
from collections.abc import Callable
from typing import Any

from .._process import unpinned

VERSION = 1
BEAT_SECONDS = 0.25
_MAX_UNSENT_BYTES = 16 << 20

Message = dict[str, Any]


def start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    with unpinned():
        threading.Thread(target=loop.run_forever, name="kvhaul-rooms", daemon=True).start()
    return loop


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, patience: float) -> None:
        self.patience = patience
        self._reader, self._writer = reader, writer
        self._silence = 0.0
        self._cause = ""

    def send(self, message: Message) -> None:
        if self._writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.end("does not read")
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    def end(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._writer.transport.abort()

    async def listen(self, take: Callable[[Message], None]) -> str:
        """Returns what became of the peer. `take` raises for a message that makes no sense."""
        beating = asyncio.ensure_future(self._beat())
        try:
            while line := await self._reader.readline():
                self._silence = 0
                if message := json.loads(line):
                    take(message)
        except OSError:
            pass
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
            self.end("does not speak this version of kvhaul's protocol")
        finally:
            beating.cancel()
            self.end("has closed its connection")
        return self._cause

    async def _beat(self) -> None:
        while self._silence < max(self.patience, 4 * BEAT_SECONDS):
            self.send({})
            began = time.monotonic()
            await asyncio.sleep(BEAT_SECONDS)
            self._silence += min(time.monotonic() - began, 2 * BEAT_SECONDS)  # More was our own pause.
        self.end(f"has been silent for {self.patience:g} s")
