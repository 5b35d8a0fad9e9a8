"""vLLM's connector interface, in terms of the Scheduler and the Worker."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.request import RequestStatus

from .. import Client
from .._engine.commands import Command, Reclaim
from .._engine.copier import copier_for
from .._engine.groups import Turns
from .._engine.machine import pci_address
from .._engine.model import format_of
from .._engine.worker import Worker
from . import _groups, _hooks, _interface, _internals, _layers, _model, _ranks, _tables
from ._limits import Unsupported, check_engine
from ._metrics import Metrics, Stats
from ._scheduler import Scheduler
from ._settings import Settings
from ._step import Report, Step

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

log = logging.getLogger("vllm.kvhaul")

# While its requests only wait, vLLM runs empty steps back to back. Waiting for an event in such a
# step costs no latency, and lets the client's thread have the interpreter.
_IDLE_SECONDS = 0.002

Collected = TypeVar("Collected", set[Any], list[Any], dict[Any, Any])


@dataclass
class Handshake:
    """vLLM's KVConnectorHandshakeMetadata: where a worker's sidecar is reached, and what it offers."""

    address: str
    groups: list[str]


class KvhaulConnector(KVConnectorBase_V1, SupportsHMA):
    """Moves a prompt's KV from a prefill server to a decode server through kvhaul sidecars."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        self._release = _interface.release()
        self._config = vllm_config
        self._worker: Worker | None = None
        self._idle = False
        self._after: list[Command] = []
        self._not_ours: set[str] = set()  # The requests offered by others, in a worker that has no sidecar.
        with self._release.interface():
            _interface.check_hooks(KvhaulConnector)
            check_engine(vllm_config)
            super().__init__(vllm_config, role, kv_cache_config)
            self._tables = _tables.tables(vllm_config, kv_cache_config)
            self._lanes = [table.lane for table in self._tables]
            self._settings = settings = Settings(vllm_config)
            if role == KVConnectorRole.SCHEDULER:
                self._scheduler = Scheduler(vllm_config, kv_cache_config, self._tables, settings)
                self._prepare_engine()

    def _prepare_engine(self) -> None:
        if not self._release.is_tested:
            log.warning("%s", self._release.warning)
        if self._settings.warning:
            log.warning("%s", self._settings.warning)
        _internals.let_workers_drain(self._config)
        if _interface.since(0, 32):
            from vllm.v1.metrics.cache_hit_source import CacheHitSource

            self._cache_hit_source = CacheHitSource.P2P  # vLLM's checksums cover only such loads.
        if self._scheduler.checksummed:
            _hooks.skip_checksums_of_missed_loads(Report)

    # In the scheduler.

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """Lets vLLM count tokens as cached even if only the attention layers have them, and no state.

        That is right here because a pull always brings the whole state.
        """
        return [lane.reach for lane in set(self._lanes) if not lane.is_state] == [None]

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        _hooks.listen(
            kv_cache_manager, _hooks.Listener(self._scheduler.origins, self._refresh, self.reset_cache)
        )

    def reset_cache(self) -> bool:
        self._start_over(self._scheduler.void())
        return True

    def _refresh(self) -> None:
        self._start_over(self._scheduler.refresh())
        self._scheduler.keep_off_outdated_prefixes()
        self._scheduler.refuse_placeholders()

    def _start_over(self, requests: Sequence[Request]) -> None:
        for request in requests:
            _internals.start_over(self._kv_cache_manager, request)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        if not all(isinstance(handshake, Handshake) for handshake in metadata.values()):
            raise Unsupported("sharing this vLLM's MultiConnector with another that has a handshake")
        self._scheduler.offers.addresses = [metadata[rank].address for rank in sorted(metadata)]
        self._scheduler.offers.groups = metadata[min(metadata)].groups

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._scheduler.match(request, num_computed_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """A pull also brings the windows that no prefix cache holds, so vLLM need not replay them."""
        return tuple(table.number for table in self._tables)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        tables = blocks.get_block_ids() if num_external_tokens else ()
        if not (pull := self._scheduler.allocated(request, tables, num_external_tokens)):
            return
        for table, lane in zip(self._tables, self._lanes):
            # The window begins in the middle of a block, and a producer with smaller blocks no longer has
            # that block's first tokens. This request does not need them. But a shorter request that found the
            # block in the prefix cache would, so the block must stay out of that cache.
            if (skip := pull.extents[lane].skip) % lane.block_size:
                _internals.keep_out_of_prefix_cache(
                    self._kv_cache_manager, request, table.number, lane.blocks_for(skip)
                )

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        blocks = scheduler_output.kv_connector_block_state
        if scheduler_output.has_sync_kv_loads:
            self._scheduler.doubt(scheduler_output.num_scheduled_tokens)
        return self._scheduler.end_step(scheduler_output.num_scheduled_tokens, blocks.get_block_ids)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        report = connector_output.kv_connector_worker_meta or Report()
        self._scheduler.offers.hear(report.ended, report.called, connector_output.finished_sending or ())
        self._scheduler.take_answers(report.answers)
        for id, event in report.failures.items():
            self._scheduler.recomputes.explain(id, event.code, event.cause)
        self._scheduler.stop_loads(set(report.failures))
        self._start_over(self._scheduler.unloaded(report.missed, connector_output.finished_recving or set()))

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(
        self, request: Request, block_ids: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        completed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        return self._scheduler.finished(request, block_ids, completed)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        with self._release.interface():
            if (rank := _ranks.own_rank(self._config)) is not None:
                self._worker = self._start_worker(kv_caches, rank)

    def _start_worker(self, kv_caches: dict[str, torch.Tensor], rank: int) -> Worker:
        config, settings, pipeline = self._config, self._settings, get_pp_group()
        pieces, stages = _groups.exchange(
            pipeline,
            lambda: _layers.read(config, self._kv_cache_config, self._tables, kv_caches, settings.cache_form),
        )
        stage, ranks = pipeline.rank_in_group, _ranks.Ranks.of(config).in_stage
        layout = _groups.assemble(pieces, stages, stage, Turns(rank, ranks), _ranks.own_shard(config))
        sizes = [lane.block_size for lane in self._lanes if lane.grows]
        pool = settings.pool(layout.groups, self._kv_cache_config.num_blocks * max(sizes, default=1))

        name, traits = _model.identify(config, settings)
        cache = {
            "model": name,
            "format": format_of(traits),
            "groups": layout.config(pool),
            "tp_size": ranks,
            "tp_rank": rank,
            "pp_size": len(stages),
            "pp_rank": stage,
        }
        log.info(
            "kvhaul pairs with servers of the model %r (here from %r) and the format %r, in the groups %s",
            cache["model"],
            config.model_config.model,
            cache["format"],
            ", ".join(group.name for group in layout.groups),
        )
        device = pieces[0].view.device if pieces else torch.device("cpu")
        sidecar = settings.sidecar_config(stage * ranks + rank, pci_address(device))
        client = Client.start({**sidecar, "cache": cache}, program=settings.program, log=log)
        copier = copier_for(device, client.arena(), log)
        return Worker(client, layout.groups, pool, copier, log)

    def unregister_kv_caches(self) -> None:
        """vLLM is about to unmap the cache, so no copy may still be running."""
        if self._worker:
            self._worker.fence_all()

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._worker.address, self._worker.offered) if self._worker else None

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        if self._worker:
            for id in drain(kv_connector_metadata.fenced):
                self._worker.fence(id)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Starts the step's commands. vLLM calls this before the forward pass, but `start_load_kv` perhaps
        only after it.

        Loads wait for no step: vLLM gives a connector only blocks that no queued step writes.
        """
        super().bind_connector_metadata(connector_metadata)
        self._idle = not (connector_metadata.computes or connector_metadata.has_work)
        commands = drain(connector_metadata.commands)
        if not self._worker:  # vLLM frees an offer's blocks only when every worker has reported it.
            self._not_ours.update(command.request_id for command in commands if isinstance(command, Reclaim))
            return
        self.wait_for_save()  # Some model runners leave that out, on a stage that does not sample.
        self._worker.run(commands)
        self._after = drain(connector_metadata.after)
        if not connector_metadata.computes:
            self.wait_for_save()

    def wait_for_save(self) -> None:
        """All of the step's work has been queued, and none of the next one's. This does not wait for it."""
        if self._worker and (commands := drain(self._after)):
            self._worker.run_after(self._worker.mark(), lambda: commands)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        if not self._worker:
            return drain(self._not_ours), set()
        self._worker.poll(_IDLE_SECONDS if self._idle else 0)
        self._idle = False  # Further calls are polls between steps.
        return drain(self._worker.results.sent), drain(self._worker.results.received)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        if self._worker:
            results.failed_recving = drain(self._worker.results.failed)
        return results

    def build_connector_worker_meta(self) -> Report | None:
        if not self._worker:
            return None
        results = self._worker.results
        report = Report(ended=collections.Counter(drain(results.ended)), answers=drain(results.answers))
        report.missed, report.called = drain(results.missed), drain(results.called)
        report.failures = drain(results.failures)
        return report if report != Report() else None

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

    # In both, and in the API server.

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role == KVConnectorRole.SCHEDULER:
            outcomes = drain(self._scheduler.outcomes)
        else:
            outcomes = drain(self._worker.results.outcomes) if self._worker else []
        return Stats.of(outcomes) if outcomes else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: VllmConfig, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def register() -> None:
    """Runs in each of vLLM's processes that asks for the connector."""
    _hooks.restore_flag_in_bodies()
    # MultiConnector finds a connector by its bare name to read its stats, and dies if it cannot.
    with contextlib.suppress(ValueError):  # It has been done.
        KVConnectorFactory.register_connector("KvhaulConnector", __package__, "KvhaulConnector")


def drain(items: Collected) -> Collected:
    taken = items.copy()
    items.clear()
    return taken
