"""Stand-ins for a model's layers, with vLLM's real specs, for the engines of stepped.py.

What a layer keeps is random bytes that follow from its name and the tokens so far. It checks every
byte that it would read, so any that is wrong or missing shows.
"""

import functools
import importlib
import math
import random
from dataclasses import dataclass, field, replace
from types import SimpleNamespace as Fields
from unittest import mock

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCKS = 256
HAS_MANAGERS = not hasattr(caches, "KVCacheGroupSpec")  # 0.35 has them where 0.32 has kinds of spec.


def noise(seed, *shape):
    data = bytearray(random.Random(repr(seed)).randbytes(math.prod(shape)))
    return torch.frombuffer(data, dtype=torch.uint8).view(shape)


def share(whole, rank, tp):
    """A rank's heads, which are the first axis. With fewer heads than ranks, neighbours have the same."""
    return whole[rank * len(whole) // tp :][: max(1, len(whole) // tp)]


def backend(name):
    return lambda: Fields(get_name=lambda: name)


@dataclass
class Attention:
    name: str
    heads: int = 2
    window: int = 0
    chunk: int = 0
    latent: bool = False
    backend: str = "FLASH_ATTN"
    rearranged: bool = False
    draft: bool = False
    fields: dict = field(default_factory=dict)
    """More of its spec."""
    guesses: list = field(default_factory=list, compare=False)
    """Of a draft's layer: whether it found the right KV, for each time that it ran."""

    def rule(self):
        if self.window:
            return "SlidingWindow", {"sliding_window": self.window}
        if self.chunk:
            return "ChunkedLocalAttention", {"attention_chunk_size": self.chunk}
        return "FullAttention", {}

    def spec(self, block_size, tp):
        sizes = {"num_kv_heads": max(1, self.heads // tp), "head_size": 2, "dtype": torch.float32}
        kind, rule = ("Attention", {}) if HAS_MANAGERS else self.rule()
        kind = "MLAAttention" if self.latent else kind
        return getattr(caches, f"{kind}Spec")(block_size=block_size, **{**sizes, **rule, **self.fields})

    def build(self, block_size, rank, tp, shard, allocate):
        """Returns what vLLM would give a connector, and a function that runs some tokens."""
        spec = self.spec(block_size, tp)
        width = spec.state_content_size_bytes
        memory = allocate(BLOCKS, spec.num_heads, block_size, width)
        cells = memory.view(BLOCKS, -1, width, block_size).transpose(2, 3) if self.rearranged else memory

        @functools.cache
        def kept(tokens):
            return share(noise((self.name, tokens), self.heads, width), rank, tp)

        def run(tokens, start, table):
            def cell(n):
                place = n // (shard.run * shard.ranks) * shard.run + n % shard.run
                return cells[table[place // block_size], :, place % block_size]

            def ours(numbers):
                return [n for n in numbers if n // shard.run % shard.ranks == shard.rank]

            first = (
                max(0, start - self.window + 1) if self.window else start - start % (self.chunk or 1 << 30)
            )
            right = all(cell(n).equal(kept(tokens[: n + 1])) for n in ours(range(first, start)))
            for n in ours(range(start, len(tokens))):
                cell(n).copy_(kept(tokens[: n + 1]))
            if self.draft:  # A draft's KV never changes an answer.
                self.guesses.append(right)
            return right or self.draft

        module = mock.Mock(
            AttentionLayerBase,
            get_attn_backend=backend(self.backend),
            is_draft_layer=self.draft,
            kv_sharing_target_layer_name=None,
        )
        return module, memory.view(spec.dtype), run


@dataclass
class State:
    name: str
    family: str
    """vLLM's class, below its package of Mamba layers."""
    projections: tuple = ()
    """The heads of each input of the convolution, and the size of one."""
    recurrent: tuple = ()
    """The heads and the two sizes of the recurrent state."""
    replicated: bool = False
    drafts: int = 0
    """The rows that speculative decoding adds to the convolution's state."""
    ROWS = 3

    def rule(self):
        return "Mamba", {"enable_prefix_caching": True}

    def states(self, tokens, rank, tp):
        """Returns the bytes of each state, cut up as vLLM cuts the weights that make it."""
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        rank, tp = (0, 1) if self.replicated else (rank, tp)
        states = []
        if self.projections:
            parts = [noise((self.name, tokens, n), *p, self.ROWS, 2) for n, p in enumerate(self.projections)]
            inputs = torch.cat([share(part, rank, tp).flatten(0, 1) for part in parts])
            states.append(inputs if is_conv_state_dim_first() else inputs.transpose(0, 1))
        if self.recurrent:
            states.append(share(noise((self.name, tokens), *self.recurrent, 4), rank, tp))
        return states

    def with_drafts(self, states, filler):
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        if self.drafts:
            padding = (0, 0, 0, self.drafts) if is_conv_state_dim_first() else (0, 0, 0, 0, 0, self.drafts)
            states[0] = torch.nn.functional.pad(states[0], padding, value=filler)
        return states

    def spec(self, block_size, tp):
        states = self.with_drafts(self.states((), 0, tp), 0)
        spec = caches.MambaSpec(
            block_size=block_size,
            shapes=tuple(tuple(state.shape[:-1]) for state in states),
            dtypes=tuple({2: torch.bfloat16, 4: torch.float32}[state.shape[-1]] for state in states),
            tp_replicated=self.replicated,
            **({} if HAS_MANAGERS else {"mamba_cache_mode": "align"}),
        )
        return self.with_components(spec, tp) if hasattr(spec, "components") else spec

    def with_components(self, spec, tp):
        """Since 0.36 the layers of these families declare how the ranks share their states."""
        from vllm.model_executor.layers.mamba import mamba_utils as mamba

        channels = [max(1, heads // tp) * size for heads, size in self.projections]
        family = self.family.rpartition(".")[2], len(spec.shapes)
        if family == ("MambaMixer2", 2):
            shards = dict.fromkeys("BC", self.projections[1][0])
            return mamba.create_conv_temporal_state_spec(spec, dict(zip("xBC", channels)), None, shards)
        if family == ("GatedDeltaNetAttention", 2):
            return mamba.create_conv_temporal_state_spec(spec, dict(zip("qkv", channels)))
        if family == ("ShortConv", 1):
            sizes = {"parts": (("conv", *channels),), "state_len": self.ROWS, "element_bytes": 2}
            conv = mamba.ConvComponentSpec(
                block_size=spec.block_size, dim_first=mamba.is_conv_state_dim_first(), **sizes
            )
            return replace(spec, component_specs=(("conv", conv),))
        if family == ("LinearAttention", 1):
            heads, *sizes = spec.shapes[0]
            state = caches.ComponentSpec(
                block_size=spec.block_size, num_heads=heads, state_content_bytes=4 * math.prod(sizes)
            )
            return replace(spec, component_specs=(("temporal", state),))
        return spec

    def build(self, block_size, rank, tp, _shard, allocate):
        spec = self.spec(block_size, tp)
        size = spec.state_content_size_bytes
        pages = allocate(BLOCKS, size + 16)[:, :size]  # vLLM pads them.
        where, _, name = f"vllm.model_executor.layers.mamba.{self.family}".rpartition(".")
        members = {
            "num_spec": self.drafts,
            "get_state_shape": lambda _: spec.shapes,
            "get_state_dtype": lambda _: spec.dtypes,
            "get_attn_backend": lambda _: backend(name)(),
        }
        kind = type(f"Tiny{name}", (getattr(importlib.import_module(where), name),), members)
        kind.__abstractmethods__ = frozenset()
        module, cache = object.__new__(kind), pages.view(torch.int8)[:, None, None]
        module.bind_kv_cache(cache)

        def kept(tokens, filler):
            return torch.cat(
                [state.flatten() for state in self.with_drafts(self.states(tokens, rank, tp), filler)]
            )

        read = kept((), 0) == kept((), 1)

        def run(tokens, start, table):
            right = not start or pages[table[(start - 1) // block_size]][read].equal(
                kept(tokens[:start], 0)[read]
            )
            pages[table[(len(tokens) - 1) // block_size]] = kept(tokens, 7)
            return right

        return module, cache, run


def cache_group(layers, block_size=4, tp=1, held=None):
    """Returns vLLM's group for layers that share a block table, in a stage that has those in `held`."""
    every = {layer.name: layer.spec(block_size, tp) for layer in layers}
    specs = {name: spec for name, spec in every.items() if held is None or name in held}
    if HAS_MANAGERS:
        kind, rule = layers[0].rule()
        manager = getattr(managers, f"{kind}Manager")
        policy = caches.ManagerConfig(manager, manager.Params(**rule))
        return caches.KVCacheGroup(specs, policy, block_size, every[layers[0].name].dcp_sharded)
    if len(set(every.values())) == 1:
        return caches.KVCacheGroupSpec(list(specs), every[layers[0].name])
    return caches.KVCacheGroupSpec(list(specs), caches.UniformTypeKVCacheSpecs(block_size, specs or every))


def cache_config(*groups, whole_model=None):
    config = caches.KVCacheConfig(BLOCKS, [], list(groups))
    config.hash_block_size = getattr(groups[0], "block_size", None) or groups[0].kv_cache_spec.block_size
    config.global_kv_cache_groups = whole_model or groups
    return config
