"""vLLM's connector interface, in terms of the Scheduler and the Worker."""

from __future__ import annotations

import collections
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.v1.request import RequestStatus

from .. import Client
from ._commands import Command
from ._limits import check_cache, check_engine
from ._pool import Pool
from ._scheduler import Scheduler
from ._settings import Settings
from ._worker import Worker

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

    from ._staging import Staging

log = logging.getLogger("vllm.kvhaul")

# While its requests only wait, vLLM runs empty steps back to back. Waiting for an event in such a
# step costs no latency, and lets the client's thread have the interpreter.
_IDLE_SECONDS = 0.002


@dataclass
class Step(KVConnectorMetadata):
    commands: list[Command]
    idle: bool


@dataclass
class Endings:
    """vLLM's KVConnectorWorkerMetadata: on how many workers each transfer ended in a step."""

    counts: collections.Counter[str]

    def aggregate(self, other: Endings) -> Endings:
        return Endings(self.counts + other.counts)


@dataclass
class Handshake:
    """vLLM's KVConnectorHandshakeMetadata: where a worker's sidecar is reached."""

    address: str


class KvhaulConnector(KVConnectorBase_V1):
    """Moves a prompt's KV from a prefill server to a decode server through kvhaul sidecars."""

    _scheduler_class: type[Scheduler] = Scheduler
    _worker_class: type[Worker] = Worker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig | None = None
    ) -> None:
        check_engine(vllm_config)
        if kv_cache_config is None:
            super().__init__(vllm_config, role)
            self._block_size: int = vllm_config.cache_config.block_size
        else:
            super().__init__(vllm_config, role, kv_cache_config)
            check_cache(kv_cache_config)
            self._block_size = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._config = vllm_config
        self._settings = Settings(vllm_config)
        self._pool = Pool(self._settings.pool_tokens, self._block_size)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = self._scheduler_class(vllm_config, self._pool, self._settings.pool_wait_seconds)
        self._worker: Worker | None = None
        self._idle = False

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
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
        if connector_output.kv_connector_worker_meta:
            self._scheduler.ended(connector_output.kv_connector_worker_meta.counts)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        completed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        params = self._scheduler.finished(request, block_ids, completed)
        return params is not None, params

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        rank, model, settings = get_tensor_model_parallel_rank(), self._config.model_config, self._settings
        staging = self._staging(kv_caches)
        traits = {"revision": model.revision, "quantization": model.quantization, "format": settings.format}
        cache = {
            **staging.cache_config,
            "model": settings.model,
            "format": " ".join(f"{name}={value}" for name, value in traits.items() if value),
            "blocks": self._pool.slots_for(settings.pool_tokens),
            "tp_size": self._config.parallel_config.tensor_parallel_size,
            "tp_rank": rank,
        }
        config = {**settings.sidecar_config(rank), "cache": cache}
        client = Client.start(config, program=settings.program, log=log)
        self._worker = self._worker_class(client, staging, self._block_size)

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

    def build_connector_worker_meta(self) -> Endings | None:
        if not self._worker or not self._worker.results.ended:
            return None
        return Endings(collections.Counter(drain(self._worker.results.ended)))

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

    def _staging(self, kv_caches: dict[str, torch.Tensor]) -> Staging:
        from ._staging import Staging  # Only a worker needs torch.

        layers = self._config.compilation_config.static_forward_context
        caches = {name: self._describe(layers[name], cache) for name, cache in kv_caches.items()}
        return Staging(self._config, self._block_size, caches)

    def _describe(self, layer: Any, cache: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Returns the name of an attention layer's backend, and the cache as that backend shapes it."""
        return layer.get_attn_backend().get_name(), cache


def drain(items: set[Any]) -> set[Any]:
    taken = set(items)
    items.clear()
    return taken
