"""Counts and logs each prompt that was meant to be handed over, and that this server computes."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._engine.results import Outcome

if TYPE_CHECKING:
    from vllm.v1.request import Request

log = logging.getLogger("vllm.kvhaul")


@dataclass
class _Expected:
    request: Request
    known: tuple[str, str] | None = None
    """The reason and the cause, if its KV will not be loaded."""
    suspected: tuple[str, str] = "discarded", "vLLM has not used the loaded KV, as after a failed checksum"
    is_counted: bool = False


class Recomputes:
    """It goes by the tokens that vLLM schedules, and not by what the connector has decided. So it also sees
    what vLLM does on its own, and it counts no request that fails or finds its prompt in the prefix cache.
    """

    def __init__(self, left_out: int, block_size: int) -> None:
        """A decoder always computes the last `left_out` tokens."""
        self._left_out, self._block_size = left_out, block_size
        self._expected: dict[str, _Expected] = {}

    def expect(self, request: Request) -> None:
        self._expected.setdefault(request.request_id, _Expected(request))

    def explain(self, request_id: str, reason: str, cause: str) -> None:
        """Says why a request's KV will not be loaded. The first reason stays."""
        if (expected := self._expected.get(request_id)) and not expected.known:
            expected.known = reason, cause

    def suspect(self, request_id: str, reason: str, cause: str) -> None:
        """Gives a reason in case a request lacks more than its last block, which no prefix cache has."""
        if expected := self._expected.get(request_id):
            expected.suspected = reason, cause

    def forget(self, request_id: str) -> None:
        self._expected.pop(request_id, None)

    def among(self, scheduled: Iterable[str]) -> Iterator[Outcome]:
        """Takes the requests of the next step, before vLLM has counted that step's tokens as computed."""
        for id in scheduled:
            if not (expected := self._expected.get(id)) or expected.is_counted:
                continue
            request = expected.request
            tokens = request.num_prompt_tokens - max(1, self._left_out) - request.num_computed_tokens
            if tokens <= (0 if expected.known else self._block_size):
                continue
            if request.num_preemptions:
                self.suspect(id, "preempted", "vLLM took its blocks away, since the cache was full or reset")
            expected.is_counted, (reason, cause) = True, expected.known or expected.suspected
            # Some routers send short prompts straight to a decoder.
            level = logging.INFO if reason == "no_params" else logging.WARNING
            log.log(level, "recomputing %s: %s (%s, %d tokens)", id, cause, reason, tokens)
            yield Outcome("recompute", reason, tokens=tokens)
