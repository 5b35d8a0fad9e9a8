"""The backend's path for a cache on a device, on the simulated one, with SGLang's overlap scheduling."""

import unittest
from types import SimpleNamespace as Fields
from unittest import mock

import torch

from tests import device, ranks
from tests.real_sglang.fleet import Case, servers

ON_DEVICE = {
    "env": {"KVHAUL_TEST_BEFORE": "from tests.real_sglang import on_device; on_device.move_cache()"},
    "overlap": True,
}


class Servers(Case):
    def test_between_unequal_ranks_and_pages_and_with_a_cache_in_host_memory(self):
        prefill, decode = self.start("model", ("--tp", 2), ("--page-size", 16), **ON_DEVICE)
        self.assert_hands_over(prefill, decode, 1, 17, 700, 2000, 1301)
        self.assert_hands_over(prefill, *servers("decode"), 1301)
        self.assert_hands_over(*servers("prefill"), decode, 1301)
        self.assert_nothing_held(prefill, decode)

    def test_windows(self):
        self.assert_hands_over(*self.start("gemma3", (), ("--page-size", 16), **ON_DEVICE), 1, 39, 1301)

    def test_convolution_states(self):
        pair = self.start("lfm2", (), (), arguments=("--max-mamba-cache-size", 64), **ON_DEVICE)
        self.assert_hands_over(*pair, 1, 1301)


class Sending(unittest.TestCase):
    """On a CPU, SGLang's own events and page numbers are ready at once. Here they come late, as on a GPU."""

    def test_a_send_waits_for_its_pages_and_their_numbers_and_for_no_later_step(self):
        from kvhaul.sglang._handover import Sender

        engines = [ranks.Engine("sglang", device.device(), 1000) for _ in range(2)]
        (producer, consumer), prompt = engines, ranks.Prompt(1000)
        for engine in engines:
            self.addCleanup(engine.close)
        forward = producer.prepare(prompt)
        producer.lend(prompt, tokens=1)
        pages, numbers = (
            torch.tensor(producer.tables[prompt.id]).to(device.device()),
            torch.zeros(1000).long().pin_memory(),
        )

        cache = mock.Mock(other_tables=lambda *_: [], fit=lambda tables, _: tables)
        sender = Sender(Fields(worker=producer.workers[0], cache=cache, weights=mock.Mock()), 1)
        vars(sender).update(
            _transfer=prompt.id, tokens=1000, _pages=[], _origin=None, _present_origin=lambda: None
        )
        steps, scheduling = torch.Stream(device.device()), torch.Stream(device.device())
        with scheduling, device.long_step():
            numbers.copy_(pages, non_blocking=True)
            copied = device.record()
            with steps, device.long_step():
                forward()
                sender._next_send_wait_event = device.record()
                sender.send(numbers, None, 1000, copied)
                consumer.pull(prompt)
            steps.synchronize()
            producer.workers[0]._thread.flush()
        with scheduling, device.long_step():
            ranks.run_until(lambda: consumer.codes(prompt), *engines)
        self.assertEqual(consumer.loaded(prompt), [1000])
