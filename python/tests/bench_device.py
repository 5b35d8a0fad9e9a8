"""Times the staging of 1 GiB on a real device, beside one plain copy to pinned memory: `make test-gpu`."""

import statistics
import time
import unittest

import torch

from tests import device, ranks

TOKENS, ROUNDS = 8192, 5


def plain_copy():
    size = ranks.bytes_of(ranks.LLAMA_8B, TOKENS)
    source = torch.ones(size, dtype=torch.uint8, device=device.device())
    target = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    target.copy_(source)
    began = time.perf_counter()
    target.copy_(source)
    return time.perf_counter() - began


def measure(kind):
    """Returns the seconds of the copies to the pool and from it, and those on the engines' threads."""
    engines = [ranks.Engine(kind, device.device(), ROUNDS * TOKENS, ranks.LLAMA_8B) for _ in range(2)]
    (producer, consumer), figures = engines, []
    for _ in range(ROUNDS):
        producer.prepare(prompt := ranks.Prompt(TOKENS))()
        began = time.perf_counter()
        producer.lend(prompt)
        consumer.pull(prompt)
        held = time.perf_counter() - began
        ranks.run_until(lambda p=prompt: producer.codes(p) and consumer.codes(p), *engines)
        assert consumer.loaded(prompt) == [TOKENS], "wrong bytes arrived"
        figures.append([*(engine.outcomes[prompt.id][0].staging_seconds for engine in engines), held])
    for engine in engines:
        engine.close()
    return map(statistics.median, zip(*figures))


if __name__ == "__main__":
    try:
        plain = plain_copy()
    except unittest.SkipTest as reason:
        raise SystemExit(print(f"SKIP: {reason}")) from None
    print(f"One plain copy of 1 GiB takes {1000 * plain:.0f} ms. As shares of its speed:")
    for kind in ranks.ENGINES:
        store, load, held = measure(kind)
        print(
            f"{kind}: store {plain / store:.0%}, load {plain / load:.0%}; {1000 * held:.2f} ms of the engines"
        )
