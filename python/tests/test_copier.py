"""The copier, on a device."""

import logging
import queue
import unittest
from unittest import mock

from kvhaul import Arena
from tests import device
from tests.support import TIMEOUT

if device.HAS_TORCH:
    import torch

    from kvhaul._engine.copier import DeviceCopier


def arena():
    return Arena(memoryview(bytearray(1 << 20)), "")


def tensor(arena):
    return torch.frombuffer(arena.buffer, dtype=torch.uint8)


@device.needs_torch
class Copying(unittest.TestCase):
    def copier(self, first):
        copier = DeviceCopier(device.device(), first, logging.getLogger("kvhaul"))
        self.addCleanup(copier.close)
        return copier

    def test_a_copy_is_over_only_with_its_stream_even_if_it_raised(self):
        first, over, began = arena(), queue.SimpleQueue(), queue.SimpleQueue()
        copier, ones = self.copier(first), torch.ones(1 << 20, dtype=torch.uint8, device=device.device())

        def copy():
            torch.accelerator.current_stream().wait_event(held)
            tensor(first).copy_(ones, non_blocking=True)
            began.put(None)
            raise ZeroDivisionError

        with device.long_step():
            held = torch.accelerator.current_stream().record_event()
            copier.submit(first, copy, lambda copied: over.put((copied.error, bool(tensor(first).all()))))
            began.get(timeout=TIMEOUT)
            self.assertRaises(queue.Empty, over.get, timeout=0.1)
        error, had_landed = over.get(timeout=TIMEOUT)
        self.assertIsInstance(error, ZeroDivisionError)
        self.assertTrue(had_landed)

    def test_only_the_newest_arena_is_pinned(self):
        first, second = arena(), arena()
        copier = self.copier(first)
        self.assertTrue(tensor(first).is_pinned())
        for memory in (first, second, first):
            copier.submit(memory, lambda: None, lambda _: None)
        copier.flush()
        self.assertEqual([tensor(memory).is_pinned() for memory in (first, second)], [False, True])
        copier.close()
        self.assertFalse(tensor(second).is_pinned())

    def test_a_pool_that_cannot_be_pinned_is_used_all_the_same(self):
        first, over, backend = arena(), queue.SimpleQueue(), torch.get_device_module(device.device())
        with (
            self.assertLogs("kvhaul", "WARNING"),
            mock.patch.object(backend, "cudart", side_effect=RuntimeError),
        ):
            copier = self.copier(first)
        ones = torch.ones(1 << 20, dtype=torch.uint8).to(device.device())
        copier.submit(first, lambda: tensor(first).copy_(ones, non_blocking=True), over.put)
        self.assertIsNone(over.get(timeout=TIMEOUT).error)
        self.assertTrue(tensor(first).all())
