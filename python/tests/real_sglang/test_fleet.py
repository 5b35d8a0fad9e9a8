"""What an operator of SGLang sets and sees."""

import re

from tests.real_sglang.fleet import Case
from tests.real_sglang.servers import Pair, prompt
from tests.support import wait_for


def metric(server, name, *labels):
    text = server.read(server.request("GET", "/metrics"))
    series = re.findall(rf"^sglang:kvhaul_{name}{{(.*)}} (\S+)$", text, re.M)
    assert series, f"{server.name} has no metric {name}"
    return sum(float(value) for has, value in series if all(label in has for label in labels))


class Watching(Case):
    def test_the_series_are_on_sglangs_metrics_and_its_flag_for_rdma_reaches_nixl(self):
        flags = "--enable-metrics", "--disaggregation-ib-device", '{"0": "mlx5_7"}'
        prefill, decode = (self.own(f"watched-{role}", role, *flags) for role in ("prefill", "decode"))
        self.assert_hands_over(prefill, decode, 100)
        wait_for(lambda: metric(prefill, "transfers_total", 'op="offer"') == 1, "the offer to be counted")
        self.assertEqual(metric(decode, "transfers_total", 'op="pull"'), 1)
        self.assertGreater(metric(decode, "bytes_total", '"shm"'), 0)
        self.assertEqual(metric(decode, "recomputed_total"), 0)
        self.assertEqual(
            [each["name"] for each in decode.ask("status")["transports"]], ["shm", "nixl", "tcp"]
        )

        room = {**Pair(prefill, decode).room(), "bootstrap_room": 0}
        self.assert_fails(decode, decode.send(prompt(), rid="needle", **room), "bootstrap_room")
        self.assertEqual(metric(decode, "failures_total", 'code="bad_params"'), 1)
        self.assertRegex(decode.log.read_text(), r"the pull of request-\d+:needle failed after")

        pair = Pair(prefill, decode)
        running = pair.send(prompt(), new=1000)
        wait_for(lambda: metric(decode, "transfers_total", 'op="pull"') == 2, "the second pull")
        decode.post("/pause_generation", mode="retract")
        decode.post("/continue_generation")
        pair.receive(running)
        self.assertEqual(metric(decode, "recomputed_total", '"preempted"'), 1)
