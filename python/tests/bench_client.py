"""Times the client's calls on the caller's thread, and an open offer's last step against a whole pull."""

import random
import statistics
import time

from kvhaul import Client
from tests.support import PROGRAM

TOKENS, STEPS, ROUNDS = 4096, 8, 15  # 512 MiB of Llama-3.1-8B
BLOCKS = TOKENS // 16
CACHE = {"model": "m", "dtype": "bfloat16", "layers": 32, "kv_heads": 8, "head_size": 128, "blocks": BLOCKS}


def timed(seconds, call, *args, **kwargs):
    began = time.perf_counter()
    result = call(*args, **kwargs)
    seconds.append(time.perf_counter() - began)
    return result


def finish(*clients):
    for client in clients:
        (event,) = client.events(None)
        assert event.ok, event


def calls(producer, consumer):
    seconds = {"offer": [], "hold": [], "pull": []}
    blocks = list(range(16))
    for id in map(str, range(300)):  # To use an id again at once would cost one more call.
        time.sleep(0.002)  # An engine's calls are not back to back.
        ticket = timed(seconds["offer"], producer.offer, id, producer.arena(), blocks, 256)
        time.sleep(0.002)
        timed(seconds["hold"], consumer.hold, id, [ticket])
        time.sleep(0.002)
        timed(seconds["pull"], consumer.pull, id, [ticket], consumer.arena(), blocks, 256, skip_tokens=255)
        finish(consumer, producer)
    return {name: statistics.median(times) for name, times in seconds.items()}


def tails(producer, consumer):
    source, target = producer.arena(), consumer.arena()
    whole, tail = [], []
    for _ in range(ROUNDS):
        ours, theirs = random.sample(range(BLOCKS), BLOCKS), random.sample(range(BLOCKS), BLOCKS)
        ticket = producer.offer("r", source, theirs, TOKENS)
        began = time.perf_counter()
        consumer.pull("r", [ticket], target, ours)
        finish(consumer)
        whole.append(time.perf_counter() - began)
        finish(producer)

        consumer.pull("r", [producer.offer("r", source, open=True)], target, ours)
        for step in range(1, STEPS + 1):
            time.sleep(whole[-1] / 4)  # The prefill of a chunk.
            began = time.perf_counter()
            producer.extend("r", source, theirs, TOKENS * step // STEPS, open=step < STEPS)
        finish(consumer)
        tail.append(time.perf_counter() - began)
        finish(producer)
    return statistics.median(whole), statistics.median(tail)


if __name__ == "__main__":
    for transport in ("shm", "tcp"):
        config = {"listen": "127.0.0.1:0", "cache": CACHE, "transports": [transport]}
        with Client.start(config, program=PROGRAM) as one, Client.start(config, program=PROGRAM) as other:
            each = ", ".join(f"{name} {1000 * took:.2f} ms" for name, took in calls(one, other).items())
            whole, tail = tails(one, other)
        print(f"{transport}: {each}")
        print(
            f"{transport}: a whole pull {1000 * whole:.0f} ms, after the last step {tail / whole:.0%} of that"
        )
