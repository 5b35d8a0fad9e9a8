"""A worker's half of a connector: carries out the scheduler's commands."""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import Client
from .commands import Cancel, Claim, Command, Open, Stage
from .groups import Group, Groups, offered_names
from .growing import Growing
from .incoming import Incoming
from .outgoing import Outgoing
from .parts import Parts
from .results import Results
from .serial import Serial
from .transfer import Context, Transfer

if TYPE_CHECKING:
    from .copier import Copier, Mark


class Worker:
    """Keeps the sidecar's calls and the copies off the engine's thread, where `run` and `poll` only queue.

    Commands, events and finished copies all go to the transfers, one at a time, on a thread of their own.
    """

    def __init__(self, client: Client, groups: Sequence[Group], copier: Copier, log: logging.Logger) -> None:
        self.results = Results()
        status = client.status()
        self.address: str = status["address"]
        self.offered = offered_names(groups)
        self._client, self._copier = client, copier
        self._context = Context(client, Groups.of(groups, status), copier, self._post, log)
        self._news: queue.SimpleQueue[Results | Exception] = queue.SimpleQueue()
        self._thread = Serial("kvhaul-transfers")
        client._on_events(functools.partial(self._post, self._take_events))

    def run(self, commands: Sequence[Command], after: Any = None) -> None:
        """Queues commands. Their copies wait for the work that is on the engine's current stream by now,
        and for the device event `after`.
        """
        if commands:
            mark = self._copier.mark(after)
            for command in commands:
                self._post(functools.partial(self._run, command, mark))

    def cancel(self, id: str) -> None:
        """Runs a Cancel. Unlike the other methods, it may be called from any thread."""
        self._post(functools.partial(self._cancel, id))

    def fence(self, id: str) -> None:
        """Cancels a transfer, and returns once no copy can touch its blocks. It waits for no sidecar."""
        self._context.fenced.add(id)
        self.cancel(id)
        self._post(functools.partial(self._context.fenced.discard, id))
        self._copier.flush()

    def poll(self, timeout: float = 0) -> None:
        """Brings `results` up to date, waiting up to `timeout` seconds if there is nothing new."""
        with contextlib.suppress(queue.Empty):
            while True:
                news, timeout = self._news.get(timeout > 0, timeout), 0
                if isinstance(news, Exception):
                    raise news
                self.results.add(news)

    def take_results(self) -> Results:
        taken, self.results = self.results, Results()
        return taken

    def flush(self) -> None:
        """Waits until the commands so far have been passed on, and the copies that they began are over."""
        self._thread.flush()
        self._copier.flush()
        self._thread.flush()

    def close(self) -> None:
        """Gives up the pulls, and serves the unread offers for up to the sidecar's drain time."""
        self._post(self._give_up_pulls)
        self.flush()
        self._client.close(drain=True)
        self._thread.close()
        self._copier.close()

    def _post(self, step: Callable[[], None]) -> None:
        self._thread.submit(functools.partial(self._step, step))

    def _step(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:  # A bug of ours, after which a request could wait for ever.
            self._news.put(error)
        if (results := self._context.results) != Results():
            self._context.results = Results()
            self._news.put(results)

    # The rest runs on the transfers' thread.

    def _run(self, command: Command, mark: Mark) -> None:
        if isinstance(command, Cancel):
            self._cancel(command.id)
        elif transfer := self._context.transfers.get(command.id) or self._begin(command):
            self._context.transfers[command.id] = transfer
            transfer.run(command, mark)
            transfer.advance()

    def _begin(self, command: Command) -> Transfer | None:
        """Returns None for a Grow, whose offer has ended already if we do not have it."""
        if isinstance(command, Stage):
            return Outgoing(self._context, command.id, command.request_id)
        if isinstance(command, Open):
            return Growing(self._context, command.id, command.request_id)
        return Incoming(self._context, command) if isinstance(command, Claim) else None

    def _cancel(self, id: str) -> None:
        if transfer := self._context.transfers.get(id):
            transfer.cancel()
            transfer.advance()

    def _take_events(self) -> None:
        for event in self._client.events():
            if event.code == "unfenced":
                self._client.restart()  # Those slots can be trusted again only in a new arena.
            id, number = Parts.owner(event.id)
            if transfer := self._context.transfers.get(id):
                transfer.parts.on_event(number, event)
                transfer.advance()

    def _give_up_pulls(self) -> None:
        for transfer in list(self._context.transfers.values()):
            if isinstance(transfer, Incoming):
                self._cancel(transfer.id)
