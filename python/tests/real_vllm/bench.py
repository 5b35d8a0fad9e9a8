"""Times handovers between real servers behind vllm-router, with kvhaul's connector and vLLM's two."""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import subprocess
import time
from typing import NamedTuple

from tests.programs import longest_gap, only
from tests.real_vllm.fleet import folder, prompt
from tests.real_vllm.servers import Router, Server

LENGTHS, CROWD = (256, 2048, 8192), 16
CACHE_TOKENS, TOKEN_BYTES = 10240, 128 << 10
OURS, THEIRS = ("together", "in turn"), ("nixl", "nixl-push")
NEAR, FAR = "10.0.0.1", "10.0.0.2"


class Route(NamedTuple):
    """kvhaul's transport, and the best known settings of UCX (see docs/nixl.md) and `num_threads`."""

    transport: object
    ucx: dict
    threads: int
    is_far: bool = False


_SHARED_MEMORY = {"UCX_TLS": "sysv,posix,self", "UCX_MM_SEG_SIZE": "34K", "UCX_MM_ERROR_HANDLING": "y"}
_TCP = {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "72K", "UCX_TCP_RX_SEG_SIZE": "72K"}
ROUTES = {
    "One machine": Route("shm", _SHARED_MEMORY, 0),
    "TCP": Route("tcp", {**_TCP, "UCX_NET_DEVICES": "lo"}, 4),
    "TCP, encrypted": Route(
        {"name": "tcp", "options": {"encrypt_loopback": True}}, {**_TCP, "UCX_NET_DEVICES": "lo"}, 4
    ),
    "10 Gbit/s": Route(
        {"name": "tcp", "options": {"encrypt": False}}, {**_TCP, "UCX_NET_DEVICES": "wire"}, 4, True
    ),
}
_BEFORE = "from tests.real_vllm import timing_worker; timing_worker.stop_spinning()\n"
_SHOW_DEVICES = "mount -t sysfs sysfs /sys"  # UCX looks there, and sees the namespace that mounted it.
_side_channels = itertools.count(8000)


@contextlib.contextmanager
def far_machine():
    """Yields the code with which a server joins a network namespace that is 10 Gbit/s away."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far:
        far.stdin.write(b"\n")
        far.stdin.flush()
        far.stdout.readline()  # It is in its namespace by now.
        script = [f"ip link add name wire type veth peer name wire netns {far.pid}"]
        for inside, address in (("", NEAR), (f"nsenter --target {far.pid} --net ", FAR)):
            script += [f"{inside}ip address add {address}/24 dev wire", f"{inside}ip link set dev wire up"]
            script += [f"{inside}ip link set lo up"]
            script += [f"{inside}tc qdisc add dev wire root tbf rate 10gbit burst 4mb latency 20ms"]
        subprocess.run(["sh", "-ec", "\n".join([*script, _SHOW_DEVICES])], check=True)
        namespace = f"os.open('/proc/{far.pid}/ns/net', os.O_RDONLY)"
        yield (
            "import ctypes, os; libc = ctypes.CDLL(None); CLONE_NEWNS = 0x20000\n"
            f"assert not (libc.setns({namespace}, 0) or libc.unshare(CLONE_NEWNS))\n"
            f"assert not os.system({_SHOW_DEVICES!r})"
        )


class Fleet:
    """For each contender: its prefill server, its decoder and its router."""

    def __init__(self, name, running):
        self._name, self._route, self._running = name.replace("/", ""), ROUTES[name], running
        self._enter_far = running.enter_context(far_machine()) if self._route.is_far else ""
        decode = self._kvhaul("decode")
        pairs = {
            "together": (self._kvhaul("prefill-together", transfer_mode="push"), decode),
            "in turn": (self._kvhaul("prefill"), decode),
            **{kind: (self._nixl(f"prefill-{kind}"), self._nixl(f"decode-{kind}")) for kind in THEIRS},
        }
        self.contenders = {}
        for kind, pair in pairs.items():
            router = Router(folder(), *(server.ready() for server in pair))
            running.callback(router.kill)
            self.contenders[kind] = (*pair, router.ready())
        for kind, _ in itertools.product(pairs, range(2)):  # That touches every block of caches and pools.
            hand_over(*only(self.contenders, kind), max(LENGTHS))

    def median(self, figure, length, is_timed, rounds):
        seconds = {kind: [] for kind in self.contenders}
        for _, kind in itertools.product(range(rounds), self.contenders):
            flag = (steps := self.contenders[kind][0].steps).with_name(f"{steps.name}.timed")
            flag.touch() if is_timed else flag.unlink(missing_ok=True)
            seconds[kind].append(figure(*only(self.contenders, kind), length))
        return {kind: statistics.median(each) for kind, each in seconds.items()}

    def _start(self, role, arguments=(), env=(), **options):
        arguments = [
            *("--worker-cls", "tests.real_vllm.timing_worker.Worker", "--no-enable-prefix-caching"),
            *(
                "--max-model-len",
                CACHE_TOKENS - 16,
                "--max-num-batched-tokens",
                2048,
                "--max-num-seqs",
                CROWD,
            ),
            *("--kv-cache-memory-bytes", CACHE_TOKENS * TOKEN_BYTES, *arguments),
        ]
        env = {**dict(env), "VLLM_NIXL_SIDE_CHANNEL_PORT": str(next(_side_channels))}
        env["KVHAUL_TEST_BEFORE"] = _BEFORE + self._enter_far * ("prefill" in role)
        if self._route.is_far:
            options["host"] = env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = FAR if "prefill" in role else NEAR
            env["KVHAUL_SECRET"] = "of sixteen bytes or more"
        options.update(model="hollow", dtype="bfloat16", blocks=CACHE_TOKENS // 16)
        options.update(layout="LBHNC")  # NIXL asks for it.
        server = Server(
            folder(), f"{self._name}-{role}".replace(" ", "-"), arguments=arguments, env=env, **options
        )
        self._running.callback(server.kill)
        return server

    def _kvhaul(self, role, **settings):
        settings.update(pool_tokens=None, timeouts={"start": "60s"})
        return self._start(role, transports=[self._route.transport], settings=settings)

    def _nixl(self, role):
        config = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
        config["kv_connector_extra_config"] = {"num_threads": self._route.threads}
        if "push" in role:
            config.update(
                kv_connector="NixlPushBehindRouter", kv_connector_module_path="tests.real_vllm.nixl_push"
            )
        return self._start(role, ("--kv-transfer-config", json.dumps(config)), self._route.ucx)


def last_forward(server):
    return float(server.steps.read_text().split()[-1])


def first_tokens(server, prompts):
    """Sends the prompts at once. Returns when that was, and when the last was answered."""
    began = time.monotonic()
    for connection in [server.send(tokens, max_tokens=1, logprobs=None) for tokens in prompts]:
        server.read(connection)
    return began, time.monotonic()


def through(router, decode, prompts):
    loaded = decode.metric("external_prefix_cache_hits_total")
    times = first_tokens(router, prompts)
    loaded = decode.metric("external_prefix_cache_hits_total") - loaded
    assert loaded >= sum(len(tokens) - 1 for tokens in prompts), f"{decode.name} loaded {loaded} tokens"
    return times


def hand_over(prefill, decode, router, length):
    """Returns when the prefill's last forward pass ended, and when the decoder's first token came."""
    _, ended = through(router, decode, [prompt(length)])
    return last_forward(prefill), ended


def added(prefill, decode, router, length, count=1):
    """How much later the last of so many requests is answered than by the prefill server itself.

    That includes whatever the handover costs the prefill.
    """
    prompts = [prompt(length) for _ in range(count)]
    began, ended = through(router, decode, prompts)
    began_alone, ended_alone = first_tokens(prefill, prompts)
    return ended - began - (ended_alone - began_alone)


def added_after_prefill(prefill, decode, router, length):
    """The same from the last forward pass on, for a prefill whose time is only noise."""
    began, ended = hand_over(prefill, decode, router, length)
    return ended - began - (first_tokens(prefill, [prompt(16)])[1] - last_forward(prefill))


def gap(prefill, decode, router, length):
    other = decode.send(prompt(16), max_tokens=1900, logprobs=None, ignore_eos=True, stream=True)
    return longest_gap(other, lambda: hand_over(prefill, decode, router, length))


# For each kind of row: its figure, whether the prefill takes time, and the prompts' lengths.
ROWS = {
    "Added": (added, True, LENGTHS),
    "Added, instant prefill": (added_after_prefill, False, LENGTHS),
    f"Added to {CROWD} at once": (functools.partial(added, count=CROWD), True, (2048,)),
    "Longest gap": (gap, True, LENGTHS),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the medians are of so many")
    parser.add_argument("--route", choices=ROUTES, action="append", help="only this one")
    parser.add_argument("--row", choices=ROWS, action="append", help="only this kind")
    given = parser.parse_args()
    print("| Route | Figure, in ms | Tokens | NixlConnector | NixlPushConnector | Together | | In turn | |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for route in given.route or ROUTES:
        with contextlib.ExitStack() as running:
            fleet = Fleet(route, running)
            for row in given.row or ROWS:
                figure, is_timed, lengths = ROWS[row]
                for length in lengths:
                    ms = {
                        k: 1000 * s for k, s in fleet.median(figure, length, is_timed, given.rounds).items()
                    }
                    best = min(ms[kind] for kind in THEIRS)
                    cells = [f"{ms[kind]:,.0f}" for kind in THEIRS]
                    cells += [f"{ms[kind]:,.0f} | {ms[kind] / best:.0%}" for kind in OURS]
                    print("|", " | ".join([route, row, f"{length:,}", *cells]), "|", flush=True)
