"""Starts real vLLM servers on a CPU, and talks to them."""

import contextlib
import fcntl
import http.client
import itertools
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from kvhaul._api import API, Unreachable
from tests.support import PROGRAM, ROOT, wait_for

HERE = Path(__file__).parent
START_PATIENCE = 600
POOL_TOKENS = 1024
LEASE_SECONDS = 8
NEW_TOKENS = 8

_ports = itertools.count(9000, 10)


def bring_up_loopback():
    if os.environ.get("KVHAUL_TEST_NETWORK") != "private":
        sys.exit("run these tests with `make test-vllm`, which gives them a network of their own")
    set_flags, up = 0x8914, 1
    with socket.socket() as sock:
        fcntl.ioctl(sock, set_flags, struct.pack("16sH22x", b"lo", up))


@dataclass
class Completion:
    text: str
    params: dict
    prompt_tokens_run: int
    """How many of the prompt's tokens went through this server's model."""


class Program:
    """A process group in vLLM's test environment, which may serve the completions API on a port."""

    def __init__(self, folder, name, port, command):
        self.name, self.port = name, port
        self.log, self.steps = folder / f"{name}.log", folder / f"{name}.steps"
        env = {
            **os.environ,
            "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT / 'python'}:{HERE / 'cpu_support'}",
            "TMPDIR": str(folder),
            "KVHAUL_TEST_STEPS": str(self.steps),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_SLEEP_WHEN_IDLE": "1",
            "OMP_NUM_THREADS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "all|all",
            "VLLM_CPU_KVCACHE_SPACE": "1",
        }
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def ready(self):
        def listening():
            assert self.process.poll() is None, f"{self.name} has exited:\n{self.log.read_text()[-5000:]}"
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        wait_for(listening, f"{self.name} to start", START_PATIENCE)
        return self

    def send(self, prompt, params=None, **options):
        """Sends a request, and returns its connection. Closing that aborts the request."""
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, **options}
        if params:
            body["kv_transfer_params"] = params
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        return connection

    def receive(self, connection):
        with contextlib.closing(connection):
            response = connection.getresponse()
            body = response.read()
        assert response.status == 200, f"{self.name} answered {response.status}: {body}"
        answer = json.loads(body)
        run = sum(map(int, re.findall(rf"^{answer['id']}-0 (\d+)$", self.steps.read_text(), re.M)))
        fed_back = answer["usage"]["completion_tokens"] - 1
        return Completion(answer["choices"][0]["text"], answer["kv_transfer_params"], run - fed_back)

    def complete(self, prompt, params=None, **options):
        return self.receive(self.send(prompt, params, **options))


def cpu_arguments(dtype="float32", block_size=16, tp=1):
    return [
        *("--dtype", dtype, "--block-size", str(block_size), "--tensor-parallel-size", str(tp)),
        *("--num-gpu-blocks-override", "256", "--max-num-seqs", "4", "--worker-cls", "cpu_worker.Worker"),
        *("--enforce-eager", "--compilation-config", '{"level": 0, "custom_ops": ["none"]}'),
    ]


class Server(Program):
    """One `vllm serve`. With `transports`, it has the connector."""

    def __init__(self, folder, name, transports=None, tp=1, block_size=16, dtype="float32"):
        port, self.block_size = next(_ports), block_size
        command = ["vllm", "serve", folder / "model", "--host", "127.0.0.1", "--port", str(port)]
        command += cpu_arguments(dtype, block_size, tp)
        self.address = f"127.0.0.1:{port + 1}"
        self.sidecars = [API(f"{folder / name}.{rank}", 60) for rank in range(tp)]
        if transports:
            extra = {
                "listen": self.address,
                "socket": str(folder / name),
                "transports": transports,
                "pool_tokens": POOL_TOKENS,
                "pool_wait_seconds": 120,
                "timeouts": {"start": "60s", "stall": "20s", "pull": "120s", "lease": f"{LEASE_SECONDS}s"},
            }
            config = {"kv_connector": "KvhaulConnector", "kv_connector_module_path": "kvhaul.vllm"}
            config.update(kv_role="kv_both", kv_connector_extra_config=extra)
            command += ["--kv-transfer-config", json.dumps(config)]
        super().__init__(folder, name, port, command)

    def send_prefill(self, prompt):
        """Asks as the routers for NixlConnector do."""
        remote = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
        return self.send(
            prompt, {"do_remote_decode": True, "do_remote_prefill": False, **remote}, max_tokens=1
        )

    def prefill(self, prompt):
        return self.receive(self.send_prefill(prompt)).params

    def status(self, rank=0):
        def ask():
            with contextlib.suppress(Unreachable):
                return self.sidecars[rank].call("GET", "/v1/status")

        return wait_for(ask, f"the sidecar of {self.name}")

    def live(self):
        return sum(sum(self.status(rank)["live"].values()) for rank in range(len(self.sidecars)))

    def metric(self, name):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        ) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", text, re.M)[1])
