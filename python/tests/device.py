"""Hands a cache over between two workers on one device, with torch alone: `make test-gpu`.

It checks the bytes, and measures for how long the engine's thread and its stream are held up.
"""

import importlib.util
import logging
import random
import secrets
import statistics
import sys
import time

from kvhaul import Client
from kvhaul._engine import parts
from kvhaul._engine.commands import Offer, Pull
from kvhaul._engine.groups import Form, Group
from kvhaul._engine.lanes import Lane
from kvhaul._engine.pool import Pool
from kvhaul._engine.worker import Worker
from tests.support import PROGRAM, TIMEOUT

if HAS_TORCH := importlib.util.find_spec("torch") is not None:
    import torch

    from kvhaul._engine.copier import copier_for
    from kvhaul._engine.staging import Staging

HEADS, BLOCK_SIZE, HEAD_SIZE = 8, 16, 128
LANE = Lane.full(BLOCK_SIZE)
log = logging.getLogger("kvhaul")


class Side:
    def __init__(self, device, layers, tokens):
        blocks = tokens // BLOCK_SIZE
        shape = (layers, 2 * blocks, HEADS, 2, 1, BLOCK_SIZE, HEAD_SIZE)
        self.cache = torch.zeros(shape, dtype=torch.int16, device=device)
        self.table = random.sample(range(2 * blocks), blocks)
        self.spans = Pool([LANE], tokens, 1).take("all", tokens)
        self.staging = Staging(self.cache.unbind(), [0] * layers)
        sizes = {"layers": layers, "kv_heads": HEADS, "head_size": HEAD_SIZE, "block_size": BLOCK_SIZE}
        cache = {"model": "m", "dtype": "bfloat16", "blocks": blocks, "order": self.staging.order, **sizes}
        config = {"listen": "127.0.0.1:0", "cache": cache, "timeouts": {"start": "60s", "stall": "60s"}}
        self.client = Client.start(config, program=PROGRAM, timeout=TIMEOUT)
        copier = copier_for(device, self.client.arena(), log)
        self.worker = Worker(self.client, [Group("kv", LANE, Form.TOKENS, self.staging)], copier, log)


def hand_over(producer, consumer, id, tokens):
    """Returns the seconds that the engines' threads spent in their workers, and those of the whole."""
    source, device = producer.cache, producer.cache.device
    new = torch.randint(-(1 << 15), 1 << 15, source.shape, dtype=source.dtype, device=device)
    for _ in range(1 if device.type == "cpu" else 50):  # A copy that did not wait would get in before these.
        source.zero_()
        consumer.cache.zero_()
    source.copy_(new)

    key, cuts, began = secrets.token_hex(16), parts.cut(tokens, [LANE]), time.perf_counter()
    tickets = [{"address": producer.worker.address, "key": key}]
    producer.worker.run([Offer(id, id, 0, producer.spans, [producer.table], tokens, key, cuts)])
    consumer.worker.run([Pull(id, id, tickets, cuts, consumer.spans, [consumer.table], ["kv"])])
    held = time.perf_counter() - began
    for worker in (consumer.worker, producer.worker):
        while id not in worker.results.ended:
            assert time.perf_counter() - began < TIMEOUT, f"{id} has not ended"
            worker.poll(1)
        assert not worker.results.outcomes[-1].code, worker.results.outcomes[-1]
    whole = time.perf_counter() - began
    assert consumer.cache[:, consumer.table].equal(new[:, producer.table]), "wrong bytes arrived"
    consumer.cache[:, consumer.table] = 0
    assert not consumer.cache.any(), "blocks of other requests were written"
    return held, whole


def blocking_copy(side):
    """Returns the seconds for which a copy to pageable memory on the engine's own stream would hold it."""
    memory = memoryview(bytearray(b"\1") * len(side.client.arena().buffer))
    began = time.perf_counter()
    side.staging.store(memory, [side.table], side.spans[LANE].slots)
    side.cache[0, 0].cpu()
    return time.perf_counter() - began


def run(device, layers, tokens, rounds):
    """Returns the medians of hand_over's two figures, and blocking_copy's."""
    producer, consumer = Side(device, layers, tokens), Side(device, layers, tokens)
    try:
        figures = [hand_over(producer, consumer, f"r{n}", tokens) for n in range(rounds)]
        for side in (producer, consumer):  # A new arena has to be pinned, and the old one let go.
            side.client.restart()
            side.client.arena(TIMEOUT)
        hand_over(producer, consumer, "restarted", tokens)
        return *map(statistics.median, zip(*figures)), blocking_copy(producer)
    finally:
        producer.worker.close()
        consumer.worker.close()


if __name__ == "__main__":
    if not (HAS_TORCH and torch.accelerator.is_available()):
        print(f"SKIP: {sys.executable} has no torch that finds a GPU. Name another with PYTHON=")
        sys.exit()
    logging.basicConfig(level=logging.WARNING)
    held, whole, blocking = run(torch.accelerator.current_accelerator(), layers=32, tokens=8192, rounds=5)
    print(f"Every byte of 1 GiB arrived, in {1000 * whole:.0f} ms with the work that was queued before it.")
    print(
        f"The engines were held for {1000 * held:.2f} ms. One blocking copy takes {1000 * blocking:.0f} ms."
    )
