"""How SGLang's ranks map to the sidecars'.

The ranks of context parallelism count as further stages. They have copies of one cache, so all but the
first hold no layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from sglang.srt.runtime_context import get_parallel

from ._limits import Unsupported

News = TypeVar("News")


@dataclass(frozen=True)
class Ranks:
    tensor: int
    rank: int
    stages: int
    stage: int
    holds_cache: bool
    stage_of_first_token: int
    worker: int
    """This rank's number among all of the server's, with its replicas."""

    @classmethod
    def of(cls, args: Any, is_prefill: bool) -> Ranks:
        parallel = get_parallel()
        copies, copy = parallel.attn_cp_size, parallel.attn_cp_rank
        stages, stage = parallel.pp_size * copies, args.pp_rank * copies + copy
        if copies > 1 and not is_prefill:
            raise Unsupported("context parallelism in a decoder")
        replica = (args.system_dp_rank or 0) if parallel.attn_dp_size == 1 else 0
        return cls(
            tensor=parallel.attn_tp_size,
            rank=parallel.attn_tp_rank,
            stages=stages,
            stage=stage,
            holds_cache=copy == 0,
            stage_of_first_token=stages - copies if is_prefill else stage,
            worker=(replica * parallel.pp_size + args.pp_rank) * parallel.tp_size + parallel.tp_rank,
        )

    @property
    def of_request(self) -> int:
        """How many ranks have each request."""
        return self.tensor * self.stages

    def exchange(self, news: News) -> list[News]:
        """Returns what this rank of each stage has to tell."""
        parallel, heard = get_parallel(), [news]
        if parallel.attn_cp_size > 1:
            heard = parallel.attn_cp_group.all_gather_object(news)
        if parallel.pp_size > 1:
            heard = [each for copies in parallel.pp_group.all_gather_object(heard) for each in copies]
        return heard


def workers() -> int:
    parallel = get_parallel()
    replicas = parallel.dp_size if parallel.attn_dp_size == 1 else 1
    return int(replicas * parallel.pp_size * parallel.tp_size)
