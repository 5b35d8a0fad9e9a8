"""A rank's seats in the rooms of bootstrap servers. See _board.py."""

from __future__ import annotations

import asyncio
import itertools
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from .._engine.trust import Terms, Trust
from ._line import BEAT_SECONDS, Line, Message, start_loop

_IDLE_SECONDS = 60
_numbers = itertools.count()

Address = tuple[str, int]


@dataclass(eq=False)
class Seat:
    """Another thread adds to `notes`, and sets `server`, `met`, `code` and `cause`."""

    board: Address
    on_failure: Callable[[], None]
    """Called on that thread."""
    notes: list[Message] = field(default_factory=list)
    server: Address | None = None
    """The prefill server's HTTP address, as that server gave it. `board` will not do for this, since it comes
    from the request and may be a relay.
    """
    met: bool = False
    code: str = ""
    cause: str = ""
    number: int = field(default_factory=lambda: next(_numbers))

    def fail(self, cause: str, code: str = "peer_lost") -> None:
        if not self.cause:
            self.code, self.cause = code, cause
        self.on_failure()


@dataclass
class _Link:
    unsent: list[Message] = field(default_factory=list)
    seats: dict[int, Seat] = field(default_factory=dict)
    line: Line | None = None
    """Set once the server has proven itself."""
    server: Address | None = None
    idle: asyncio.TimerHandle | None = None

    def end(self) -> None:
        if self.line:
            self.line.end("was no longer in use")


class Seats:
    """Keeps one line to each bootstrap server in use. No method waits."""

    def __init__(self, side: str, worker: int, patience: float, trust: Trust) -> None:
        self._trust = trust
        self._hello = {"side": side, "worker": worker, "patience": patience}
        self._patience = patience
        self._links: dict[Address, _Link] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._home: Address | None = None
        self._loop = start_loop()

    def attend(self, board: Address) -> None:
        """Stays connected with or without seats, so that the server can tell when this rank is lost."""
        self._home = board
        self._loop.call_soon_threadsafe(self._link, board)

    def join(self, seat: Seat, room: int, prompt: str, request: str, ranks: int) -> None:
        join = {"room": room, "prompt": prompt, "request": request, "ranks": ranks}
        self._loop.call_soon_threadsafe(self._send, seat, {"join": join})

    def say(self, seat: Seat, note: Message) -> None:
        self._loop.call_soon_threadsafe(self._send, seat, {"note": note})

    def leave(self, seat: Seat, cause: str = "", code: str = "") -> None:
        """With a cause, the request fails on all ranks of both sides."""
        self._loop.call_soon_threadsafe(self._send, seat, {"leave": cause[:2000], "code": code})

    # The rest runs on the loop's thread.

    def _link(self, board: Address) -> _Link:
        if board not in self._links:
            self._links[board] = _Link()
            self._tasks.add(task := self._loop.create_task(self._keep(board)))
            task.add_done_callback(self._tasks.discard)
        return self._links[board]

    def _send(self, seat: Seat, message: Message) -> None:
        if "join" in message:
            joined = self._link(seat.board)
            joined.seats[seat.number], seat.server = seat, joined.server
        link = self._links.get(seat.board)
        if not link or seat.number not in link.seats:
            return  # It was lost with its line.
        (link.line.send if link.line else link.unsent.append)({"seat": seat.number, **message})
        if "leave" in message:
            del link.seats[seat.number]
        if link.idle:
            link.idle.cancel()
        if not link.seats and seat.board != self._home:
            link.idle = self._loop.call_later(_IDLE_SECONDS, link.end)

    async def _keep(self, board: Address) -> None:
        link = self._links[board]

        def take(message: Message) -> None:
            if not link.line:
                link.line, link.server = line, (str(message["server"][0]), int(message["server"][1]))
                for waiting in link.seats.values():
                    waiting.server = link.server
                while link.unsent:
                    line.send(link.unsent.pop(0))
            elif (seat := link.seats.get(message["seat"])) and "cause" in message:
                seat.fail(repr(message["cause"])[1:-1], str(message["code"]))  # Escaped for the log.
            elif seat and "met" in message:
                seat.met = True
            elif seat:
                seat.notes.append(dict(message["note"]))

        terms = self._trust.terms()
        try:
            streams = await asyncio.wait_for(self._connect(board, terms), self._patience)
        except (OSError, OverflowError, ValueError, asyncio.TimeoutError) as error:
            cause = f"cannot be reached: {str(error) or 'no answer'}"
        else:
            line = Line(*streams, self._patience, terms, dialed=True)
            cause = await line.listen(self._hello, take)
        del self._links[board]
        for seat in link.seats.values():
            seat.fail(f"the prefill server's bootstrap port, {board[1]} on {board[0]!r}, {cause}")
        if board == self._home:
            self._loop.call_later(BEAT_SECONDS, self._link, board)

    async def _connect(
        self, board: Address, terms: Terms
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """A request names the address, so it is checked once resolved, before anything is sent to it."""
        failure: OSError = PermissionError("it is outside allowed_networks")
        for *_, (ip, *_) in await self._loop.getaddrinfo(board[0], None, type=socket.SOCK_STREAM):
            if board == self._home or terms.allows(str(ip)):
                try:
                    return await asyncio.open_connection(str(ip), board[1])
                except OSError as error:
                    failure = error
        raise failure
