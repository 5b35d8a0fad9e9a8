"""The prefill scheduler's account of its offers, from the slots that it sets aside to their end."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._engine.commands import Offer
from .._engine.pool import Pool
from ._handoff import Handoff, family

if TYPE_CHECKING:
    from vllm.v1.request import Request

# An idle engine hears from its workers only if it keeps running empty steps. It does so for this
# long after an offer, which is when most end. Any longer would hold up a shutdown as well.
_WATCH_SECONDS = 2.0


@dataclass
class Offering:
    """One prompt's offer. vLLM returns the parameters of whichever sample ends last, so all share it."""

    family: str
    tokens: int
    samples: int = 0
    """Those that have not finished."""
    id: str = ""
    slots: list[int] = field(default_factory=list)
    handoff: Handoff | None = None
    """Set while the offer is live."""


class Offers:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._numbers = itertools.count(1)
        self._families: dict[str, Offering] = {}
        self._live: dict[str, Offering] = {}
        self._last_made = 0.0

    def join(self, request: Request, tokens: int) -> Offering:
        name = family(request) or f"request {next(self._numbers)}"
        offering = self._families.setdefault(name, Offering(name, tokens))
        offering.samples += 1
        return offering

    def reserve(self, offering: Offering) -> bool:
        """Sets slots aside if there is room, and reports whether it has them."""
        if not offering.slots and self._pool.has_room(offering.tokens):
            offering.id = f"offer-{next(self._numbers)}"
            offering.slots = self._pool.take(offering.id, offering.tokens)
        return bool(offering.slots)

    def make(self, offering: Offering, request: Request, blocks: list[int], addresses: list[str]) -> Offer:
        handoff = offering.handoff = Handoff.create(request, offering.tokens, addresses)
        self._live[offering.id], self._last_made = offering, time.monotonic()
        slots = offering.slots
        return Offer(
            offering.id, request.request_id, handoff.key, handoff.tokens, blocks[: len(slots)], slots
        )

    def leave(self, offering: Offering) -> None:
        offering.samples -= 1
        self._drop_if_unused(offering)

    def ended(self, id: str) -> None:
        """Takes note that a transfer's slots are free. A sample that is still to finish will offer anew."""
        if offering := self._live.pop(id, None):
            offering.slots, offering.handoff = [], None
            self._drop_if_unused(offering)

    def may_end_soon(self) -> bool:
        return bool(self._live) and time.monotonic() - self._last_made < _WATCH_SECONDS

    def _drop_if_unused(self, offering: Offering) -> None:
        if not offering.samples and not offering.handoff:
            del self._families[offering.family]
            self._pool.give_back(offering.id)
