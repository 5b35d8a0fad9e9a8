"""The scheduler's half of the connector: decides what moves, and when."""

from __future__ import annotations

import collections
import itertools
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._engine.commands import Cancel, Command, Hold, Pull, Release
from .._engine.pool import Pool
from .._engine.worker import Outcome
from . import _refusals
from ._handoff import Handoff, is_transferable, reaches_router
from ._offers import Offering, Offers

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

log = logging.getLogger("vllm.kvhaul")  # Under vLLM's logger, to share its handlers.


@dataclass
class Progress:
    """Where one unfinished request stands."""

    request: Request
    pull_id: str
    offering: Offering | None = None
    handoff: Handoff | None = None
    """What there is to pull, until it has been pulled or let go."""
    key: str = ""
    reader: Progress | None = None
    """The request with the same parameters that came first, and so has the lease."""
    cached: int = 0
    """The tokens that vLLM found in its own cache when it last asked."""
    waiting_since: float | None = None
    queued: bool = True
    missed: bool = False
    refused: bool = False


class Scheduler:
    """Turns vLLM's scheduling decisions into commands, and does no I/O.

    A slot of the pool is taken here, and given back once every worker has reported that its
    transfer ended. An offered request gives up its engine blocks as soon as they are staged.
    """

    def __init__(self, config: VllmConfig, pool: Pool, pool_wait: float) -> None:
        self.addresses: list[str] = []
        self.offers = Offers(pool)
        self.outcomes: list[Outcome] = []  # Of the transfers that were asked for and never begun.
        self._produces = config.kv_transfer_config.is_kv_producer
        self._consumes = config.kv_transfer_config.is_kv_consumer
        self._workers = config.parallel_config.tensor_parallel_size
        self._pool = pool
        self._pool_wait = pool_wait
        self._numbers = itertools.count(1)
        self._requests: dict[str, Progress] = {}
        self._readers: dict[str, Progress] = {}  # By the key of their lease.
        self._endings: collections.Counter[str] = collections.Counter()
        self._commands: list[Command] = []
        self._queue_for_pool = False

    def admit(self, request: Request) -> Progress | None:
        """Takes note of a request, however often it is told. Returns None for one that moves no KV."""
        if request.request_id in self._requests:
            return self._requests[request.request_id]
        params = request.kv_transfer_params
        if not isinstance(params, dict) or not is_transferable(request):
            return None
        progress = self._requests[request.request_id] = Progress(request, f"pull-{next(self._numbers)}")
        # The decoder has to run the last token itself, to sample from it.
        tokens = request.num_prompt_tokens - 1
        if self._produces and params.get("do_remote_decode") and tokens and reaches_router(request):
            progress.offering = self.offers.join(request, min(tokens, self._pool.capacity))
            self._warn_if_too_long(request, tokens)
        if self._consumes and params.get("do_remote_prefill"):
            self._hold(progress)
        return progress

    def match(self, request: Request, cached: int) -> tuple[int | None, bool]:
        """Answers vLLM's question of how many tokens past `cached` will be loaded. None is "ask again"."""
        progress = self.admit(request)
        if not progress:
            return 0, False
        if progress.refused or (progress.reader and progress.reader.queued):
            return None, False  # What the reader loads will be in the prefix cache.
        progress.cached = cached
        if tokens := self._loadable(progress):
            if self._must_wait(progress, tokens):
                return None, False
            if self._pool.has_room(tokens):
                return tokens, True
            log.warning("recomputing %s: the staging pool stayed full; see pool_tokens", request.request_id)
            self.outcomes.append(Outcome("pull", "pool_full"))
            self._release(progress)
        if progress.offering and not progress.offering.slots:
            return (None if self._must_wait(progress, progress.offering.tokens) else 0), False
        return 0, False

    def allocated(self, request: Request, blocks: list[int], tokens: int) -> None:
        """Starts the load of `tokens` tokens, now that the request has its blocks. With none, it runs."""
        progress = self._requests.get(request.request_id)
        if not progress:
            return
        progress.queued = tokens > 0
        if tokens and progress.handoff:
            self._pull(progress, tokens, self._uncached(progress, blocks, tokens))
        self._release(progress)
        if progress.offering:
            self.offers.reserve(progress.offering)

    def finished(
        self, request: Request, blocks: list[int], completed: bool
    ) -> tuple[bool, dict[str, Any] | None]:
        """Forgets a request. Returns whether its blocks must be kept for staging, and its parameters."""
        progress = self.admit(request)
        if not progress:
            return False, None
        del self._requests[request.request_id]
        _refusals.forget(request.request_id)
        progress.queued = False
        if progress.key:
            del self._readers[progress.key]
            self._commands.append(Cancel(progress.pull_id))
        if not (offering := progress.offering):
            return False, None
        staging = False
        if completed and not offering.handoff and offering.tokens <= request.num_computed_tokens:
            if staging := self.offers.reserve(offering):
                self._commands.append(self.offers.make(offering, request, blocks, self.addresses))
            else:
                log.warning(
                    "not offering %s: the staging pool stayed full; see pool_tokens", request.request_id
                )
                self.outcomes.append(Outcome("offer", "pool_full"))
        self.offers.leave(offering)
        return staging, offering.handoff.params() if completed and offering.handoff else None

    def ended(self, counts: Mapping[str, int]) -> None:
        """Takes, for each transfer, the number of workers on which it has newly ended."""
        self._endings.update(counts)
        for id in counts:
            if self._endings[id] >= self._workers:
                del self._endings[id]
                self._ended_everywhere(id)

    def unloaded(self, missed: set[str], received: set[str]) -> list[Request]:
        """Returns those of the requests whose load is now over of which any worker missed the offer."""
        for id in missed & self._requests.keys():
            self._requests[id].missed = True
        return [
            self._requests[id].request for id in received & self._requests.keys() if self._requests[id].missed
        ]

    def end_step(self) -> list[Command]:
        if self._queue_for_pool:
            self._commands += self.offers.make_room()
        commands, self._commands = self._commands, []
        self._queue_for_pool = False
        return commands

    def _ended_everywhere(self, id: str) -> None:
        self._pool.give_back(id)
        self.offers.ended(id)

    def _hold(self, progress: Progress) -> None:
        request = progress.request
        try:
            handoff = Handoff.parse(request)
        except ValueError as error:
            log.warning("recomputing %s: ignoring its kv_transfer_params: %s", request.request_id, error)
            self.outcomes.append(Outcome("pull", "bad_params"))
            return
        if cause := handoff.missing_media(request):
            log.warning("failing %s: %s", request.request_id, cause)
            self.outcomes.append(Outcome("pull", "missing_media"))
            progress.refused = True
            _refusals.refuse(request.request_id, cause)
        # A lease has one reader, and the samples of a request with n > 1 share theirs.
        progress.reader = self._readers.get(handoff.key)
        if not progress.reader:
            self._readers[handoff.key] = progress
            progress.handoff, progress.key = handoff, handoff.key
            self._commands.append(Hold(progress.pull_id, request.request_id, handoff.tickets))
            self._warn_if_too_long(request, handoff.tokens)

    def _loadable(self, progress: Progress) -> int:
        sampling = progress.request.sampling_params
        if not progress.handoff or (sampling and sampling.prompt_logprobs is not None):
            return 0  # Log probabilities of the prompt come only from running it.
        last: int = progress.request.num_prompt_tokens - 1
        end = min(progress.handoff.tokens, last, progress.cached + self._pool.capacity)
        if end < last:
            end -= end % self._pool.block_size  # vLLM may count a loaded block as a full one.
        return max(0, end - progress.cached)

    def _must_wait(self, progress: Progress, tokens: int) -> bool:
        # vLLM asks in the order of its queue. Those behind a request that waits must wait too,
        # or small ones would starve a large one.
        if self._pool.has_room(tokens) and not self._queue_for_pool:
            return False
        if progress.waiting_since is None:
            progress.waiting_since = time.monotonic()
        if time.monotonic() - progress.waiting_since >= self._pool_wait:
            return False
        self._queue_for_pool = True
        return True

    def _uncached(self, progress: Progress, blocks: list[int], tokens: int) -> list[int]:
        """Picks from a request's block table the blocks of its first `tokens` uncached tokens."""
        first = progress.cached // self._pool.block_size
        return blocks[first : first + self._pool.slots_for(tokens)]

    def _pull(self, progress: Progress, tokens: int, blocks: list[int]) -> Pull:
        assert progress.handoff
        tickets, skip = progress.handoff.tickets, progress.cached
        progress.handoff = None
        slots = self._pool.take(progress.pull_id, tokens)
        pull = Pull(
            progress.pull_id, progress.request.request_id, tickets, skip, skip + tokens, blocks, slots
        )
        self._commands.append(pull)
        return pull

    def _release(self, progress: Progress) -> None:
        if progress.handoff:
            self._commands.append(
                Release(progress.pull_id, progress.handoff.tickets, progress.handoff.tokens)
            )
            progress.handoff = None

    def _warn_if_too_long(self, request: Request, tokens: int) -> None:
        if tokens > self._pool.capacity:
            log.warning(
                "at most %d of the %d tokens of %s will be moved; see pool_tokens",
                self._pool.capacity,
                tokens,
                request.request_id,
            )
