"""The prefill scheduler's account of its offers, from the slots that it sets aside to their end."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._engine.commands import Cancel, Offer, Stage
from .._engine.lanes import Spans, Tables
from .._engine.origin import Origin
from .._engine.parts import cut
from .._engine.pool import Pool
from ._handoff import Handoff, sample_of
from ._internals import position_delta

if TYPE_CHECKING:
    from vllm.v1.request import Request

# An idle engine hears from its workers only if it keeps running empty steps. We have it do so for this long
# after each offer, since most offers end by then. A longer time would also delay a shutdown.
_WATCH_SECONDS = 2.0


@dataclass
class Offering:
    """One prompt's offer. vLLM returns the parameters of whichever sample ends last, so all share it."""

    family: str
    tokens: int
    samples: int = 0
    """How many of its samples have not finished."""
    numbers: set[int] = field(default_factory=set)
    """The numbers of all the samples that came to this engine."""
    id: str = ""
    spans: Spans = field(default_factory=dict)
    """Set while it has slots."""
    handoff: Handoff | None = None
    """Set while the offer is live."""
    stager: str = ""
    """The sample whose chunks have been staged so far. The workers then know of its slots."""

    @property
    def is_unused(self) -> bool:
        return not self.samples and not self.handoff

    @property
    def has_rivals(self) -> bool:
        """Whether some of the prompt's samples went to other data-parallel engines.

        Those engines then make offers too, and the decoder reads only one of them.
        """
        return bool(self.numbers) and len(self.numbers) <= max(1, *self.numbers)


class Offers:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._numbers = itertools.count(1)
        self._families: dict[str, Offering] = {}
        self._live: dict[str, Offering] = {}
        self._last_made = 0.0
        self._withdrawn = ""
        # Offers that were given up before they were made, and whose early copies may still be running.
        self._abandoned: set[str] = set()

    def join(self, request: Request, tokens: int) -> Offering:
        sample = sample_of(request)
        name = sample[0] if sample else f"request {next(self._numbers)}"
        offering = self._families.setdefault(name, Offering(name, tokens))
        offering.numbers.update(sample[1:] if sample else ())
        offering.samples += 1
        return offering

    def reserve(self, offering: Offering) -> bool:
        """Sets slots aside if there is room, and reports whether it has them."""
        if not offering.spans and self._pool.has_room(offering.tokens):
            offering.id = f"offer-{next(self._numbers)}"
            offering.spans = self._pool.take(offering.id, offering.tokens)
        return bool(offering.spans)

    def stage(self, offering: Offering, request: Request, blocks: Tables) -> Stage:
        offering.stager, tokens = request.request_id, request.num_computed_tokens
        return Stage(offering.id, request.request_id, request.num_preemptions, offering.spans, blocks, tokens)

    def make(
        self,
        offering: Offering,
        request: Request,
        blocks: Tables,
        addresses: list[str],
        groups: list[str],
        origin: Origin,
    ) -> Offer:
        starts: dict[str, int] = {}
        for lane, span in offering.spans.items():
            if span.skip and not lane.is_state:
                starts[lane.name] = max(span.skip, starts.get(lane.name, 0))
        cuts = cut(offering.tokens, offering.spans)
        handoff = offering.handoff = Handoff.create(
            request, offering.tokens, addresses, groups, starts, cuts, origin, position_delta(request)
        )
        self._live[offering.id], self._last_made = offering, time.monotonic()
        run = request.num_preemptions
        return Offer(
            offering.id, request.request_id, run, offering.spans, blocks, offering.tokens, handoff.key, cuts
        )

    def leave(self, offering: Offering) -> list[Cancel]:
        offering.samples -= 1
        self._drop_if_unused(offering)
        if not (offering.stager and offering.is_unused):
            return []
        self._abandoned.add(offering.id)
        return [Cancel(offering.id)]

    def withdraw_all(self) -> list[Cancel]:
        return list(map(Cancel, self._live))

    def ended(self, id: str) -> None:
        """Takes note that a transfer's slots are free. A sample that is still to finish will offer anew."""
        self._abandoned.discard(id)
        if offering := self._live.pop(id, None):
            offering.spans, offering.handoff, offering.stager = {}, None, ""
            self._drop_if_unused(offering)

    def make_room(self) -> list[Cancel]:
        """Withdraws, one at a time, offers that may never be read. At worst the decoder computes a prompt."""
        if self._withdrawn not in self._live:
            for id, offering in self._live.items():
                if offering.has_rivals and not offering.samples:
                    self._withdrawn = id
                    return [Cancel(id)]
        return []

    def may_end_soon(self) -> bool:
        recent = bool(self._live) and time.monotonic() - self._last_made < _WATCH_SECONDS
        return recent or bool(self._abandoned)

    def _drop_if_unused(self, offering: Offering) -> None:
        if offering.is_unused:
            del self._families[offering.family]
            # Otherwise a copy may be writing to the slots, and they are freed when the workers report its
            # end.
            if not offering.stager:
                self._pool.give_back(offering.id)
