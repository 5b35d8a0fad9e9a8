"""Starting, pairing, watching and stopping real servers."""

import contextlib
import json
import os
import re
import signal
import subprocess
import unittest
from pathlib import Path

from tests.programs import tiny_models
from tests.real_vllm.fleet import Case, folder, prompt, servers
from tests.real_vllm.servers import OPAQUE, Program, cpu_arguments
from tests.support import PROGRAM, ROOT, is_running, sidecar_pid, wait_for

WORKER_GRACE_SECONDS = 9  # How long vLLM lets a worker live by default, whatever its --shutdown-timeout.


class Starting(Case):
    def test_a_backend_that_cannot_start_ends_the_start_with_the_cause(self):
        plugin = folder() / "broken-plugin"
        plugin.write_text("#!/bin/sh\necho 'no RDMA device was found' >&2\nexit 1\n")
        plugin.chmod(0o755)
        for server in [
            self.own(f"broken-tp{tp}", {"name": "rdma", "path": str(plugin)}, tp=tp) for tp in (1, 2)
        ]:
            self.assertNotEqual(server.exit_code(), 0)
            self.assertRegex(server.log.read_text(), "(?s)StartError: .*no RDMA device was found")

    @unittest.skipIf(OPAQUE, "the connector knows this backend")
    def test_an_unknown_backend_pairs_with_unlike_servers_only_if_it_is_declared(self):
        silent = self.own("undeclared", "tcp", settings={"cache_form": ""})
        one, two = (
            self.own(f"opaque-tp{tp}", "tcp", tp=tp, settings={"cache_form": "opaque"}) for tp in (1, 2)
        )
        self.assert_incompatible(silent, *servers("decode"), "pages")
        self.assertRegex(silent.log.read_text(), "move as opaque pages.*CUSTOM")
        self.assert_hands_over(one, two)
        self.assert_hands_over(two, one)
        self.assert_incompatible(one, *servers("decode"), "arrangement=CUSTOM")

    @unittest.skipUnless(
        OPAQUE and len(os.sched_getaffinity(0)) > 1, "it needs vLLM's CPU kernels and two cores"
    )
    def test_a_sidecar_and_its_plugins_are_not_pinned_with_their_worker(self):
        def cores(pid):
            return {frozenset(os.sched_getaffinity(int(task))) for task in os.listdir(f"/proc/{pid}/task")}

        core = min(os.sched_getaffinity(0))
        env = {"VLLM_CPU_OMP_THREADS_BIND": str(core)}
        status = self.own("pinned", "tcp", "nixl", env=env, forked=False).ready().status()
        worker = re.search(r"PPid:\s*(\d+)", Path(f"/proc/{sidecar_pid(status)}/status").read_text())[1]
        self.assertEqual(os.sched_getaffinity(int(worker)), {core})
        for pid in (sidecar_pid(status), *(transport["pid"] for transport in status["transports"])):
            self.assertEqual(cores(pid), {frozenset(os.sched_getaffinity(0))})

    @unittest.skipUnless(OPAQUE, "its servers do not declare the cache's form")
    def test_the_example(self):
        command = [ROOT / "examples/vllm/serve.sh", tiny_models(folder()) / "model", *cpu_arguments()]
        proxy = Program(folder(), "example", 8000, command)
        self.addCleanup(proxy.kill)
        wait_for(lambda: "ready on" in proxy.log.read_text(), "the example to start", 600)
        tokens = prompt()
        self.assert_right(proxy.complete(tokens), tokens, run=1)

        tokens = prompt()
        with contextlib.closing(proxy.send(tokens, stream=True)) as connection:
            lines = [line[6:] for line in connection.getresponse() if line.startswith(b"data: {")]
        streamed = "".join(json.loads(line)["choices"][0]["text"] for line in lines)
        self.assertEqual([streamed], servers("alone")[0].complete(tokens).texts)


class Pairing(Case):
    def test_a_model_is_known_by_its_files_wherever_they_are(self):
        decode = self.own("original", "tcp", policy="recompute", settings={"pairing": 2})
        moved = self.own("moved", "tcp", model="elsewhere/copy")
        retrained = self.own("retrained", "tcp", model="retrained/model")
        overrides = ["--hf-overrides", '{"rms_norm_eps": 0.1}']
        overridden = self.own("overridden", "tcp", arguments=overrides)
        self.assert_hands_over(moved, decode)
        self.assert_incompatible(retrained, decode, 'model is .?"llama@')
        self.assert_incompatible(overridden, decode, "hf_overrides=")

    def test_checkpoints_that_differ_only_in_their_cache_scales(self):
        one, other = (
            self.own(f"scaled-{n}", "tcp", model=f"scaled-{n}", policy="recompute") for n in (0.1, 0.2)
        )
        self.assert_incompatible(one, other, r"cache_scales=(\w+).*cache_scales=(?!\1)")

    def test_llama_pairs_whether_vllm_runs_its_own_code_or_that_of_transformers(self):
        other = self.own("transformers", "tcp", arguments=["--model-impl", "transformers"])
        self.assert_hands_over(other, *servers("decode"))

    def test_long_rope_on_either_side_of_its_original_length(self):
        def server(length, *transports):
            options = {"model": "longrope", "policy": "recompute", "arguments": ["--max-model-len", length]}
            return self.own(f"longrope-{length}", *transports, **options)

        self.alone, short, long = server(1536, "tcp"), server(1024, "tcp"), server(2048, "tcp")
        self.assert_hands_over(self.alone, long)
        self.assert_incompatible(short, long, "long_rope=True")


class Watching(Case):
    def test_transfers_are_in_the_metrics_and_the_periodic_line(self):
        prefill, decode = servers("decode", "tcp")
        self.assert_nothing_held(prefill, decode)
        series = [
            (prefill, "kvhaul_transfers_total", 'op="offer"'),
            (decode, "kvhaul_transfers_total", 'op="pull"'),
            (decode, "kvhaul_transfer_seconds_count", 'op="pull"'),
            (decode, "kvhaul_bytes_total", 'transport="tcp"'),
            (decode, "kvhaul_failures_total", 'code="bad_params"'),
        ]
        before = [server.metric(*name) for server, *name in series]
        since = len(decode.log.read_text())
        decode.complete(prompt(), {"do_remote_prefill": True})
        self.assert_hands_over(prefill, decode, 65)
        size = 64 * 3 * 2 * 2 * 32 * 4  # Tokens, layers, K and V, heads, values, bytes.
        expected = [old + more for old, more in zip(before, [1, 1, 1, size, 1])]
        wait_for(lambda: [server.metric(*name) for server, *name in series] == expected, "the metrics")
        for name in ("kvhaul_transfer_seconds_sum", "kvhaul_staging_seconds_total"):
            self.assertGreater(decode.metric(name, 'op="pull"'), 0)
        for words in (
            "kvhaul_pulls=., kvhaul_pull_mean_ms=.*kvhaul_pulled_mb=",
            "kvhaul_failed_pulls_bad_params=1",
        ):
            wait_for(
                lambda w=words: re.search(f"KV Transfer metrics: .*{w}", decode.log.read_text()[since:]),
                words,
            )

    def test_it_serves_and_counts_as_part_of_a_multi_connector(self):
        nested = self.own("nested", "tcp", nested=True)
        (plain,) = servers("tcp")
        self.assert_hands_over(plain, nested)
        self.assert_hands_over(nested, plain)
        self.assertEqual(nested.metric("kvhaul_transfers_total", 'op="pull"'), 1)

    def test_a_sidecars_line_has_vllms_prefix_alone(self):
        (server,) = servers("tcp")
        self.assertRegex(server.log.read_text(), r"INFO [-\d :]+\[\S+\] kvhaul: sidecar ready")


class Changing(Case):
    def test_an_operator_changes_the_workers_sidecars_between_a_prefill_and_its_decode(self):
        overlay = folder() / "overlay.yaml"
        overlay.write_text("transports: [shm]")
        server = self.own("changed", "tcp", tp=2, settings={"overlay_file": str(overlay)}).ready()
        (decode,) = servers("decode")
        self.assert_hands_over(server, decode)
        incarnations = [server.status(rank)["incarnation"] for rank in (0, 1)]

        tokens = prompt()
        params = server.prefill(tokens)
        overlay.write_text("transports: [{name: tcp, options: {port: 8700}}]")
        os.kill(sidecar_pid(server.status(0)), signal.SIGHUP)
        for command in (["reload"], ["restart", "tcp"]):
            subprocess.run(
                [PROGRAM, *command, "--socket", server.sidecars[1].path], check=True, capture_output=True
            )
        self.assert_right(decode.complete(tokens, params), tokens, run=1)
        for rank in (0, 1):
            wait_for(lambda r=rank: f":{8700 + r}" in server.status(r)["transports"][0]["detail"], "the port")
            self.assertEqual(server.status(rank)["incarnation"], incarnations[rank])
        self.assert_hands_over(decode, server)


class Stopping(Case):
    def terminated(self, name, drain):
        timeouts = {"start": "60s", "stall": "20s", "lease": "20m", "drain": drain}
        server = self.own(
            name,
            "tcp",
            settings={"timeouts": timeouts},
            arguments=["--shutdown-timeout", 1200],
        )
        self.assert_hands_over(server, *servers("decode"))
        tokens = prompt()
        params = server.prefill(tokens)
        wait_for(lambda: server.transfers("offer") == 1, "the offer")
        sidecar = sidecar_pid(server.status())
        server.process.terminate()
        wait_for(lambda: "kvhaul: shutting down" in server.log.read_text(), "the drain to begin")
        return server, sidecar, tokens, params

    def test_unread_offers_are_served_after_sigterm_and_then_the_server_exits(self):
        server, sidecar, tokens, params = self.terminated("leaving", drain="20m")
        server.process.join(WORKER_GRACE_SECONDS + 2)
        self.assert_right(servers("decode")[0].complete(tokens, params), tokens, run=1)
        server.exit_code()
        self.assertFalse(is_running(sidecar))

    def test_an_offer_that_nobody_reads_is_kept_for_the_drain_time_only(self):
        server, sidecar, _, _ = self.terminated("unread", drain="1s")
        server.exit_code()
        self.assertFalse(is_running(sidecar))
