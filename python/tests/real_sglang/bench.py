"""Times handovers and failures between real servers, with kvhaul and with mooncake_tcp, in turns."""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import sys
import time
from pathlib import Path

from tests.programs import Failed, longest_gap, only
from tests.real_sglang.servers import HAS_MOONCAKE, Pair, Server, prompt

LENGTHS = (256, 2048, 8192)
CACHE_TOKENS = 10240
BACKENDS = {"shm": "kvhaul", "tcp": "kvhaul", "mooncake": "mooncake_tcp"}
# SGLang's own mark for a request that a decoder takes with no prefill. Nothing connects to it.
NO_PREFILL = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}
BARE = {"return_logprob": False, "top_logprobs_num": 0}


def start(name, role):
    arguments = [
        *("--dtype", "bfloat16", "--disable-radix-cache", "--chunked-prefill-size", 2048),
        *("--max-total-tokens", CACHE_TOKENS, "--context-length", CACHE_TOKENS - 16),
        *("--num-reserved-decode-tokens", 16),
    ]
    settings = {"transports": [name], "pool_tokens": None, "timeouts": {"start": "60s"}}
    env = {"KVHAUL_TEST_BEFORE": "import tests.real_sglang.timing"}
    options = {"model": "hollow", "backend": BACKENDS[name], "settings": settings, "env": env}
    return Server(f"{name}-{role}", role, *arguments, **options)


def last_forward(server):
    return float(Path(f"{server.steps}.ends").read_text().split()[-1])


def hand_over(prefill, decode, length):
    """Returns when the prefill's last forward pass ended, and when the decoder's first token came."""
    sent, awaited = Pair(prefill, decode).send(prompt(length), new=1, **BARE)
    decode.read(awaited)
    ended = time.monotonic()
    prefill.read(sent)
    return last_forward(prefill), ended


def added(prefill, decode, length):
    """What a handover takes beyond the time in which the prefill server would have answered itself."""
    began, ended = hand_over(prefill, decode, length)
    prefill.read(prefill.send(prompt(16), new=1, **BARE))
    return ended - began - (time.monotonic() - last_forward(prefill))


def gap(prefill, decode, length):
    other = decode.send(prompt(16), new=1900, stream=True, rid="other", **NO_PREFILL, **BARE)
    seconds = longest_gap(other, lambda: hand_over(prefill, decode, length))
    decode.post("/abort_request", rid="other")
    time.sleep(0.3)
    return seconds


def time_to_fail(prefill, decode, fault):
    """From a signal to all the processes of a prefill server, in mid-prompt, to the decoder's error."""
    with prefill.hanging(step=2) as hung:
        connections = Pair(prefill, decode).send(prompt(max(LENGTHS)), **BARE)
        hung()
        os.killpg(prefill.process.pid, fault)
        began = time.monotonic()
        with contextlib.suppress(Failed), contextlib.closing(connections[0]):
            decode.read(connections[1])
            raise RuntimeError("the request has not failed")
        return time.monotonic() - began


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def measure(rounds, faults):
    pairs = {name: [start(name, role) for role in ("prefill", "decode")] for name in BACKENDS}
    for server in itertools.chain(*pairs.values()):
        server.ready()
    for name, _ in itertools.product(pairs, range(2)):  # That touches every page of caches and pools.
        hand_over(*only(pairs, name), max(LENGTHS))

    row("Figure", "Tokens", "kvhaul, shm", "kvhaul, tcp", "mooncake_tcp", "tcp's ratio")
    for (title, figure), length in itertools.product(
        (("Added ms", added), ("Longest gap, ms", gap)), LENGTHS
    ):
        seconds = {name: [] for name in pairs}
        for _, name in itertools.product(range(rounds), pairs):
            seconds[name].append(figure(*only(pairs, name), length))
        medians = [statistics.median(seconds[name]) for name in pairs]
        row(title, f"{length:,}", *(f"{1000 * s:,.0f}" for s in medians), f"{medians[1] / medians[2]:.0%}")

    for title, fault in (("Frozen", signal.SIGSTOP), ("Killed", signal.SIGKILL)) if faults else ():
        cells = []
        for name, pair in pairs.items():
            only(pairs, name)
            for n, role in enumerate(("prefill", "decode")):
                pair[n].kill()
                pair[n] = start(name, role)
            hand_over(*pair, 16)
            cells.append(f"{time_to_fail(*pair, fault):.2f}")
        row(f"{title}: s to the error", f"{max(LENGTHS):,}", *cells, "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="the medians are of so many")
    parser.add_argument("--no-faults", action="store_true", help="leave out the times to fail")
    given = parser.parse_args()
    if not HAS_MOONCAKE:
        sys.exit("Mooncake needs libibverbs, which Debian has as libibverbs1")
    measure(given.rounds, not given.no_faults)
