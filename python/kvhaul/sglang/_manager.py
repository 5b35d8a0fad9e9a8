"""What the requests of one rank share: the worker and the lines to bootstrap servers."""

from __future__ import annotations

import logging
import types
from typing import Any, Protocol

from sglang.srt import runtime_context as options
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import get_ib_devices_for_gpu
from sglang.srt.utils.network import NetworkAddress

from .. import Client
from .._engine.copier import copier_for
from .._engine.machine import pci_address
from .._engine.origin import Origin
from .._engine.release import Release
from .._engine.results import Outcome
from .._engine.weights import Weights
from .._engine.worker import Worker
from . import _interface, _limits, _model, _plugin
from ._adapters import Adapters
from ._cache import Cache
from ._metrics import counter_of_outcomes
from ._pools import Pools
from ._prefills import Prefills
from ._ranks import Ranks
from ._seats import Seats
from ._settings import Settings
from ._stages import Stages

log = logging.getLogger("sglang.kvhaul")


class Tenant(Protocol):
    """What the manager needs of a request that uses its worker: a Handover."""

    staged: bool
    """The manager sets this once all of an offer's tokens are in the pool."""

    def on_end(self, outcome: Outcome) -> None: ...


class _AnyPrefill(dict[str, Any]):
    """Tells SGLang that every prefill server has one data-parallel rank, so that it never asks which rank has
    a request. We need not know: whichever rank has it comes to the room.
    """

    def get(self, *_: Any) -> Any:
        return types.SimpleNamespace(dp_size=1)


class Manager(BaseKVManager):
    deferred_bootstrap = None
    kv_shard_size, enable_all_cp_ranks_for_transfer = 1, False
    prefill_info_table = _AnyPrefill()
    weights: Weights  # A hook sets it before the first request.

    def __init__(self, args: Any, mode: Any, server_args: Any, is_mla_backend: bool = False) -> None:
        release = _interface.release()
        with release.interface():
            _limits.check_options()
            if not release.is_tested:
                _interface.check_fields(args)
            self._start(args, mode, server_args, release)

    def _start(self, args: Any, mode: Any, server_args: Any, release: Release) -> None:
        queue = _plugin.starting.pop()
        model, pools = model_config_of(server_args), Pools(queue)
        self.kv_args, self.adapters = args, Adapters(queue.scheduler.tp_worker.model_runner)
        self.ranks = ranks = Ranks.of(args, mode.value == "prefill")
        self.settings = settings = Settings()
        likeness, drafts = (
            _model.likeness(release, args, pools),
            bool(options.get_spec().speculative_algorithm),
        )
        self.cache = cache = Cache(args, pools, ranks, settings, likeness, release.is_tested, drafts)
        pool = settings.pool(cache.groups, pools.tokens)

        worker = ranks.worker
        if not release.is_tested and not worker:
            log.warning("%s", release.warning)
        name, traits = _model.identify(model, settings)
        geometry = {
            "model": name,
            "format": traits,
            "groups": cache.config(pool),
            "tp_size": ranks.tensor,
            "tp_rank": ranks.rank,
            "pp_size": ranks.stages,
            "pp_rank": ranks.stage,
        }
        ib_devices = get_ib_devices_for_gpu(args.ib_device, args.gpu_id)
        config = {**settings.sidecar_config(worker, pci_address(cache.device), ib_devices), "cache": geometry}
        client = Client.start(config, program=settings.program, log=log)
        self.worker = Worker(client, cache.groups, pool, copier_for(cache.device, client.arena(), log), log)
        described = name, model.model_path, traits, self.worker.address
        log.info(
            "kvhaul pairs with servers of the model %r (here from %r) and the format %r, at %s", *described
        )

        self.count = counter_of_outcomes(mode.value)
        self.handovers: dict[str, Tenant] = {}
        """The requests that the worker has, by their transfers' ids."""
        self.unfinished: set[str] = set()
        """The ids of the requests that the engine still waits for."""
        self.weights_are_named = _model.is_named(settings)
        self.origin = Origin(doubt="the server is starting")
        """The hooks of _internals.py keep this up to date, on all ranks in the same step."""
        self.prefills = Prefills(options.get_serving().api_key) if ranks.rank == ranks.stage == 0 else None
        self.seats = Seats(mode.value, worker, settings.stall_seconds(), settings.trust())
        self.stages = Stages() if mode.value == "prefill" and options.get_parallel().pp_size > 1 else None
        if mode.value == "prefill":
            self.board = (_bootstrap_host(), options.get_disagg().disaggregation_bootstrap_port)
            self.register_to_bootstrap()

    def register_to_bootstrap(self) -> None:
        self.seats.attend(self.board)

    def submit_prefill_recompute(self, receiver: Any, payload: dict[str, Any]) -> None:
        """Does nothing. SGLang calls this once the request has its pages, but it gets none until the prefill
        server has it too. So the receiver has had to ask for the prefill already.
        """

    def poll(self, timeout: float = 0) -> None:
        self.worker.poll(timeout)
        results = self.worker.take_results()
        for id in results.sent & self.handovers.keys():
            self.handovers[id].staged = True
        for outcome in results.outcomes:
            self.handovers.pop(outcome.id).on_end(outcome)


def _bootstrap_host() -> str:
    if leader := options.get_parallel().dist_init_addr:
        return str(NetworkAddress.parse(leader).host)
    host: str = options.get_serving().host
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
