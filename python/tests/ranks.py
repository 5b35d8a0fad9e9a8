"""Real workers and sidecars, with caches allocated as the engines do on CUDA, and a minimal scheduler."""

import collections
import itertools
import logging
import math
import random
import secrets
import time
from typing import NamedTuple

import torch

from kvhaul import Client
from kvhaul._engine import commands
from kvhaul._engine.copier import copier_for
from kvhaul._engine.cuts import Cuts, part_size
from kvhaul._engine.device_copies import Scratch
from kvhaul._engine.groups import Form, Group, Turns, slot_bytes
from kvhaul._engine.lanes import Lane
from kvhaul._engine.pool import Pool
from kvhaul._engine.staging import Staging
from kvhaul._engine.worker import Worker
from tests.support import PROGRAM, TIMEOUT

log = logging.getLogger("kvhaul")
_numbers = itertools.count()


class Model(NamedTuple):
    layers: int = 2
    heads: int = 2
    head_size: int = 8
    latent: bool = False


TINY, LATENT, LLAMA_8B = Model(), Model(heads=1, latent=True), Model(32, 8, 128)


def _as_vllm(model, heads, blocks, block_size, device):
    """One allocation for each layer, of [block, token, head, K and V]."""
    shape = blocks, block_size, heads, 1 if model.latent else 2, 1, model.head_size
    layers = [torch.zeros(shape, dtype=torch.int16, device=device) for _ in range(model.layers)]
    return {"kv": [layer.permute(0, 2, 3, 4, 1, 5) for layer in layers]}


def _as_sglang(model, heads, blocks, block_size, device):
    """One allocation for each layer's K and for its V, of [token, head, value]."""
    shape = blocks, 1, 1, block_size, heads, model.head_size
    return {
        name: [
            torch.zeros(shape, dtype=torch.int16, device=device).movedim(4, 1) for _ in range(model.layers)
        ]
        for name in (["latent"] if model.latent else ["k", "v"])
    }


ENGINES = {"vllm": (_as_vllm, 16), "sglang": (_as_sglang, 1)}


class Prompt:
    def __init__(self, tokens):
        self.id, self.tokens, self.key = f"r{next(_numbers)}", tokens, secrets.token_hex(16)
        self.seed, self.cuts, self.tickets = random.getrandbits(31), None, None


class Engine:
    """Its KV for a prompt is noise that follows from the prompt's seed."""

    def __init__(self, kind, device, tokens, model=TINY, tp=1, block_size=0, pool_tokens=None, **config):
        allocate, usual_size = ENGINES[kind]
        self.model, self.device, self.tp = model, device, tp
        self.lane = Lane.full(block_size or usual_size)
        self.part_size = part_size([self.lane], pool_tokens)
        self._free = list(range(self.lane.blocks_for(tokens) + 32))
        random.shuffle(self._free)
        self.tables, self.caches, self.workers, self.clients = {}, [], [], []
        self.sent, self.outcomes = collections.Counter(), collections.defaultdict(list)
        heads = max(1, model.heads // tp)
        for rank in range(tp):
            self.caches.append(allocate(model, heads, len(self._free), self.lane.block_size, device))
            self._start(rank, pool_tokens, config)

    def _start(self, rank, pool_tokens, config):
        model, scratch = self.model, Scratch()
        turns = Turns(rank, self.tp) if model.latent else Turns()
        groups = [
            Group(name, self.lane, Form.TOKENS, Staging(layers, [0] * len(layers), scratch), turns=turns)
            for name, layers in self.caches[rank].items()
        ]
        pool = Pool(slot_bytes(groups), pool_tokens, None, 1 << 20)
        shape = {
            "dtype": "bfloat16",
            "layers": model.layers,
            "kv_heads": model.heads,
            "head_size": model.head_size,
        }
        shape.update(blocks=pool.sizes[self.lane], block_size=self.lane.block_size, take_turns=model.latent)
        shapes = [
            {"name": group.name, "vectors": layers[0].shape[2], "order": group.staging.order, **shape}
            for group, layers in zip(groups, self.caches[rank].values())
        ]
        cache = {"model": "m", "groups": shapes, "tp_size": self.tp, "tp_rank": rank}
        timeouts = {"start": "60s", "stall": "60s", "lease": "120s", "pull": "120s", "drain": "1ms"}
        config = {"listen": "127.0.0.1:0", "cache": cache, "timeouts": timeouts, **config}
        self.clients.append(client := Client.start(config, program=PROGRAM, timeout=TIMEOUT))
        self.workers.append(Worker(client, groups, pool, copier_for(self.device, client.arena(), log), log))

    def close(self):
        for worker in self.workers:
            worker.close()

    def run(self, *given):
        for worker in self.workers:
            worker.run(given)

    def poll(self):
        for worker in self.workers:
            worker.poll(0.002)
            results = worker.take_results()
            self.run(*map(commands.Reserve, results.called))
            self.sent.update(results.sent)
            for outcome in results.outcomes:
                self.outcomes[outcome.id].append(outcome)

    def codes(self, prompt):
        """Returns how the transfer has ended on each rank, once it has on all."""
        outcomes = self.outcomes[prompt.id]
        return {outcome.code for outcome in outcomes} if len(outcomes) == self.tp else None

    @property
    def is_idle(self):
        return all(
            not worker._context.transfers and worker._context.pool.is_unused for worker in self.workers
        )

    def _kv(self, prompt):
        """Yields each layer of each rank, and what it should have in the prompt's blocks."""
        table = self.tables[prompt.id]
        for number, name in itertools.product(range(self.model.layers), self.caches[0]):
            _, heads, kv, _, size, values = self.caches[0][name][number].shape
            dice = torch.Generator().manual_seed(prompt.seed + 1000 * number + ord(name[0]))
            shape = len(table) * size, self.model.heads, kv, 1, values
            whole = torch.zeros(shape, dtype=torch.int16)
            whole[: prompt.tokens].random_(1, 1 << 15, generator=dice)
            whole = whole.unflatten(0, (-1, size)).movedim(1, 4)
            for rank, caches in enumerate(self.caches):
                first = rank * self.model.heads // self.tp
                yield caches[name][number], whole[:, first : first + heads]

    def _allocate(self, prompt, cached=0):
        count = self.lane.blocks_for(prompt.tokens)
        self.tables[prompt.id], self._free = self._free[:count], self._free[count:]
        assert len(self.tables[prompt.id]) == count, "the test's cache is too small"
        return self.tables[prompt.id][cached // self.lane.block_size :]

    def prepare(self, prompt):
        """Returns a function that queues the prompt's forward pass, and waits for nothing."""
        index = torch.tensor(self._allocate(prompt)).to(self.device)
        writes = [(layer, kv.contiguous().to(self.device)) for layer, kv in self._kv(prompt)]
        return lambda: [layer.index_put_((index,), kv) for layer, kv in writes]

    def lend(self, prompt, events=None, tokens=None):
        """Offers the prompt once the events have happened, by default all work so far."""
        if not prompt.cuts:
            prompt.cuts = Cuts.of(prompt.tokens, self.part_size)
            prompt.tickets = [{"address": worker.address, "key": prompt.key} for worker in self.workers]
            extents = {self.lane: self.lane.extent(prompt.tokens)}
            self.run(
                commands.Lend(prompt.id, prompt.id, prompt.cuts, extents),
                commands.Open(prompt.id, prompt.key),
            )
        steps = [commands.Grow(prompt.id, [self.tables[prompt.id]], tokens or prompt.tokens)]
        steps += [] if tokens else [commands.Reclaim(prompt.id, prompt.id)]
        for worker in self.workers:
            worker.run_after(worker.mark() if events is None else events, lambda: steps)

    def prefill(self, tokens):
        self.prepare(prompt := Prompt(tokens))()
        self.lend(prompt)
        return prompt

    def hold(self, prompt):
        self.run(commands.Hold(prompt.id, prompt.id, prompt.tickets))

    def pull(self, prompt, cached=0):
        extents, table = {self.lane: self.lane.extent(prompt.tokens, cached)}, self._allocate(prompt, cached)
        names = list(self.caches[0])
        self.run(commands.Pull(prompt.id, prompt.id, prompt.tickets, prompt.cuts, extents, [table], names))

    def loaded(self, *prompts):
        """Returns how many of each prompt's tokens are right on all ranks, counted in whole blocks."""
        counts, copies = [], {}
        for prompt in prompts:
            right = torch.ones(len(self.tables[prompt.id]), dtype=torch.bool)
            for layer, kv in self._kv(prompt):
                if id(layer) not in copies:
                    copies[id(layer)] = layer.cpu()
                right &= (copies[id(layer)][self.tables[prompt.id]] == kv).flatten(1).all(1)
            counts.append(min(prompt.tokens, int(right.sum()) * self.lane.block_size))
        return counts

    def others_are_untouched(self):
        layers = (layer for caches in self.caches for layers in caches.values() for layer in layers)
        return not any(layer.cpu()[self._free].any() for layer in layers)


def run_until(condition, *engines):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        for engine in engines:
            engine.poll()


def bytes_of(model, tokens):
    return 2 * tokens * math.prod(model[:3]) * (1 if model.latent else 2)
