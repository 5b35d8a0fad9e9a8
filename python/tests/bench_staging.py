"""Times the staging of a Llama-3.1-8B prompt on one core, against one memcpy of as many bytes."""

import random
import statistics
import time

import torch

from kvhaul._engine.device_copies import Scratch
from kvhaul._engine.lanes import Lane
from kvhaul._engine.staging import Staging
from kvhaul.vllm import _layout

LAYERS, HEADS, BLOCK_SIZE, HEAD_SIZE, BLOCKS = 32, 8, 16, 128, 125
SIZES = {"L": LAYERS, "B": 2 * BLOCKS, "H": HEADS, "N": BLOCK_SIZE, "C": 2 * HEAD_SIZE}
ROUNDS = 15


def measure(layout):
    memory = torch.ones([SIZES[axis] for axis in layout], dtype=torch.bfloat16)
    caches = memory.permute(*map(layout.index, "LBHNC"))
    geometry, lane = _layout.Geometry(HEADS, HEADS, HEAD_SIZE, 2), Lane.full(BLOCK_SIZE)
    views = [_layout.read(_layout.Layer(cache, geometry, "FLASH_ATTN"), lane, "", "")[1] for cache in caches]
    staging, arena = Staging(views, [0] * LAYERS, Scratch()), memoryview(bytearray(memory.nbytes // 2))
    as_bytes = memoryview(memory.view(-1).view(torch.uint8).numpy())[: len(arena)]
    blocks, slots = random.Random(0).sample(range(2 * BLOCKS), BLOCKS), list(range(BLOCKS))
    copies = {
        "plain": lambda: arena.__setitem__(slice(None), as_bytes),
        "store": lambda: staging.store(arena, [blocks], slots),
        "load": lambda: staging.load(arena, slots, [blocks]),
    }
    seconds = {name: [] for name in copies}
    for _ in range(ROUNDS):
        for name, copy in copies.items():
            began = time.perf_counter()
            copy()
            seconds[name].append(time.perf_counter() - began)
    return map(statistics.median, seconds.values())


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("layout  one memcpy of 250 MiB  store  load   (as shares of its speed)")
    for layout in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"):
        plain, store, load = measure(layout)
        print(f"{layout:7} {1000 * plain:18.0f} ms {plain / store:6.0%} {plain / load:5.0%}")
