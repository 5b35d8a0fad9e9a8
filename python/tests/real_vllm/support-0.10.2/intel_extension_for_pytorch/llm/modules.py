"""Paged attention in plain torch, over caches of shape [block, head, token, head_size]."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def _attend(query, keys, values, table, length, scale):
    """Attends from the last len(query) of a sequence's `length` tokens."""
    table = table[: -(-length // keys.shape[2])].long()
    k, v = (cache[table].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (keys, values))
    visible = torch.ones(len(query), length, dtype=torch.bool).tril(length - len(query))
    out = scaled_dot_product_attention(
        query.transpose(0, 1)[None], k[None], v[None], visible, scale=scale, enable_gqa=True
    )
    return out[0].transpose(0, 1)


class PagedAttention:
    @staticmethod
    def reshape_and_cache(key, value, keys, values, slots):
        block, token = slots.long() // keys.shape[2], slots.long() % keys.shape[2]
        keys[block, :, token] = key
        values[block, :, token] = value

    @staticmethod
    def single_query_cached_kv_attention(out, query, keys, values, _heads, scale, tables, lengths, *_):
        for i, length in enumerate(lengths.tolist()):
            out[i : i + 1] = _attend(query[i : i + 1], keys, values, tables[i], length, scale)

    @staticmethod
    def flash_attn_varlen_func(
        out, query, keys, values, q_starts, kv_starts, _max_q, _max_kv, scale, _causal, tables, *_
    ):
        for i, length in enumerate(kv_starts.diff().tolist()):
            rows = slice(int(q_starts[i]), int(q_starts[i + 1]))
            out[rows] = _attend(query[rows], keys, values, tables[i], length, scale)
