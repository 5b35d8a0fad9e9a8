"""All that vLLM 0.10.2 needs beyond today's path.

It cannot be told that a load failed: it would decode from the unwritten blocks and put them in its
prefix cache. So a load is promised only when it can no longer fail. The request stays queued while
its KV is pulled into the pool. If every worker has it, it is copied in just before the request's
first step; if not, the request is computed as if nothing had been offered.
"""

from __future__ import annotations

import functools
import queue
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from .._engine.commands import Cancel, Claim, Command, Offer, Pull
from .._engine.incoming import Incoming
from .._engine.lanes import Span, Spans, Tables
from .._engine.transfer import Context
from .._engine.worker import Worker
from . import _connector, _layout, _specs, _versions
from ._limits import Unsupported
from ._scheduler import Scheduler

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

    from .._engine.copier import Copied
    from .._types import Arena, Event

# A worker's only way to the scheduler is the set of requests that finished receiving, and vLLM
# passes on an entry once every worker has reported it. These prefixes mark entries that are ours.
_ENDED = "\0kvhaul ended "
_ARRIVED = "\0kvhaul arrived "


@dataclass(frozen=True)
class Place(Command):
    """Copy what is still wanted of a pull from the pool to the blocks."""

    spans: Spans
    blocks: Tables


class StagingScheduler(Scheduler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pulls: dict[str, Pull] = {}  # Those whose request is still queued, by id.
        self._arrived: set[str] = set()

    def match(self, request: Request, cached: int) -> tuple[int | None, bool]:
        progress = self.admit(request)
        if progress and (pull := self._pulls.get(progress.pull_id)):
            if pull.id not in self._arrived:
                return None, False
            progress.cached = cached
            (span,) = pull.spans.values()
            if span.skip <= cached < span.tokens:  # The local prefix may have grown or shrunk.
                return span.tokens - cached, False
            self._forget(pull.id, Cancel(pull.id))
        tokens, loading = super().match(request, cached)
        if progress and tokens and loading:
            self._pulls[progress.pull_id] = self._pull(progress, tokens, [])
            return None, False
        return tokens, False

    def allocated(self, request: Request, blocks: Sequence[list[int]], tokens: int) -> None:
        progress = self._requests.get(request.request_id)
        if progress and progress.pull_id in self._pulls:
            id = progress.pull_id
            ((lane, span),) = self._pulls[id].spans.items()
            slots = span.slots[(progress.cached - span.skip) // lane.block_size :]
            rest = {lane: Span(progress.cached, span.tokens, slots)}
            self._forget(id, Place(id, rest, self._tables(blocks, rest)) if tokens else Cancel(id))
        super().allocated(request, blocks, 0)

    def finished(
        self, request: Request, blocks: Sequence[list[int]], completed: bool
    ) -> tuple[bool, dict[str, Any] | None]:
        progress = self._requests.get(request.request_id)
        if progress and progress.pull_id in self._pulls:
            self._forget(progress.pull_id, Cancel(progress.pull_id))
        return super().finished(request, blocks, completed)

    def ended_everywhere(self, id: str, arrived: bool) -> None:
        if id in self._pulls and arrived:
            self._arrived.add(id)
            return
        if id in self._pulls:
            self._forget(id, Cancel(id))
        self._ended_everywhere(id)

    def end_step(self) -> list[Command]:
        self.outcomes.clear()  # This vLLM has no metrics for connectors.
        return super().end_step()

    def _forget(self, id: str, last_command: Command) -> None:
        del self._pulls[id]
        self._commands.append(last_command)
        if id in self._arrived:
            self._arrived.remove(id)
            self._pool.give_back(id)  # Workers run this command before any that reuses the slots.


class StagingIncoming(Incoming):
    """Leaves its KV in the pool. vLLM does not know of this load, so it hears of no failure."""

    def __init__(self, context: Context, claim: Claim, staged: dict[str, Arena | None]) -> None:
        super().__init__(context, claim)
        self._staged = staged

    def _load(self, pull: Pull, arena: Arena) -> None:
        pass

    def _report(self, event: Event | None) -> None:
        if event:
            self._explain(event)
        if event and event.ok:
            self._staged[self.id] = self._arena
            self._context.results.received.add(_ARRIVED + self.id)


class StagingWorker(Worker):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._staged: dict[str, Arena | None] = {}  # None until it has arrived.

    def run(self, commands: Sequence[Command], mark: Any = None) -> None:
        """Waits for each Place, since this very step reads its blocks, and for each Offer's copies.

        This vLLM does not step while it is idle, so it would keep an offer's blocks until its next request.
        """
        for place in (command for command in commands if isinstance(command, Place)):
            arena = self._staged.pop(place.id)  # Still mapped, even if its sidecar has died since.
            assert arena
            over: queue.SimpleQueue[Copied] = queue.SimpleQueue()
            load = functools.partial(self._context.groups.load, arena, place.spans, place.blocks, 0, None)
            self._copier.submit(arena, self._copier.mark(), load, over.put)
            if error := over.get().error:
                raise error
        super().run(commands, mark)
        if any(isinstance(command, Offer) for command in commands):
            self.flush()

    def poll(self, timeout: float = 0) -> None:
        super().poll(timeout)
        # This vLLM never collects these.
        self.results = replace(self.results, missed=set(), failed=set(), outcomes=[])

    def _incoming(self, claim: Claim) -> Incoming:
        return StagingIncoming(self._context, claim, self._staged)

    def _run(self, command: Command, mark: Any) -> None:
        if isinstance(command, Pull):
            self._staged[command.id] = None
        elif isinstance(command, Cancel) and self._staged.pop(command.id, True) is None:
            # The scheduler no longer cares, but vLLM would keep the other workers' count for ever.
            self._context.results.received.add(_ARRIVED + command.id)
        super()._run(command, mark)


class LegacyConnector(_connector.KvhaulConnector):
    _default_pairing = 1  # That of kvhaul's first release, whose connector may be at the other end.
    _scheduler_class = StagingScheduler
    _worker_class = StagingWorker
    _scheduler: StagingScheduler

    @_versions.interface()
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any = None) -> None:
        if vllm_config.parallel_config.pipeline_parallel_size > 1:
            raise Unsupported(f"pipeline parallelism on vLLM {_versions.installed()}")
        if vllm_config.model_config.is_hybrid or vllm_config.model_config.is_attention_free:
            raise Unsupported(f"hybrid caches or state-space layers on vLLM {_versions.installed()}")
        super().__init__(vllm_config, role, kv_cache_config)
        self._sending: set[str] = set()
        if role == KVConnectorRole.SCHEDULER:
            if not hasattr(KVConnectorBase_V1, "get_handshake_metadata"):
                self._scheduler.addresses = self._configured_addresses()
            if not hasattr(KVConnectorBase_V1, "on_new_request"):
                _announce_new_requests()

    def _stage_early(self, step: Any) -> None:
        pass  # This vLLM shows a connector neither a request's blocks nor its preemptions.

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        # An abort can finish a request a second time. If that freed its blocks, the report that
        # they have been staged would name an unknown request and crash the scheduler.
        if request.request_id in self._sending:
            return True, None
        keep_blocks, params = super().request_finished(request, block_ids)
        if keep_blocks:
            self._sending.add(request.request_id)
        return keep_blocks, params

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._sending.difference_update(connector_output.finished_sending or ())
        reported = connector_output.finished_recving or set()
        ours = {entry for entry in reported if entry.startswith((_ENDED, _ARRIVED))}
        connector_output.finished_recving = reported - ours
        for id in (entry.removeprefix(_ENDED) for entry in ours if entry.startswith(_ENDED)):
            self._scheduler.ended_everywhere(id, _ARRIVED + id in ours)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        sent, marks = super().get_finished(finished_req_ids)
        if self._worker:
            marks.update(_ENDED + id for id in _connector.drain(self._worker.results.ended))
        return sent, marks

    @_versions.interface()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        layers = self._config.compilation_config.static_forward_context
        if all(getattr(layers[name], "sliding_window", None) for name in kv_caches):
            raise Unsupported("models whose layers all use a sliding window")
        super().register_kv_caches(kv_caches)

    def _table_numbers(self, kv_caches: dict[str, torch.Tensor]) -> dict[str, int]:
        return dict.fromkeys(kv_caches, 0)

    def _describe(self, module: Any, spec: Any, cache: torch.Tensor) -> _layout.Layer:
        """This vLLM gives a connector no specs, so every layer is taken to be as the model's config says."""
        model = self._config.model_config
        heads = model.get_num_kv_heads(self._config.parallel_config)
        total, vectors = (1, 1) if model.use_mla else (model.get_total_num_kv_heads(), 2)
        geometry = _layout.Geometry(heads, total, model.get_head_size(), vectors)
        backend = module.get_attn_backend().get_name().removesuffix("_VLLM_V1")
        if backend == "TORCH_SDPA" and sys.modules[module.get_attn_backend().__module__]._use_ipex:
            # With IPEX, its flat blocks are [head, token, value]: FlashAttention's, transposed.
            view = cache.unflatten(2, (module.num_kv_heads, -1, module.head_size)).transpose(2, 3)
            return _layout.Layer(view, geometry, "FLASH_ATTN")
        if getattr(module.impl, "force_prefill_decode_attn", False):
            raise Unsupported(f"{backend} with VLLM_V1_USE_PREFILL_DECODE_ATTENTION")
        return _layout.Layer(cache, geometry, backend, _specs.variant(module))

    def _configured_addresses(self) -> list[str]:
        configs = map(self._settings.sidecar_config, range(self._config.parallel_config.tensor_parallel_size))
        addresses = [config.get("advertise", config["listen"]) for config in configs]
        if self._config.kv_transfer_config.is_kv_producer and addresses[0].endswith(":0"):
            raise Unsupported("port 0 on a prefill server of this vLLM version: give `listen` a fixed port")
        return addresses


@functools.cache
def _announce_new_requests() -> None:
    """Adds the call to on_new_request. Without it, a request deep in the queue loses its lease unseen."""
    from vllm.v1.core.sched.scheduler import Scheduler as EngineScheduler

    add_request = EngineScheduler.add_request

    def add_and_announce(self: Any, request: Request) -> None:
        add_request(self, request)
        if isinstance(self.connector, LegacyConnector):
            self.connector.on_new_request(request)

    EngineScheduler.add_request = add_and_announce
