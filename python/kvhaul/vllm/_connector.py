"""vLLM's connector interface, in terms of the Scheduler and the Worker."""

from __future__ import annotations

import collections
import contextlib
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.v1.request import RequestStatus

from .. import Client
from .._engine.commands import Command
from .._engine.pool import Pool
from .._engine.worker import Worker
from . import _layout, _model, _versions
from ._limits import Unsupported, check_engine
from ._scheduler import Scheduler
from ._settings import Settings

if TYPE_CHECKING:
    import torch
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


class KvhaulConnector(KVConnectorBase_V1):
    """Moves a prompt's KV from a prefill server to a decode server through kvhaul sidecars."""

    _scheduler_class: type[Scheduler] = Scheduler
    _worker_class: type[Worker] = Worker
    _default_pairing = 2

    @_versions.interface()
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig | None = None
    ) -> None:
        check_engine(vllm_config)
        self._block_size: int = vllm_config.cache_config.block_size
        self._specs: dict[str, Any] = {}
        if kv_cache_config is None:
            super().__init__(vllm_config, role)
        else:
            super().__init__(vllm_config, role, kv_cache_config)
            if len(groups := kv_cache_config.kv_cache_groups) != 1:
                raise Unsupported(f"hybrid caches: this one has {len(groups)} groups of layers")
            self._block_size, self._specs, other_kinds = _versions.describe(groups[0])
            if other_kinds:
                raise Unsupported(f"caches of the kind {', '.join(sorted(other_kinds))}")
        self._config = vllm_config
        self._settings = Settings(vllm_config, self._default_pairing)
        self._pool = Pool(self._settings.pool_tokens, self._block_size)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = self._scheduler_class(vllm_config, self._pool, self._settings.pool_wait_seconds)
            _versions.let_workers_drain(vllm_config)
        self._worker: Worker | None = None
        self._idle = False

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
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
        table = blocks.get_block_ids()[0] if num_external_tokens else []
        self._scheduler.allocated(request, table, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        commands = self._scheduler.end_step()
        return Step(commands, idle=not commands and not scheduler_output.total_num_scheduled_tokens)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        report = connector_output.kv_connector_worker_meta or Report(collections.Counter(), set())
        self._scheduler.ended(report.ended)
        for request in self._scheduler.unloaded(report.missed, connector_output.finished_recving or set()):
            # What vLLM does after a failed load if its policy is to recompute: the request starts over.
            request.num_computed_tokens = 0
            self._kv_cache_manager.free(request)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        completed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        return self._scheduler.finished(request, block_ids, completed)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.offers.may_end_soon()

    # In a worker.

    @_versions.interface()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        model, parallel, settings = self._config.model_config, self._config.parallel_config, self._settings
        heads, mla = model.get_num_kv_heads(parallel), bool(model.use_mla)
        geometry = _layout.Geometry(self._block_size, heads, model.get_head_size(), mla)
        layers = {name: self._describe(name, cache) for name, cache in kv_caches.items()}
        layout = _layout.read(layers, geometry, settings.cache_form, by_number=settings.pairing > 1)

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
            "format": " ".join(f"{name}={value}" for name, value in traits.items() if value),
            "dtype": _layout.dtype_name(layout.dtype, self._config.cache_config.cache_dtype),
            "layers": len(layers),
            "kv_heads": 1 if mla else model.get_total_num_kv_heads(),
            "head_size": geometry.head_size,
            "mla": mla,
            "blocks": self._pool.slots_for(settings.pool_tokens),
            "block_size": self._block_size,
            "order": layout.staging.order,
            "tp_size": parallel.tensor_parallel_size,
            "tp_rank": rank,
        }
        log.info(
            "kvhaul pairs with servers of the model %r and the format %r", cache["model"], cache["format"]
        )
        client = Client.start(
            {**settings.sidecar_config(rank), "cache": cache}, program=settings.program, log=log
        )
        self._worker = self._worker_class(client, layout.staging, self._block_size, log)

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._worker.address) if self._worker else None

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        step = self._get_connector_metadata()
        self._idle = step.idle
        if self._worker:
            self._worker.run(step.commands)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        if not self._worker:
            return set(), set()
        self._worker.poll(_IDLE_SECONDS if self._idle else 0)
        return drain(self._worker.results.sent), drain(self._worker.results.received)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return drain(self._worker.results.invalid_blocks) if self._worker else set()

    def build_connector_worker_meta(self) -> Report | None:
        if not self._worker or not self._worker.results.ended:  # A pull that missed has also ended.
            return None
        results = self._worker.results
        return Report(collections.Counter(drain(results.ended)), drain(results.missed))

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    # Whole requests are moved between steps, so there is nothing to do layer by layer.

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

    def _describe(self, name: str, cache: torch.Tensor) -> _layout.Layer:
        layer = self._config.compilation_config.static_forward_context[name]
        # Kernels may arrange a block anew in each version. CPU_ATTN does so for each instruction set.
        variant = [_versions.installed().partition("+")[0], getattr(layer, "isa", "")]
        spec = self._specs.get(getattr(layer, "kv_sharing_target_layer_name", None) or name)
        folded = getattr(spec, "num_head_slots", None) == 2
        return _layout.Layer(
            cache, layer.get_attn_backend().get_name(), "/".join(filter(None, variant)), folded
        )


def register() -> None:
    """MultiConnector finds a connector by its bare name to read its stats, and dies if it cannot."""
    with contextlib.suppress(ValueError):  # It has been done.
        KVConnectorFactory.register_connector("KvhaulConnector", __package__, "KvhaulConnector")


def drain(items: Collected) -> Collected:
    taken = items.copy()
    items.clear()
    return taken
