"""How vLLM's workers map to the sidecars' ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .._engine.lanes import Shard

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Ranks(NamedTuple):
    tensor: int
    in_stage: int
    """Those of one pipeline stage that have a sidecar."""
    stages: int

    @classmethod
    def of(cls, config: VllmConfig) -> Ranks:
        """Prefill context parallelism alone gives its ranks copies of one cache. Only the first serves it."""
        parallel = config.parallel_config
        sharing = parallel.prefill_context_parallel_size if parallel.decode_context_parallel_size > 1 else 1
        return cls(
            parallel.tensor_parallel_size,
            parallel.tensor_parallel_size * sharing,
            parallel.pipeline_parallel_size,
        )

    @property
    def in_all(self) -> int:
        return self.in_stage * self.stages


def own_rank(config: VllmConfig) -> int | None:
    """Returns this worker's rank in its stage, or None if it has no sidecar."""
    from vllm import distributed

    ranks, rank = Ranks.of(config), distributed.get_tensor_model_parallel_rank()
    if config.parallel_config.prefill_context_parallel_size > 1:
        rank += distributed.get_pcp_group().rank_in_group * ranks.tensor
    return int(rank) if rank < ranks.in_stage else None


def own_shard(config: VllmConfig) -> Shard:
    from vllm import distributed

    parallel = config.parallel_config
    if parallel.decode_context_parallel_size == 1:
        return Shard()
    rank = distributed.get_dcp_group().rank_in_group
    return Shard(rank, parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size)
