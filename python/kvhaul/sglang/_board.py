"""The bootstrap server: where the ranks that have the same request meet, and hear of each other's end.

A router sends a request to a prefill and a decode server, with one room number. Each rank takes a seat,
and what it says goes to the ranks of the other side. Only requests with the same prompt meet, so a
guessed number gives nothing away.

The server greets a rank with its HTTP address. The rank's greeting has its `side`, `worker` and `patience`.
It then sends, each with its own number for the `seat`, `join`, `note` and `leave`.
It is sent `met` once the other side is there, a `note`, or the `cause` and `code` of the room's failure. An
empty message is a sign of life.
"""

from __future__ import annotations

import asyncio
import json
import time
from dataclasses import dataclass, field
from typing import Any

from .._engine.trust import Trust
from ._line import BEAT_SECONDS, Line, Message, start_loop

_OTHER = {"prefill": "decode", "decode": "prefill"}
_MAX_ROOMS = 65536
_MAX_RANKS = 1024
_MAX_NOTE_BYTES = 4096
# A rank that comes this late to a room that has failed is left to its own deadline.
_REMEMBERED_SECONDS = 60
# If a prefill and a decode request have the same room number but different prompts, we wait this long before
# we fail them. Each may yet be joined by its true other half.
_GRACE_SECONDS = 2


@dataclass(eq=False)
class _Room:
    number: int
    prompt: str
    since: float = field(default_factory=time.monotonic)
    requests: dict[str, str] = field(default_factory=dict)
    """Each side's id for the request, which is the same on all its ranks."""
    expected: dict[str, int] = field(default_factory=dict)
    """How many of each side's ranks have yet to come."""
    seats: dict[tuple[Line, int], str] = field(default_factory=dict)
    notes: dict[tuple[Line, int], tuple[str, Message]] = field(default_factory=dict)
    cause: str = ""
    code: str = ""

    def fail(self, cause: str, code: str = "peer_lost") -> None:
        if not self.cause:
            self.cause, self.code = cause, code
            for line, seat in self.seats:
                self.tell_failure(line, seat)

    def tell_failure(self, line: Line, seat: int) -> None:
        line.send({"seat": seat, "cause": self.cause, "code": self.code})


class Board:
    def __init__(self, host: str, port: int, workers: int, http_port: int, trust: Trust) -> None:
        """`workers` is the number of this prefill server's ranks, with all its replicas."""
        self._http_port, self._trust = http_port, trust
        self._rooms: dict[int, list[_Room]] = {}
        self._count = 0
        self._lines: dict[int, set[Line]] = {worker: set() for worker in range(workers)}
        self._lost: dict[int, str] = {}
        """For each prefill rank that has lost its last line: the cause."""
        loop = start_loop()
        listening = asyncio.start_server(self._serve, host, port, backlog=4096)
        self.server = asyncio.run_coroutine_threadsafe(listening, loop).result()
        self._sweeping = asyncio.run_coroutine_threadsafe(self._sweep(), loop)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = Line(reader, writer, 5, self._trust.terms(), dialed=False)
        hello, seats = dict[str, Any](), dict[int, _Room]()

        def take(message: Message) -> None:
            if not hello:
                if message["side"] not in _OTHER:
                    raise ValueError(message)
                line.patience, worker = float(message["patience"]), int(message["worker"])
                hello.update(side=message["side"], name=f"{message['side']} worker {worker}")
                if hello["side"] == "prefill":
                    self._lines[worker].add(line)
                    self._lost.pop(worker, None)
            elif (seat := int(message["seat"])) not in seats:
                if "join" in message and (room := self._join(line, seat, hello["side"], message["join"])):
                    seats[seat] = room
            elif "note" in message:
                self._pass_on(seats[seat], (line, seat), message["note"])
            else:
                cause, code = str(message["leave"]), str(message["code"])
                self._leave(seats.pop(seat), line, seat, cause and f"{hello['name']}: {cause}", code)

        cause = await line.listen({"server": [writer.get_extra_info("sockname")[0], self._http_port]}, take)
        cause = f"{hello.get('name')} {cause}"
        for seat, room in seats.items():
            self._leave(room, line, seat, cause, "peer_lost")
        for worker, lines in self._lines.items():
            if lines == {line}:
                self._lost[worker] = cause
            lines.discard(line)

    def _join(self, line: Line, seat: int, side: str, join: Message) -> _Room | None:
        number, prompt = int(join["room"]), str(join["prompt"])
        request, ranks = str(join["request"]), int(join["ranks"])
        alike = [room for room in self._rooms.get(number, ()) if room.prompt == prompt]
        ours = [room for room in alike if room.requests.get(side) == request and room.expected[side] > 0]
        vacant = [room for room in alike if side not in room.requests]
        if not 0 < ranks <= _MAX_RANKS or not (ours or vacant or self._count < _MAX_ROOMS):
            line.send({"seat": seat, "cause": "the bootstrap server has too many requests", "code": "busy"})
            return None
        room = min(ours or vacant or [self._open(number, prompt)], key=lambda room: bool(room.cause))
        first_of_its_side = side not in room.requests
        room.requests[side], room.expected[side] = request, room.expected.get(side, ranks) - 1
        room.seats[line, seat] = side
        if len(room.requests) == 2:
            for listener, number in room.seats if first_of_its_side else [(line, seat)]:
                listener.send({"seat": number, "met": True})
        for speaker, note in room.notes.values():
            if speaker != side:
                line.send({"seat": seat, "note": note})
        if room.cause:
            room.tell_failure(line, seat)
        return room

    def _open(self, number: int, prompt: str) -> _Room:
        self._count += 1
        self._rooms.setdefault(number, []).append(room := _Room(number, prompt))
        return room

    def _close(self, room: _Room) -> None:
        self._count -= 1
        self._rooms[room.number].remove(room)
        if not self._rooms[room.number]:
            del self._rooms[room.number]

    def _pass_on(self, room: _Room, origin: tuple[Line, int], note: Message) -> None:
        if origin in room.notes or len(json.dumps(note)) > _MAX_NOTE_BYTES:
            raise ValueError("a seat has one short note")
        room.notes[origin] = (speaker := room.seats[origin]), note
        for (line, seat), side in room.seats.items():
            if side != speaker:
                line.send({"seat": seat, "note": note})

    def _leave(self, room: _Room, line: Line, seat: int, cause: str, code: str) -> None:
        del room.seats[line, seat]
        if cause:
            room.fail(cause, code)
        room.since = time.monotonic()
        if not room.seats and list(room.expected.values()) == [0, 0]:
            self._close(room)

    async def _sweep(self) -> None:
        """Fails the requests whose other half will not come, and forgets old failures."""
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            now = time.monotonic()
            for rooms in list(self._rooms.values()):
                alone = [r for r in rooms if len(r.requests) == 1 and now - r.since > _GRACE_SECONDS]
                alone = [room for room in alone if not room.cause]
                if len({side for room in alone for side in room.requests}) > 1:
                    for room in alone:
                        cause = "the two servers have different prompts: compare their tokenizers"
                        room.fail(cause, "bad_params")
                for room in list(rooms):
                    if self._lost and room.expected.get("prefill") != 0:
                        room.fail(min(self._lost.values()))
                    if not room.seats and now - room.since > _REMEMBERED_SECONDS:
                        self._close(room)
