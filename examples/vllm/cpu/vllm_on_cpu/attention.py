"""Causal attention over a cache of the GPU backends' form: [block, head, token, K then V]."""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Batches]:
        return Batches

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[MultipleOf]:
        return [MultipleOf(8)]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class Batches(AttentionMetadataBuilder):
    """Describes a step as the rows, the block table and the whole length of each of its requests."""

    def __init__(self, *arguments: Any, **options: Any) -> None:  # The base class's is abstract.
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        step = common_attn_metadata
        starts = step.query_start_loc[: step.num_reqs + 1].tolist()
        return list(
            zip(map(slice, starts, starts[1:]), step.block_table_tensor.long(), step.seq_lens.tolist())
        )


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        *_: Any,
    ) -> None:
        if alibi_slopes or logits_soft_cap:
            raise NotImplementedError("vllm_on_cpu has no ALiBi or soft cap")
        self.window = sliding_window
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        if cache.numel():
            (rows,) = torch.where(slots >= 0)  # The others are padding.
            blocks, tokens = slots[rows] // cache.shape[2], slots[rows] % cache.shape[2]
            cache[blocks, :, tokens] = torch.cat((key[rows], value[rows]), dim=2)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,
        batch: Any,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        output.zero_()
        for rows, table, length in batch or ():
            queries = query[rows].transpose(0, 1).float()
            context = cache[table[: -(-length // cache.shape[2])]].transpose(0, 1).flatten(1, 2)
            earlier, window = length - queries.shape[1], self.window or length
            start = max(0, earlier - window + 1)  # What lies before it may have been freed.
            keys, values = context[:, start:length].float().chunk(2, dim=2)
            distance = torch.arange(earlier, length)[:, None] - torch.arange(start, length)
            visible = (distance >= 0) & (distance < window)
            attended = torch.nn.functional.scaled_dot_product_attention(
                queries[None], keys[None], values[None], visible, scale=self.scale, enable_gqa=True
            )
            output[rows] = attended[0].transpose(0, 1)
        return output
