"""vLLM's connector interface, in terms of the Scheduler and the Worker."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.v1.request import RequestStatus

from .. import Client
from .._engine.commands import Command
from .._engine.copier import copier_for
from .._engine.lanes import Lane
from .._engine.model import format_of
from .._engine.pool import Pool
from .._engine.worker import Worker
from . import _groups, _layout, _model, _specs, _states, _versions
from ._limits import Unsupported, check_engine
from ._scheduler import Scheduler
from ._settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

    from ._metrics import Metrics, Stats

log = logging.getLogger("vllm.kvhaul")

# While its requests only wait, vLLM runs empty steps back to back. Waiting for an event in such a
# step costs no latency, and lets the client's thread have the interpreter.
_IDLE_SECONDS = 0.002

# Without this base, vLLM would keep every token of every layer in one table, as 0.10.2 does.
SupportsHMA: Any = getattr(base, "SupportsHMA", object)

Collected = TypeVar("Collected", set[Any], list[Any])


@dataclass
class Step(KVConnectorMetadata):
    commands: list[Command]
    idle: bool


@dataclass
class Report:
    """vLLM's KVConnectorWorkerMetadata: what the workers have to tell the scheduler after a step."""

    ended: collections.Counter[str]
    """On how many workers each transfer ended."""
    missed: set[str]

    def aggregate(self, other: Report) -> Report:
        return Report(self.ended + other.ended, self.missed | other.missed)


@dataclass
class Handshake:
    """vLLM's KVConnectorHandshakeMetadata: where a worker's sidecar is reached."""

    address: str


class KvhaulConnector(KVConnectorBase_V1, SupportsHMA):
    """Moves a prompt's KV from a prefill server to a decode server through kvhaul sidecars."""

    _scheduler_class: type[Scheduler] = Scheduler
    _worker_class: type[Worker] = Worker
    _default_pairing = 2

    @_versions.interface()
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig | None = None
    ) -> None:
        check_engine(vllm_config)
        if kv_cache_config is None:
            super().__init__(vllm_config, role)
            self._tables = [_specs.Table(Lane.full(vllm_config.cache_config.block_size), {})]
        else:
            super().__init__(vllm_config, role, kv_cache_config)
            self._tables = _specs.tables(kv_cache_config)
        self._config = vllm_config
        self._lanes = [table.lane for table in self._tables]
        self._settings = settings = Settings(vllm_config, self._default_pairing)
        self._pool = Pool(self._lanes, settings.pool_tokens, settings.pool_requests)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = self._scheduler_class(vllm_config, self._lanes, self._pool, settings)
            _versions.let_workers_drain(vllm_config)
        self._worker: Worker | None = None
        self._idle = False

    # In the scheduler.

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """A pull brings the state, so vLLM may count as cached what only the attention layers have."""
        return [lane.reach for lane in self._pool.sizes if not lane.is_state] == [None]

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        if not all(isinstance(handshake, Handshake) for handshake in metadata.values()):
            raise Unsupported("sharing this vLLM's MultiConnector with another that has a handshake")
        self._scheduler.addresses = [metadata[rank].address for rank in sorted(metadata)]

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._scheduler.match(request, num_computed_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        tables = blocks.get_block_ids() if num_external_tokens else ()
        if not (pull := self._scheduler.allocated(request, tables, num_external_tokens)):
            return
        for table, lane in enumerate(self._lanes):
            # A producer with smaller blocks has freed the start of the window's first block here.
            # This request does not need it, but a shorter one that found the block cached would.
            if (skip := pull.spans[lane].skip) % lane.block_size:
                manager = self._kv_cache_manager.coordinator.single_type_managers[table]
                manager.num_cached_block[request.request_id] = lane.blocks_for(skip)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        self._stage_early(scheduler_output)
        commands = self._scheduler.end_step()
        return Step(commands, idle=not commands and not scheduler_output.total_num_scheduled_tokens)

    def _stage_early(self, step: SchedulerOutput) -> None:
        self._scheduler.stage(step.num_scheduled_tokens, self._kv_cache_manager.get_block_ids)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        report = connector_output.kv_connector_worker_meta or Report(collections.Counter(), set())
        self._scheduler.ended(report.ended)
        for request in self._scheduler.unloaded(report.missed, connector_output.finished_recving or set()):
            # What vLLM does after a failed load if its policy is to recompute: the request starts over.
            request.num_computed_tokens = 0
            self._kv_cache_manager.free(request)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(
        self, request: Request, block_ids: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        completed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        return self._scheduler.finished(request, block_ids, completed)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.offers.may_end_soon()

    # In a worker.

    @_versions.interface()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        model, parallel, settings = self._config.model_config, self._config.parallel_config, self._settings
        pipeline = get_pp_group()
        pieces, stages = _groups.exchange(pipeline, lambda: self._read(kv_caches))
        stage = pipeline.rank_in_group
        layout = _groups.assemble(pieces, stages, stage, self._pool, by_number=settings.pairing > 1)

        identity = _model.identify(self._config) if settings.pairing > 1 and not settings.model else None
        traits = {
            "revision": None if identity else model.revision,
            "quantization": model.quantization,
            "format": settings.format,
            **layout.traits,
        }
        rank = get_tensor_model_parallel_rank()
        cache = {
            "model": settings.model or identity or model.served_model_name,
            "format": format_of(traits),
            "groups": layout.config,
            "tp_size": parallel.tensor_parallel_size,
            "tp_rank": rank,
            "pp_size": len(stages),
            "pp_rank": stage,
        }
        log.info(
            "kvhaul pairs with servers of the model %r and the format %r, in the groups %s",
            cache["model"],
            cache["format"],
            ", ".join(group.name for group in layout.groups),
        )
        sidecar = settings.sidecar_config(stage * parallel.tensor_parallel_size + rank)
        client = Client.start({**sidecar, "cache": cache}, program=settings.program, log=log)
        copier = copier_for(pieces[0].view.device if pieces else torch.device("cpu"), client.arena(), log)
        self._worker = self._worker_class(client, layout.groups, copier, log)

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._worker.address) if self._worker else None

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """This comes before the step's forward pass, where start_load_kv may come after it."""
        super().bind_connector_metadata(connector_metadata)
        self._idle = connector_metadata.idle
        if self._worker:
            self._worker.run(drain(connector_metadata.commands))

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        if not self._worker:
            return set(), set()
        self._worker.poll(_IDLE_SECONDS if self._idle else 0)
        self._idle = False  # Further calls are polls between steps.
        return drain(self._worker.results.sent), drain(self._worker.results.received)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        if self._worker:
            results.failed_recving = drain(self._worker.results.failed)
        return results

    def build_connector_worker_meta(self) -> Report | None:
        if not self._worker or not self._worker.results.ended:  # A pull that missed has also ended.
            return None
        results = self._worker.results
        return Report(collections.Counter(drain(results.ended)), drain(results.missed))

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    # Copies run beside the steps, so there is nothing to do within one.

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(
        self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: object
    ) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    # In both, and in the API server. 0.10.2 has neither these calls nor what _metrics imports.

    def get_kv_connector_stats(self) -> Stats | None:
        from ._metrics import Stats

        if self.role == KVConnectorRole.SCHEDULER:
            outcomes = drain(self._scheduler.outcomes)
        else:
            outcomes = drain(self._worker.results.outcomes) if self._worker else []
        return Stats.of(outcomes) if outcomes else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        from ._metrics import Stats

        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: VllmConfig, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        from ._metrics import Metrics

        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def _read(self, kv_caches: dict[str, torch.Tensor]) -> list[_groups.Piece]:
        """Describes each of this worker's layers, or raises Unsupported for one that it would leave out."""
        modules = self._config.compilation_config.static_forward_context
        tables = self._table_numbers(kv_caches)
        if unregistered := tables.keys() - kv_caches.keys():
            raise Unsupported(f"layers whose caches it is not given: {', '.join(sorted(unregistered))}")
        pieces = []
        for name, cache in kv_caches.items():
            owner = getattr(modules[name], "kv_sharing_target_layer_name", None) or name
            if owner not in tables:
                raise Unsupported(f"the cache of {name}, which has no block table")
            if owner != name and any(lane.reach is not None for lane in self._lanes):
                continue  # In a plain cache it stays, as a second copy, because earlier connectors count it.
            table = self._tables[tables[owner]]
            spec, kernel = table.specs.get(owner), ""
            if table.lane.is_state:
                parts = _states.split(self._config, modules[name], spec, table.lane)
            else:
                layer = self._describe(modules[name], spec, cache)
                form, dtype = self._settings.cache_form, self._config.cache_config.cache_dtype
                parts, kernel = [_layout.read(layer, table.lane, form, dtype)], layer.kernel
            draft = getattr(modules[name], "is_draft_layer", False)
            pieces += [
                _groups.Piece(_groups.Member(name, kind, kernel, draft), view, tables[owner])
                for kind, view in parts
            ]
        return pieces

    def _table_numbers(self, kv_caches: dict[str, torch.Tensor]) -> dict[str, int]:
        return {name: number for number, table in enumerate(self._tables) for name in table.specs}

    def _describe(self, module: Any, spec: Any, cache: torch.Tensor) -> _layout.Layer:
        return _specs.attention(self._config, module, spec, cache)


def register() -> None:
    """MultiConnector finds a connector by its bare name to read its stats, and dies if it cannot."""
    with contextlib.suppress(ValueError):  # It has been done.
        KVConnectorFactory.register_connector("KvhaulConnector", __package__, "KvhaulConnector")


def drain(items: Collected) -> Collected:
    taken = items.copy()
    items.clear()
    return taken
