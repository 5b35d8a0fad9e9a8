"""Times a handover between real servers, with kvhaul's connector and with NixlConnector, in turns."""

import argparse
import contextlib
import itertools
import json
import statistics
import time

from tests.programs import longest_gap, only
from tests.real_vllm.fleet import folder, prompt
from tests.real_vllm.servers import Server

LENGTHS = (256, 2048, 8192)
CACHE_TOKENS, TOKEN_BYTES = 10240, 128 << 10
# By route: kvhaul's transport, and the best settings that are known for UCX (see docs/nixl.md) and for
# NixlConnector's `num_threads`.
ROUTES = {
    "one machine": (
        "shm",
        {"UCX_TLS": "sysv,posix,self", "UCX_MM_SEG_SIZE": "34K", "UCX_MM_ERROR_HANDLING": "y"},
        0,
    ),
    "TCP": ("tcp", {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "72K", "UCX_TCP_RX_SEG_SIZE": "72K"}, 4),
}
_side_channels = itertools.count(8000)


def start(name, transports=None, arguments=(), env=()):
    arguments = [
        *("--worker-cls", "tests.real_vllm.timing_worker.Worker", "--no-enable-prefix-caching"),
        *("--max-model-len", CACHE_TOKENS - 16, "--max-num-batched-tokens", 2048),
        *("--kv-cache-memory-bytes", CACHE_TOKENS * TOKEN_BYTES, *arguments),
    ]
    settings = {"pool_tokens": None, "timeouts": {"start": "60s"}}
    options = {"model": "hollow", "dtype": "bfloat16", "blocks": CACHE_TOKENS // 16, "settings": settings}
    return Server(folder(), name, transports, arguments=arguments, env=env, **options)


def start_nixl(name, ucx, threads):
    config = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    config["kv_connector_extra_config"] = {"num_threads": threads}
    env = {**ucx, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(next(_side_channels))}
    return start(name, arguments=("--kv-transfer-config", json.dumps(config)), env=env)


def last_forward(server):
    return float(server.steps.read_text().split()[-1])


def answer(server, connection):
    return json.loads(server.read(connection))


def hand_over(prefill, decode, length):
    """Returns when the prefill's last forward pass ended, and when the decoder's first token came."""
    tokens, loaded = prompt(length), decode.metric("external_prefix_cache_hits_total")
    params = answer(prefill, prefill.send_prefill(tokens, logprobs=None))["kv_transfer_params"]
    answer(decode, decode.send(tokens, params, max_tokens=1, logprobs=None))
    ended = time.monotonic()
    loaded = decode.metric("external_prefix_cache_hits_total") - loaded
    assert loaded >= length - 1, f"{decode.name} loaded {loaded} of {length} tokens"
    return last_forward(prefill), ended


def added(prefill, decode, length):
    """What a handover takes beyond the time in which the prefill server would have answered itself."""
    began, ended = hand_over(prefill, decode, length)
    answer(prefill, prefill.send(prompt(16), max_tokens=1, logprobs=None))
    return ended - began - (time.monotonic() - last_forward(prefill))


def gap(prefill, decode, length):
    other = decode.send(prompt(16), max_tokens=1900, logprobs=None, ignore_eos=True, stream=True)
    return longest_gap(other, lambda: hand_over(prefill, decode, length))


def measure(route, rounds):
    transport, *tuning = ROUTES[route]
    with contextlib.ExitStack() as running:
        pairs = {
            "kvhaul": [start(f"kvhaul-{role}-{transport}", [transport]) for role in ("prefill", "decode")],
            "nixl": [start_nixl(f"nixl-{role}-{transport}", *tuning) for role in ("prefill", "decode")],
        }
        for server in itertools.chain(*pairs.values()):
            running.callback(server.kill)
        for server in itertools.chain(*pairs.values()):
            server.ready()
        for name, _ in itertools.product(pairs, range(2)):  # That touches every block of caches and pools.
            hand_over(*only(pairs, name), max(LENGTHS))

        for length in LENGTHS:
            cells = []
            for figure in (added, gap):
                seconds = {name: [] for name in pairs}
                for _, name in itertools.product(range(rounds), pairs):
                    seconds[name].append(figure(*only(pairs, name), length))
                ours, theirs = (statistics.median(seconds[name]) for name in pairs)
                cells += [f"{1000 * ours:,.0f}", f"{1000 * theirs:,.0f}", f"{ours / theirs:.0%}"]
            print("|", " | ".join([route, f"{length:,}", *cells]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the medians are of so many")
    parser.add_argument("--route", choices=ROUTES, action="append", help="only this one")
    given = parser.parse_args()
    print("| Route | Tokens | Added ms: kvhaul | Nixl | Ratio | Longest gap in ms: kvhaul | Nixl | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for route in given.route or ROUTES:
        measure(route, given.rounds)
