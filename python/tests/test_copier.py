"""The copier: with real copies in host memory, and with a stand-in for a device's streams."""

import logging
import queue
import threading
import unittest
from types import SimpleNamespace as Fields
from unittest import mock

from kvhaul import Arena
from kvhaul._engine.commands import Follow, Grow, Open
from tests import device
from tests.support import TIMEOUT, wait_for

if device.HAS_TORCH:
    import torch

    from kvhaul._engine.copier import DeviceCopier, Mark


def arena():
    return Arena(memoryview(bytearray(8)), "")


def address(arena):
    return torch.frombuffer(arena.buffer, dtype=torch.uint8).data_ptr()


@unittest.skipUnless(device.HAS_TORCH, "torch is not installed; `make test-vllm` runs these")
class Copying(unittest.TestCase):
    def test_what_make_test_gpu_runs_holds_in_host_memory(self):
        device.run(torch.device("cpu"), layers=2, tokens=2048, rounds=1)

    def on_device(self, first, refusal=0):
        """Returns a copier whose stream's work is over when `self.landed` is set."""
        self.calls, self.landed, self.asked = [], threading.Event(), threading.Event()

        def note(name, result=None):
            return lambda *arguments: (self.calls.append((name, *arguments[:1])), result)[1]

        def check(code):
            if code:
                raise RuntimeError("refused")

        event = Fields(query=lambda: (self.asked.set(), self.landed.is_set())[1])
        stream = Fields(wait_event=note("wait"), record_event=note("record", event))
        runtime = Fields(cudaHostRegister=note("pin", refusal), cudaHostUnregister=note("unpin", 0))
        self.enterContext(mock.patch.object(torch, "Stream", lambda _: stream))
        self.enterContext(mock.patch.object(torch.accelerator, "set_stream", lambda _: None))
        self.enterContext(mock.patch.multiple(torch.cuda, cudart=lambda: runtime, check_error=check))
        return DeviceCopier(torch.device("cuda"), first, logging.getLogger("kvhaul"))

    def test_a_copy_follows_the_engines_work_and_is_over_only_with_its_stream_even_if_it_raised(self):
        first, over = arena(), queue.SimpleQueue()
        copier = self.on_device(first)
        copier.submit(first, Mark("mark", None), lambda: (self.calls.append(("copy",)), 1 / 0), over.put)
        wait_for(self.asked.is_set, "the stream to be polled")
        self.assertEqual(self.calls[1:], [("wait", "mark"), ("copy",), ("record",)])
        self.assertTrue(over.empty())
        self.landed.set()
        self.assertIsInstance(over.get(timeout=TIMEOUT).error, ZeroDivisionError)
        copier.close()

    def test_a_copy_waits_for_an_event_of_a_type_that_streams_ignore(self):
        """This stream takes any event and goes on, as torch.Stream does with a torch.cuda.Event."""
        first, over, written, waiting = arena(), queue.SimpleQueue(), threading.Event(), threading.Event()
        event = Fields(query=written.is_set, synchronize=lambda: (waiting.set(), written.wait()))
        copier = self.on_device(first)
        self.landed.set()
        with mock.patch.object(torch.accelerator, "current_stream", torch.Stream):
            copier.submit(first, copier.mark(event), lambda: self.assertTrue(written.is_set()), over.put)
        wait_for(lambda: waiting.is_set() or not over.empty(), "the copier to come to the event")
        written.set()
        self.assertIsNone(over.get(timeout=TIMEOUT).error)
        copier.close()

    def test_only_the_newest_arena_is_pinned(self):
        first, second = arena(), arena()
        copier = self.on_device(first)
        self.landed.set()
        for memory in (first, second, first, second):
            copier.submit(memory, Mark(None, None), lambda: None, lambda _: None)
        copier.close()
        expected = [(call, address(memory)) for memory in (first, second) for call in ("pin", "unpin")]
        self.assertEqual([call for call in self.calls if "pin" in call[0]], expected)

    def test_a_pool_that_cannot_be_pinned_is_used_all_the_same(self):
        first, over = arena(), queue.SimpleQueue()
        with self.assertLogs("kvhaul", "WARNING"):
            copier = self.on_device(first, refusal=1)
        self.landed.set()
        copier.submit(first, Mark(None, None), lambda: None, over.put)
        self.assertIsNone(over.get(timeout=TIMEOUT).error)
        copier.close()
        self.assertNotIn("unpin", [call[0] for call in self.calls])


@unittest.skipUnless(device.HAS_TORCH, "torch is not installed; `make test-vllm` runs these")
class OpenOffers(unittest.TestCase):
    TOKENS, CUTS = 1024, (256, 512)

    def setUp(self):
        self.producer, self.consumer = sides = [
            device.Side(torch.device("cpu"), 1, self.TOKENS) for _ in "pc"
        ]
        for side in sides:
            self.addCleanup(side.worker.close)
        self.producer.cache.random_(1, 1000)
        tickets = [{"address": self.producer.worker.address, "key": "a" * 32}]
        self.producer.worker.run([Open("r", "r", "a" * 32, self.CUTS)])
        spans, table = self.consumer.spans, self.consumer.table
        self.consumer.worker.run([Follow("r", "r", tickets, self.CUTS, spans, [table], ["kv"], TIMEOUT)])

    def grow(self, tokens):
        table = self.producer.table[: tokens // device.BLOCK_SIZE]
        self.producer.worker.run([Grow("r", self.producer.spans, [table], tokens, tokens == self.TOKENS)])

    def loaded(self):
        same = self.consumer.cache[0, self.consumer.table] == self.producer.cache[0, self.producer.table]
        return int(same.flatten(1).all(1).sum()) * device.BLOCK_SIZE

    def outcome(self, side):
        wait_for(lambda: side.worker.poll(0.1) or side.worker.results.outcomes, "the transfer to end")
        return side.worker.results.outcomes[0]

    def test_a_part_is_loaded_once_it_is_complete(self):
        for tokens, loaded in ((16, 0), (400, 256), (512, 512), (1008, 512), (1024, 1024)):
            self.grow(tokens)
            wait_for(lambda n=loaded: self.loaded() == n, f"{loaded} tokens to be loaded")
        self.assertEqual([self.outcome(side).code for side in (self.producer, self.consumer)], ["", ""])

    def test_a_pull_that_is_cancelled_between_landing_and_loading_has_failed(self):
        worker, go_on = self.consumer.worker, threading.Event()
        self.addCleanup(go_on.set)
        worker._copier._thread.submit(lambda: go_on.wait(TIMEOUT))
        self.grow(self.TOKENS)
        wait_for(
            lambda: self.outcome(self.producer) and worker._context.transfers["r"].parts.event, "all parts"
        )
        worker.cancel("r")
        worker._thread.flush()
        go_on.set()
        self.assertEqual((self.outcome(self.consumer).code, self.loaded()), ("cancelled", 0))

    def test_after_a_fence_no_copy_runs_even_if_the_cancel_is_held_up(self):
        worker, began, go_on, calls = self.producer.worker, threading.Event(), threading.Event(), []

        def store(*_):
            began.set()
            go_on.wait(TIMEOUT)
            calls.append("copied")

        self.producer.staging.store = store
        self.grow(self.TOKENS)  # Three copies.
        began.wait(TIMEOUT)
        thaw = threading.Event()
        self.addCleanup(thaw.set)
        worker._post(lambda: thaw.wait(TIMEOUT))  # As a call to a frozen sidecar would.
        fencing = threading.Thread(target=lambda: (worker.fence("r"), calls.append("fenced")))
        fencing.start()
        fencing.join(0.2)
        go_on.set()
        fencing.join(TIMEOUT)
        thaw.set()
        self.assertEqual(self.outcome(self.consumer).code, "lease_expired")
        self.assertEqual(calls, ["copied", "fenced"])
