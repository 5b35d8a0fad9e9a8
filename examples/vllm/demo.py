"""Serves a trained model from prefill and decode servers behind vllm-router, and kills a prefill server.

`make demo-vllm` runs this. It exits with 1 if any step does not go as it says.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = "distilbert/distilgpt2"
SECRETS = {"shm": "pelican", "tcp": "walnut", "nixl": "lantern"}  # By transport.
TIMEOUT_SECONDS = 1800
HERE = Path(__file__).resolve().parent
LOGS = HERE.parents[1] / "dist" / "demo-vllm"

HAS_GPU = (
    bool(shutil.which("nvidia-smi")) and subprocess.run("nvidia-smi", capture_output=True).returncode == 0
)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
# Small enough for five servers to share one device.
ARGUMENTS = ["--enforce-eager", "--max-model-len", "1024", "--kv-cache-memory-bytes", str(128 << 20)]
ARGUMENTS += ["--max-num-seqs", "4", "--gpu-memory-utilization", "0.1"]
SETTINGS: dict[str, Any] = {"listen": "127.0.0.1:0", "pool_tokens": 2048, "timeouts": {"start": "60s"}}
if not HAS_GPU:
    ENVIRONMENT.update(PYTHONPATH=str(HERE / "cpu"), TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    ENVIRONMENT.update(OMP_NUM_THREADS="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    ARGUMENTS += ["--dtype", "float32", "--compilation-config", '{"custom_ops": ["none"]}']
    SETTINGS["cache_form"] = (
        "plain"  # That of the attention backend in cpu/, which the connector does not know.
    )

http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
programs = contextlib.ExitStack()


class Program:
    def __init__(self, name: str, *command: str) -> None:
        port = free_port()
        self.name, self.url, self.log = name, f"http://127.0.0.1:{port}", LOGS / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", port],
                env={**os.environ, **ENVIRONMENT},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        programs.callback(self.kill)

    def kill(self) -> None:
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def ready(self) -> Program:
        def healthy() -> bool:
            require(self.process.poll() is None, f"{self.name} has exited")
            with contextlib.suppress(OSError):
                return self.call("/health") is not None
            return False

        wait_for(healthy, f"{self.name} did not start")
        return self

    def call(self, path: str, body: dict[str, Any] | None = None) -> str:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with http.open(request, timeout=TIMEOUT_SECONDS) as response:
            return str(response.read().decode())

    def complete(self, prompt: str, **options: Any) -> dict[str, Any]:
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 4, **options}
        return dict(json.loads(self.call("/v1/completions", body)))

    def metric(self, name: str, label: str = "") -> float:
        return sum(
            map(float, re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", self.call("/metrics"), re.M))
        )


def server(name: str, *transports: str) -> Program:
    connector = {
        "kv_connector": "KvhaulConnector",
        "kv_connector_module_path": "kvhaul.vllm",
        "kv_role": "kv_consumer" if name == "decode" else "kv_producer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {**SETTINGS, "transports": transports},
    }
    flags = ["--kv-transfer-config", json.dumps(connector)] if transports else []
    program = Program(name, "vllm", "serve", MODEL, *ARGUMENTS, *flags)
    return program.ready() if HAS_GPU else program  # vLLM cannot measure a GPU that another is filling.


def router(prefill: Program, decode: Program) -> Program:
    flags = ["--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
    flags += ["--worker-startup-check-interval", "1", "--prometheus-port", free_port()]
    return Program(f"router-{prefill.name}", "vllm-router", *flags).ready()


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"\nThe demo failed: {problem}. The logs are in {LOGS}.")


def wait_for(condition: Callable[[], object], problem: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        require(time.monotonic() < deadline, problem)
        time.sleep(0.2)


def riddle(secret: str) -> str:
    """The answer is in the prompt's KV and nowhere else."""
    return f'The secret word is "{secret}". ' + "Nothing here matters. " * 40 + 'The secret word is "'


def same_answer(answer: dict[str, Any], single: Program, secret: str) -> str:
    text, expected = (a["choices"][0]["text"] for a in (answer, single.complete(riddle(secret))))
    require(
        text == expected and secret in text, f"the answer is {text!r}, and a single server's is {expected!r}"
    )
    return f"{text!r}, as on a single server"


def hand_over(front: Program, decode: Program, single: Program, transport: str, secret: str) -> None:
    def moved() -> float:
        return decode.metric("kvhaul_bytes_total", f'transport="{transport}"')

    before = moved()
    answer = same_answer(front.complete(riddle(secret)), single, secret)
    size = moved() - before
    require(size, f"nothing moved over {transport}")
    print(f"   {transport:5} {size / 2**20:4.1f} MiB of KV   {answer}")


def main() -> None:
    LOGS.mkdir(parents=True, exist_ok=True)
    device = "the GPU" if HAS_GPU else "the CPU, which takes some minutes"
    print(f"1. Start vLLM with {MODEL} on {device}:")
    print("   a decode server, a prefill server for each transport, and a single server to compare with.\n")
    single, decode = server("single"), server("decode", *SECRETS)
    prefills = {transport: server(f"prefill-{transport}", transport) for transport in SECRETS}
    for program in (single, decode, *prefills.values()):
        print(f"   {program.ready().name:13} pid {program.process.pid}")

    print("\n2. Ask vllm-router for a word that is hidden at the start of the prompt.\n")
    routers = {transport: router(prefill, decode) for transport, prefill in prefills.items()}
    for transport, secret in SECRETS.items():
        hand_over(routers[transport], decode, single, transport, secret)

    print("\n3. Kill a prefill server between a prefill and its decode, while another request is decoding.\n")
    victim = prefills["tcp"]
    prefilled = victim.complete(riddle("marble"), max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    with concurrent.futures.ThreadPoolExecutor() as threads:
        bystander = threads.submit(decode.complete, "Once upon a time", max_tokens=60, min_tokens=60)
        wait_for(lambda: bystander.done() or decode.metric("num_requests_running"), "nothing is decoding")
        victim.kill()
        print(f"   kill -9 {victim.process.pid} and its workers")
        answer = decode.complete(riddle("marble"), kv_transfer_params=prefilled["kv_transfer_params"])
    failure = re.search("failed: (peer_lost.*)", decode.log.read_text())
    require(failure, "the decode server did not log its peer's death")
    print(f"   The decode server logged: {failure and failure[1]}")
    print(f"   It computed the prompt itself: {same_answer(answer, single, 'marble')}")
    print(f"   The other request got all its {bystander.result()['usage']['completion_tokens']} tokens.")

    print("\n4. Carry on with another prefill server. The decode server was not restarted.\n")
    hand_over(routers["shm"], decode, single, "shm", "violin")
    print(f"\nA prefill server died, and no request was lost. The logs are in {LOGS}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with programs:
        main()
