"""What SGLang's pools know of their buffers that KVArgs does not say."""

from __future__ import annotations

import collections
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage, kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from ._limits import Unsupported


class Plain(NamedTuple):
    """A buffer of [token, head, value]."""

    name: str
    dtype: str
    heads: int
    """How many different ones all ranks have."""


class Pools:
    def __init__(self, queue: Any) -> None:
        """`queue` is the one of the scheduler's that is making its backend."""
        scheduler = self._scheduler = queue.scheduler
        self._requests, self._allocator = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator
        self._target, self._draft = queue.token_to_kv_pool, queue.draft_token_to_kv_pool
        self.first_tokens = queue.metadata_buffers
        self.tokens: int = scheduler.max_total_num_tokens
        self.requests: int = self._requests.size
        self.layers: int = scheduler.model_config.num_hidden_layers
        owners = self._target, self._draft, self._requests, queue.draft_kv_ring, queue.corrector_context
        self._tensors = list(_tensors_of(owners))

    def tensor_at(self, pointer: int) -> torch.Tensor:
        for tensor in self._tensors:
            if 0 <= pointer - tensor.untyped_storage().data_ptr() < tensor.untyped_storage().nbytes():
                return tensor
        raise Unsupported("a buffer that lies in none of its pools' tensors")

    def draft_pointers(self, args: Any) -> set[int]:
        """Returns the buffers that SGLang would not have listed without a draft model."""
        pages = args.kv_data_ptrs[len(args.kv_data_ptrs) - args.num_draft_entries :]
        alone = KVArgs()
        utils.setup_state_kv_args(alone, StaticKVStorage(self._requests, self._allocator))
        listed, targets = ({p for pointers in a.state_data_ptrs for p in pointers} for a in (args, alone))
        return {*pages, *(listed - targets)} - {0}

    def is_latent(self, of_draft: bool) -> bool:
        pool = self._draft if of_draft else self._target
        return bool(utils.is_mla_backend(getattr(pool, "full_kv_pool", pool)))  # Only a hybrid has that.

    def layouts(self) -> str:
        """Names the arrangements of their pages, where a pool has several."""
        names = (getattr(pool, "kv_cache_layout", None) for pool, _ in _parts(self._target))
        return ",".join(dict.fromkeys(filter(None, names)))

    def plain_buffers(self, ranks: int) -> dict[int, Plain]:
        """Goes by the exact classes, since a subclass may rearrange its pages."""
        model, plain = self._scheduler.model_config, {}
        for whole in filter(None, (self._target, self._draft)):
            for pool, is_window in _parts(whole):
                if type(pool) is MLATokenToKVPool:
                    plain.update({b.data_ptr(): Plain("latent", str(pool.dtype), 1) for b in pool.kv_buffer})
                elif type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd":
                    heads = pool.head_num * ranks
                    if pool.head_num == 1 and whole is self._target:  # It may be a copy of its neighbour's.
                        heads = model.get_swa_num_kv_heads(1) if is_window else model.get_num_kv_heads(1)
                    for name, layers in (("k", pool.k_buffer), ("v", pool.v_buffer)):
                        usual = [b for b in layers if b.ndim == 3 and b.shape[1] == max(1, heads // ranks)]
                        plain.update({b.data_ptr(): Plain(name, str(pool.dtype), heads) for b in usual})
        return plain

    def window(self) -> int:
        """Returns how many of a request's last tokens a sliding window keeps."""
        return int(max(kv_storage_of(self._requests, self._allocator).retained_window_lengths().values()))

    def rows_in_item(self, state_type: str) -> int:
        """SGLang lists a DSA tail by requests, and then moves only some slots of a request's ring."""
        return (
            int(utils.get_dsa_tail_state_indices(self._target, 0, 1)[-1]) if state_type == "dsa_tail" else 1
        )


def rows_of(state_type: str, indices: Any) -> list[int]:
    """Returns the rows that one of a request's `state_indices` stands for."""
    if indices is None:
        return []
    if state_type == "dsa_tail":
        indices = utils.dsa_tail_slot_rows(indices)[0]
    return list(numpy.ravel(indices).tolist())


def _parts(pool: Any) -> list[tuple[Any, bool]]:
    """Returns the pools of tokens within one, each with whether it is a window's."""
    if type(pool) is SWAKVPool:
        return [(pool.full_kv_pool, False), (pool.swa_kv_pool, True)]
    return [(pool.full_kv_pool if type(pool) is HybridLinearKVPool else pool, False)]


def _tensors_of(owners: tuple[Any, ...]) -> Iterator[torch.Tensor]:
    """Yields the tensors that these objects hold, the nearest first."""
    waiting, seen = collections.deque(owners), set()
    while waiting:
        if id(each := waiting.popleft()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, (list, tuple, dict)) or type(each).__module__.startswith("sglang."):
            waiting.extend(gc.get_referents(each))
