"""Cancels that have yet to reach the sidecar."""

from __future__ import annotations

from collections.abc import Iterable

from ._api import API, Unreachable, is_lost, segment
from ._ledger import Ledger
from ._types import Arena, Refused


class Cancels:
    """A cancel waits here while this process is out of descriptors, or while the sidecar does not answer.

    It is always sent before a new request with the same id, which it would otherwise hit.
    """

    def __init__(self, api: API, ledger: Ledger) -> None:
        self._api, self._ledger = api, ledger
        self._ids: set[str] = set()

    def add(self, ids: Iterable[str]) -> None:
        self._ids.update(ids)

    def send_all(self, arena: Arena) -> None:
        """Skips an id that another thread is making a call about. Raises as `send` does."""
        for id in self._ids.copy():
            with self._ledger.turn([id], timeout=0) as ours:
                if ours:
                    self.send(arena, id)

    def send(self, arena: Arena, id: str) -> None:
        """Sends the cancel of `id`, if one waits. The caller has that id's turn.

        If it cannot be sent now, it keeps waiting, and this raises Refused or Unreachable.
        """
        if id in self._ids:
            try:
                self._api.call("DELETE", f"/v1/requests/{segment(id)}", arena)
            except (Unreachable, Refused) as error:
                if is_lost(error) or getattr(error, "code", "") == "busy":
                    raise
            self._ids.discard(id)
