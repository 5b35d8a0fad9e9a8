"""The kernels that SGLang's speculative decoding lacks on a CPU, for drafts that are chains and not trees."""

import os
import types
from pathlib import Path

import sgl_kernel
import torch


def _attend(queries, keys, values, slots, scale):
    """The queries are the last of the tokens in `slots`."""
    seen = torch.ones(len(queries), len(slots), dtype=torch.bool).tril(len(slots) - len(queries))
    by_head = (each.transpose(0, 1) for each in (queries, keys[slots], values[slots]))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*by_head, attn_mask=seen, scale=scale, enable_gqa=True).transpose(0, 1)


def _extend(
    queries, _k, _v, out, keys, values, _ks, _vs, tables, requests, lengths, counts, starts, _, scale, *__
):
    for request, length, count, start in zip(requests, lengths, counts, starts):
        own = slice(start, start + count)
        out[own] = _attend(queries[own], keys, values, tables[request, :length], scale)


def _decode(
    queries, keys, values, _ks, _vs, out, key, value, slots, _, tables, requests, lengths, scale, *__
):
    keys[slots], values[slots] = key, value
    for n, (request, length) in enumerate(zip(requests, lengths)):
        out[n : n + 1] = _attend(queries[n : n + 1], keys, values, tables[request, :length], scale)


def _read_slots(requests, tables, starts, ends, out, *_):
    slots = torch.cat([tables[request, start:end] for request, start, end in zip(requests, starts, ends)])
    out[: len(slots)] = slots


def _write_slots(requests, tables, starts, ends, slots, _):
    for request, start, end, own in zip(requests, starts, ends, slots.split((ends - starts).tolist())):
        tables[request, start:end] = own


def _read_draft_slots(requests, tables, lengths, out, _, __, steps):
    _read_slots(requests, tables, lengths, lengths + steps, out)


def _build_chain(_parents, _scores, lengths, _mask, positions, index, following, *_):
    tokens = index.shape[1]
    positions[:] = (lengths[:, None] + torch.arange(tokens)).flatten()
    index[:] = torch.arange(index.numel()).view_as(index)
    following[:, :-1] = torch.arange(1, tokens)


def _verify(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    """Also notes what the draft has proposed, which an answer does not show."""
    with Path(os.environ["KVHAUL_TEST_STEPS"]).with_suffix(".drafts").open("a") as file:
        print(*candidates.flatten().tolist(), file=file)
    accept_token_num[:] = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    for n, accepted in enumerate(accept_token_num + 1):
        accept_index[n, :accepted] = retrive_index[n, :accepted]
        predicts[retrive_index[n, :accepted]] = target_predict[n, :accepted].to(predicts.dtype)


def _fill_bonus(tokens, lengths, bonus, stride):
    bonus[:] = tokens.flatten()[torch.arange(len(lengths)) * stride + lengths - 1]


def supply():
    """Call it before SGLang imports them."""
    vars(sgl_kernel).update(
        assign_draft_cache_locs_contiguous_cpu=_read_draft_slots,
        assign_extend_cache_locs_cpu=_read_slots,
        assign_req_to_token_pool_cpu=_write_slots,
        build_draft_decode_metadata_cpu=lambda tables, requests, *_: tables[requests],
        build_tree_kernel_efficient_cpu=_build_chain,
        copy_all_layer_kv_cache_cpu=lambda *_: None,  # It is warmed up, and only trees use it.
        fill_bonus_tokens_cpu=_fill_bonus,
        verify_tree_greedy_cpu=_verify,
    )
    torch.ops.sgl_kernel.extend_attention_cpu, torch.ops.sgl_kernel.decode_attention_cpu = _extend, _decode


def allow_backend():
    """SGLang drafts on a CPU only with its intel_amx backend, which it drops if the CPU has no AMX."""
    from sglang.srt.arg_groups import overrides

    platform = overrides.get_platform()

    class WithAMX(types.SimpleNamespace):
        has_amx = True

        def __getattr__(self, name):
            return getattr(platform, name)

    overrides.get_platform = WithAMX
