"""All that vLLM 0.10.2 needs beyond today's path.

It cannot be told that a load failed: it would decode from the unwritten blocks and put them in its
prefix cache. So a load is promised only when it can no longer fail. The request stays queued while
its KV is pulled into the pool. If every worker has it, it is copied in just before the request's
first step; if not, the request is computed as if nothing had been offered.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from .._engine.commands import Cancel, Command, Pull
from .._engine.worker import Worker
from . import _connector, _layout, _versions
from ._limits import Unsupported
from ._scheduler import Scheduler

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

    from .._types import Arena

# A worker's only way to the scheduler is the set of requests that finished receiving, and vLLM
# passes on an entry once every worker has reported it. These prefixes mark entries that are ours.
_ENDED = "\0kvhaul ended "
_ARRIVED = "\0kvhaul arrived "


@dataclass(frozen=True)
class Place(Command):
    """Copy a pull's last `tokens` tokens from the pool to the blocks."""

    tokens: int
    blocks: list[int]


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
            if pull.skip <= cached < pull.tokens:  # The local prefix may have grown or shrunk.
                return pull.tokens - cached, False
            self._forget(pull.id, Cancel(pull.id))
        tokens, loading = super().match(request, cached)
        if progress and tokens and loading:
            self._pulls[progress.pull_id] = self._pull(progress, tokens, [])
            return None, False
        return tokens, False

    def allocated(self, request: Request, blocks: list[int], tokens: int) -> None:
        progress = self._requests.get(request.request_id)
        if progress and progress.pull_id in self._pulls:
            id = progress.pull_id
            self._forget(
                id, Place(id, tokens, self._uncached(progress, blocks, tokens)) if tokens else Cancel(id)
            )
        super().allocated(request, blocks, 0)

    def finished(
        self, request: Request, blocks: list[int], completed: bool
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


class StagingWorker(Worker):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._staged: dict[str, tuple[Pull, Arena] | None] = {}  # None until it has arrived.

    def poll(self, timeout: float) -> None:
        super().poll(timeout)
        # This vLLM never collects these.
        self.results = replace(self.results, missed=set(), invalid_blocks=set(), outcomes=[])

    def _run(self, command: Command) -> None:
        if isinstance(command, Pull):
            self._staged[command.id] = None
        elif isinstance(command, Place):
            staged = self._staged.pop(command.id)
            assert staged
            pull, arena = staged  # Still mapped, even if its sidecar has died since.
            self._staging.load(arena, pull.slots[-len(command.blocks) :], command.blocks, command.tokens)
        elif isinstance(command, Cancel) and self._staged.pop(command.id, True) is None:
            # The scheduler no longer cares, but vLLM would keep the other workers' count for ever.
            self.results.received.add(_ARRIVED + command.id)
        super()._run(command)

    def _arrived(self, pull: Pull, arena: Arena) -> None:
        self._staged[pull.id] = pull, arena
        self.results.received.add(_ARRIVED + pull.id)

    def _dropped(self, pull: Pull) -> None:
        pass  # vLLM does not know of this load.


class LegacyConnector(_connector.KvhaulConnector):
    _default_pairing = 1  # That of kvhaul's first release, whose connector may be at the other end.
    _scheduler_class = StagingScheduler
    _worker_class = StagingWorker
    _scheduler: StagingScheduler

    @_versions.interface()
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._sending: set[str] = set()
        if role == KVConnectorRole.SCHEDULER:
            if not hasattr(KVConnectorBase_V1, "get_handshake_metadata"):
                self._scheduler.addresses = self._configured_addresses()
            if not hasattr(KVConnectorBase_V1, "on_new_request"):
                _announce_new_requests()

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

    def _describe(self, name: str, cache: torch.Tensor) -> _layout.Layer:
        layer = self._config.compilation_config.static_forward_context[name]
        backend = layer.get_attn_backend().get_name().removesuffix("_VLLM_V1")
        if backend == "TORCH_SDPA" and sys.modules[layer.get_attn_backend().__module__]._use_ipex:
            # With IPEX, its flat blocks are [head, token, value]: FlashAttention's, transposed.
            view = cache.unflatten(2, (layer.num_kv_heads, -1, layer.head_size)).transpose(2, 3)
            return _layout.Layer(view, "FLASH_ATTN")
        if getattr(layer.impl, "force_prefill_decode_attn", False):
            raise Unsupported(f"{backend} with VLLM_V1_USE_PREFILL_DECODE_ATTENTION")
        return replace(super()._describe(name, cache), backend=backend)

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
