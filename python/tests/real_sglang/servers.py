"""Starts real SGLang servers on a CPU, and talks to them."""

import contextlib
import ctypes.util
import functools
import itertools
import json
import random
import re
import sys
import urllib.request
from typing import NamedTuple

from kvhaul import Arena, Refused
from kvhaul._api import API, Unreachable
from tests.programs import Program, scratch_folder, tiny_models
from tests.real_sglang import launch
from tests.support import wait_for

HAS_MOONCAKE = bool(ctypes.util.find_library("ibverbs"))
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"  # The install script downloads it.
POOL_TOKENS, LONGEST = 1024, 2000
_ports = itertools.count(9000, 20)
dice = random.Random(0)


@functools.cache
def folder():
    return scratch_folder("sglang-logs")


def prompt(length=100):
    return [dice.randrange(500) for _ in range(length)]


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int
    top: list[dict[int, float]]
    """The log probabilities of the three likeliest tokens at each position."""

    @property
    def likeliest(self):
        """For the first token, which the prefill server samples."""
        return list(self.top[0])


class Endpoint(Program):
    patience = 60

    def send(self, tokens, new=4, **fields):
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        body = {
            "input_ids": tokens,
            "sampling_params": sampling,
            "return_logprob": True,
            "top_logprobs_num": 3,
        }
        return self.request("POST", "/generate", {**body, **fields})

    def receive(self, connection):
        facts = json.loads(self.read(connection))["meta_info"]
        assert facts["finish_reason"]["type"] == "length", facts
        logprobs, tokens, _ = zip(*facts["output_token_logprobs"])
        top = [{token: logprob for logprob, token, _ in each or ()} for each in facts["output_top_logprobs"]]
        return Answer(list(tokens), list(logprobs), facts["cached_tokens"], top)

    def generate(self, tokens, **fields):
        return self.receive(self.send(tokens, **fields))


class Server(Endpoint):
    """`role` is prefill, decode or None. `settings` go in KVHAUL_CONFIG, and None leaves that unset."""

    def __init__(
        self,
        name,
        role=None,
        *arguments,
        model="model",
        backend="kvhaul",
        settings=(),
        env=(),
        forked=True,
        overlap=False,
    ):
        port, env = next(_ports), dict(env)
        self.bootstrap_port, self.started = port + 1, False
        command = [sys.executable, "-m", "sglang.launch_server"] if not forked else ["sglang"]
        command += ["--model-path", model if model == TRAINED else tiny_models(folder()) / model]
        command += ["--host", "127.0.0.1", "--port", port, "--device", "cpu"]
        command += ["--attention-backend", "torch_native", "--dtype", "float32"]
        command += [] if overlap else ["--disable-overlap-schedule"]
        command += ["--max-total-tokens", 8192, "--context-length", 2048, "--max-running-requests", 8]
        command += [
            "--admin-api-key",
            "admin",
            "--sleep-on-idle",
            *(["--skip-server-warmup"] if forked else []),
        ]
        if role:
            command += ["--disaggregation-mode", role, "--disaggregation-transfer-backend", backend]
            command += ["--disaggregation-bootstrap-port", self.bootstrap_port]
        if role == "decode":
            command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        if role and settings is not None:
            timeouts = {"start": "60s", "stall": "20s"}  # The machine is busy while other servers start.
            config = {"socket": str(folder() / name), "pool_tokens": POOL_TOKENS, "timeouts": timeouts}
            config["metrics"] = f"127.0.0.1:{port + 10}"
            path = folder() / f"{name}.json"
            path.write_text(json.dumps({**config, **dict(settings)}))
            env["KVHAUL_CONFIG"] = str(path)
        super().__init__(folder(), name, port, [*command, *arguments], env, launch.serve if forked else None)

    def ready(self):
        """Only the first call asks, since the answer takes a second."""
        self.started = self.started or super().ready()
        assert self.process.is_alive(), f"{self.name} has exited:\n{self.log.read_text()[-3000:]}"
        return self

    def ask(self, route, worker=0):
        api = API(f"{folder() / self.name}.{worker}", 60)

        def ask():
            with contextlib.suppress(Unreachable, Refused):
                arena = Arena(None, api.call("GET", "/v1/status")["incarnation"])
                return api.call("GET", f"/v1/{route}", arena)

        try:
            return wait_for(ask, f"the sidecar of {self.name}")
        finally:
            api.close_idle()

    def post(self, route, **body):
        return self.ready().read(self.request("POST", route, body, {"Authorization": "Bearer admin"}))

    def pulled_bytes(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port + 10}/metrics") as answer:
            series = re.findall(r"^kvhaul_pulled_bytes_total{.*} (\S+)$", answer.read().decode(), re.M)
        return sum(map(float, series))

    def prefill_steps(self):
        """Returns the process id and the number of tokens of each."""
        return [tuple(map(int, line.split())) for line in self.steps.read_text().splitlines()]

    @contextlib.contextmanager
    def hanging(self, step):
        """Has the scheduler's thread, alone, stop in the nth step from now. Yields what waits for that."""
        step += len(self.prefill_steps())
        order = self.steps.with_suffix(f".hang.{step}")
        order.touch()
        try:
            yield lambda: wait_for(lambda: len(self.prefill_steps()) >= step, f"{self.name} to hang")
        finally:
            order.unlink()


class Pair:
    """Sends a request to both servers, as a router does."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill.ready(), decode.ready()

    def room(self):
        port = self.prefill.bootstrap_port
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": dice.getrandbits(63)}

    def send(self, tokens, **fields):
        fields = {**self.room(), **fields}
        return self.prefill.send(tokens, **fields), self.decode.send(tokens, **fields)

    def receive(self, connections):
        with contextlib.closing(connections[0]):
            answer = self.decode.receive(connections[1])
            self.prefill.read(connections[0])
        return answer

    def generate(self, tokens, **fields):
        return self.receive(self.send(tokens, **fields))


class Router(Endpoint):
    """sglang-router, as its makers ship it."""

    def __init__(self, prefill, decode):
        port = next(_ports)
        command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        command += ["--prefill", f"http://127.0.0.1:{prefill.ready().port}", prefill.bootstrap_port]
        command += ["--decode", f"http://127.0.0.1:{decode.ready().port}"]
        command += ["--host", "127.0.0.1", "--port", port, "--prometheus-port", port + 1]
        super().__init__(folder(), f"router-{prefill.name}", port, command)
