"""kvhaul among other servers, and under the hands of an operator."""

import json
import subprocess

from tests.programs import Failed
from tests.real_vllm.fleet import Case, folder, prompt, servers
from tests.real_vllm.servers import Router
from tests.support import wait_for


def kvhaul(*arguments, check=True):
    done = subprocess.run(["kvhaul", *arguments], cwd=folder(), capture_output=True, text=True, check=check)
    return done.stdout + done.stderr


class Migrating(Case):
    def test_a_mixed_fleet_answers_rightly_in_both_directions(self):
        config = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
        nixl = self.own(
            "theirs",
            arguments=["--kv-transfer-config", json.dumps(config)],
            env={"VLLM_NIXL_SIDE_CHANNEL_PORT": "7990", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
        )
        ours = self.own("ours", "tcp")
        for prefill, decode in ((ours, nixl), (nixl, ours)):
            router = Router(folder(), prefill.ready(), decode.ready())
            self.addCleanup(router.kill)
            for length in (1, 100):
                tokens = prompt(length)
                self.assert_right(router.ready().complete(tokens), tokens, run=length)
            params = prefill.prefill(prompt())  # For a request that the decoder turns away.
            self.assertRaisesRegex(Failed, "400", decode.complete, prompt(5000), params)
            tokens = prompt()
            self.assert_right(router.complete(tokens), tokens, run=100)
        wait_for(lambda: ours.metric("kvhaul_recomputed_total", '"other_connector"') == 2, "the count")
        self.assertEqual(ours.metric("kvhaul_recomputed_tokens_total"), 2 * 99)
        wait_for(lambda: ours.live() == 0, "the offers that nobody has read to run out")


class Operating(Case):
    def test_servers_start_with_no_ports_under_nixls_name_and_the_tools_find_them(self):
        config = {"kv_connector": "NixlConnector", "kv_connector_module_path": "kvhaul.vllm"}
        prefill, decode = (
            self.own(role, arguments=["--kv-transfer-config", json.dumps({**config, "kv_role": role})])
            for role in ("kv_producer", "kv_consumer")
        )
        self.assert_hands_over(prefill, decode)

        connection = prefill.send_prefill(prompt(), request_id="needle")
        prefill.receive(connection)
        wait_for(lambda: "cmpl-needle-0" in kvhaul("requests"), "the offer, under its request's id")
        found = json.loads(kvhaul("status", "--json"))["sidecars"]
        ours = [socket for socket in found if "kvhaul-engine-" in socket]
        self.assertEqual(len(ours), 2, found)
        self.assertRegex(kvhaul("doctor", "--socket", ours[0]), "pass +transport tcp")
        self.assertEqual(kvhaul("doctor").count("== Worker"), len(found))
        self.assertIn(ours[1], kvhaul("drain", check=False))
        self.assertFalse(json.loads(kvhaul("status", "--json", "--socket", ours[1]))["draining"])

    def test_the_client_is_told_what_the_prefill_server_had_cached(self):
        (prefill,) = servers("tcp")
        decode = self.own("detailed", "tcp", arguments=["--enable-prompt-tokens-details"]).ready()
        tokens = prompt()
        prefill.complete(tokens[:65])
        answer = json.loads(decode.read(decode.send(tokens, prefill.prefill(tokens))))
        self.assertEqual(answer["usage"]["prompt_tokens_details"]["cached_tokens"], 64)
