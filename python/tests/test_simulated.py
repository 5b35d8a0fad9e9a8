"""The simulated device catches the mistakes that it is there for."""

import signal
import subprocess
import sys
import unittest

from tests import device
from tests.support import ROOT

if device.HAS_TORCH:
    import torch

_START = (
    "import ctypes, torch; from tests.simulated import DEVICE; x = torch.zeros(64, device=DEVICE); x.cpu()"
)
_ALIAS = "m = torch._C._construct_storage_from_data_pointer(x.data_ptr(), DEVICE, 256)"
_ALIAS += "; y = x.new_empty(0).set_(m, 0, (64,))"


@device.needs_torch
class Strictness(unittest.TestCase):
    def setUp(self):
        self.simulation = device.simulation()

    def test_memory_cannot_be_read_by_mistake(self):
        for mistake in ("ctypes.string_at(x.data_ptr(), 1)", f"{_ALIAS}; y.cpu(); del x; y.cpu()"):
            ended = subprocess.run(
                [sys.executable, "-c", f"{_START}; {mistake}"], cwd=ROOT / "python", check=False
            )
            self.assertEqual(ended.returncode, -signal.SIGSEGV, mistake)

    def test_work_lands_late_and_only_a_copy_to_pinned_memory_does_not_block(self):
        x, pinned = torch.zeros(4, device=device.device()), torch.zeros(4).pin_memory()
        self.simulation.take_counts()
        with device.long_step():
            pinned.copy_(x.add_(1), non_blocking=True)
            self.assertFalse(pinned.any())
        self.assertEqual(torch.zeros(4).copy_(x, non_blocking=True).tolist(), pinned.tolist())
        self.assertEqual(self.simulation.take_counts(), (1, 1, 1))
