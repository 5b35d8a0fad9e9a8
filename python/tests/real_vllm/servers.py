"""Starts real vLLM servers on a CPU, and talks to them."""

import contextlib
import importlib.metadata
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from kvhaul import Arena
from kvhaul._api import API, Unreachable
from tests import programs
from tests.real_vllm import launch
from tests.support import wait_for

VERSION = importlib.metadata.version("vllm").partition("+")[0]
SERIES = tuple(map(int, VERSION.split(".")[:2]))
OPAQUE = SERIES <= (0, 32)  # It runs on CPU_ATTN, and later versions on the backend of examples/vllm/cpu.
BLOCK_SIZE = 32 if OPAQUE else 16

# The install script downloads it. It has 1,024 positions, and no chat template of its own.
TRAINED = "distilbert/distilgpt2"
CHAT_TEMPLATE = Path(__file__).with_name("chat.jinja")

POOL_TOKENS = 1280
LEASE_SECONDS = 8

# Every other thousand is left to the tcp plugins, which listen 1,000 above their sidecars.
_ports = (port for port in itertools.count(9000, 10) if port // 1000 % 2)


@dataclass
class Completion:
    texts: list[str]
    logprobs: list[float]
    params: dict
    prompt_tokens_run: int
    """How many of the prompt's tokens went through this server's model, for all samples together."""
    likeliest: list[float]
    """The highest log probabilities of the first token, as many as were asked for."""


class Program(programs.Program):
    """A program in vLLM's test environment, which may serve the completions API."""

    options = MappingProxyType({"max_tokens": 4, "logprobs": 0})

    def __init__(self, folder, name, port, command, env=(), forked=False):
        super().__init__(folder, name, port, command, env, launch.serve if forked else None)

    def send(self, prompt, params=None, **options):
        body = {"prompt": prompt, "temperature": 0, **self.options, **options}
        if params:
            body["kv_transfer_params"] = params
        return self.request("POST", "/v1/completions", body)

    def receive(self, connection):
        return self.completion(json.loads(self.read(connection)))

    def completion(self, answer):
        choices = answer["choices"]
        steps = re.findall(rf"^(?:\d+_)?{re.escape(answer['id'])}\S* (\d+)$", self.steps.read_text(), re.M)
        fed_back = answer["usage"]["completion_tokens"] - len(choices)
        return Completion(
            [choice["text"] if "text" in choice else choice["message"]["content"] for choice in choices],
            [value for choice in choices for value in _logprobs(choice["logprobs"])],
            answer["kv_transfer_params"],
            sum(map(int, steps)) - fed_back,
            sorted(((choices[0]["logprobs"].get("top_logprobs") or [{}])[0] or {}).values()),
        )

    def complete(self, prompt, params=None, **options):
        return self.receive(self.send(prompt, params, **options))


def _logprobs(logprobs):
    return logprobs.get("token_logprobs") or [token["logprob"] for token in logprobs.get("content", ())]


def cpu_arguments(dtype="float32", block_size=BLOCK_SIZE, tp=1, blocks=256):
    return [
        *("--dtype", dtype, "--block-size", str(block_size), "--tensor-parallel-size", str(tp)),
        *("--num-gpu-blocks-override", str(blocks), "--max-num-seqs", "4", "--max-model-len", "1536"),
        *("--enforce-eager", "--compilation-config", json.dumps({"custom_ops": ["none"]})),
        *("--worker-cls", "tests.real_vllm.counting_worker.Worker"),
        *("--kv-cache-memory-bytes", str(1 << 29)),
    ]


class Server(Program):
    """One `vllm serve`. With `transports`, it has the connector, with `settings` added to its own.

    `stages` has the number of layers in each pipeline stage.
    """

    def __init__(
        self,
        folder,
        name,
        transports=None,
        *,
        model="model",
        tp=1,
        dp=1,
        stages=(),
        block_size=BLOCK_SIZE,
        blocks=256,
        dtype="float32",
        layout=None,
        policy="fail",
        settings=(),
        arguments=(),
        env=(),
        forked=True,
        nested=False,
        checksums=False,
        host=Program.host,
    ):
        port, self.block_size = next(_ports), block_size
        self.warm, self.host = False, host
        path = model if model == TRAINED else programs.tiny_models(folder) / model
        command = ["vllm", "serve", path, "--host", host, "--port", port, "--data-parallel-size", dp]
        command += [*cpu_arguments(dtype, block_size, tp, blocks), *arguments]
        if model == TRAINED:
            command += ["--max-model-len", 1024, "--chat-template", CHAT_TEMPLATE]
        if stages:
            command += ["--pipeline-parallel-size", len(stages)]
            env = {**dict(env), "VLLM_PP_LAYER_PARTITION": ",".join(map(str, stages))}
        workers = tp * dp * (len(stages) or 1)
        self.address = f"{host}:{port + 1}"
        self.sidecars = [API(f"{folder / name}.{worker}", 60) for worker in range(workers)]
        if transports:
            extra = {
                "listen": self.address,
                "socket": str(folder / name),
                "transports": transports,
                "pool_tokens": POOL_TOKENS,
                "timeouts": {"start": "60s", "stall": "20s", "pull": "120s", "lease": f"{LEASE_SECONDS}s"},
                **({} if OPAQUE else {"cache_form": "plain"}),
                **dict(settings),
            }
            extra = {key: value for key, value in extra.items() if value is not None}
            config = {"kv_connector": "KvhaulConnector", "kv_connector_module_path": "kvhaul.vllm"}
            config.update(kv_role="kv_both", kv_connector_extra_config=extra)
            config.update(
                kv_load_failure_policy=policy, **({"enable_kv_checksum": True} if checksums else {})
            )
            if nested:
                outer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
                config = {**outer, "kv_connector_extra_config": {"connectors": [config]}}
            command += ["--kv-transfer-config", json.dumps(config)]
        env = {**dict(env), **({"VLLM_KV_CACHE_LAYOUT": layout} if layout and not OPAQUE else {})}
        super().__init__(folder, name, port, command, env, forked)

    def ready(self):
        if super().ready() and not self.warm:  # On a busy machine, the first step can outlast a lease.
            self.warm = [self.read(c) for c in [self.send([1, 2]) for _ in self.sidecars]]
        return self

    def send_prefill(self, prompt, **options):
        """Asks as the routers for NixlConnector do."""
        remote = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
        params = {"do_remote_decode": True, "do_remote_prefill": False, **remote}
        return self.send(prompt, params, max_tokens=1, **options)

    def prefill(self, prompt, **options):
        return self.receive(self.send_prefill(prompt, **options)).params

    @contextlib.contextmanager
    def leaving_out(self, group):
        """Has the workers load zeros in place of one group."""
        order = self.steps.with_name(f"{self.steps.name}.without.{group}")
        order.touch()
        try:
            yield
        finally:
            order.unlink()

    def post(self, path, **body):
        return self.ready().read(self.request("POST", path, body or None))

    def status(self, rank=0):
        def ask():
            with contextlib.suppress(Unreachable):
                return self.sidecars[rank].call("GET", "/v1/status")

        return wait_for(ask, f"the sidecar of {self.name}")

    def transfers(self, op, rank=0):
        """Counts the offers, holds or pulls that stand for a whole transfer, and not for a part of one."""
        arena = Arena(None, self.status(rank)["incarnation"])
        live = self.sidecars[rank].call("GET", "/v1/requests", arena)["requests"]
        return sum(each["op"] == op and "/" not in each["id"] and each["phase"] != "open" for each in live)

    def live(self):
        return sum(sum(self.status(rank)["live"].values()) for rank in range(len(self.sidecars)))

    def metric(self, name, *labels):
        """Returns the sum of the series that have all these labels, each given as in the text format."""
        series = re.findall(rf"^vllm:{name}{{(.*)}} (\S+)$", self.read(self.request("GET", "/metrics")), re.M)
        assert series or "kvhaul" in name, f"{self.name} has no metric {name}"
        return sum(float(value) for has, value in series if all(label in has for label in labels))


class Router(Program):
    """vllm-router, as its makers ship it."""

    def __init__(self, folder, prefill, decode):
        port = next(_ports)
        command = ["vllm-router", "--vllm-pd-disaggregation", "--host", "127.0.0.1", "--port", port]
        command += [
            "--prefill",
            f"http://{prefill.host}:{prefill.port}",
            "--decode",
            f"http://{decode.host}:{decode.port}",
        ]
        command += ["--prometheus-port", port + 1, "--worker-startup-check-interval", 1]
        super().__init__(folder, f"router-{prefill.name}", port, command)
        self.steps = decode.steps
