"""The device that the tests run on: the simulated one, or with KVHAUL_TEST_GPU set, a real one."""

import contextlib
import functools
import importlib.util
import os
import shutil
import threading
import unittest

from tests.support import TIMEOUT

IS_REAL = bool(os.environ.get("KVHAUL_TEST_GPU"))
if HAS_TORCH := importlib.util.find_spec("torch") is not None:
    import torch

needs_torch = unittest.skipUnless(HAS_TORCH, "torch is not installed; `make test-vllm` runs these")
_BUSY_CYCLES = 8 * 10**9  # About 4 s.


@functools.cache
def device():
    if IS_REAL:
        if not torch.accelerator.is_available():
            raise unittest.SkipTest("this torch finds no GPU. Name another Python with PYTHON=")
        return torch.device(torch.accelerator.current_accelerator().type, 0)
    return simulation().DEVICE


def simulation():
    if IS_REAL:
        raise unittest.SkipTest("only the simulated device can show this")
    if not shutil.which("c++"):
        raise unittest.SkipTest("the simulated device needs a C++ compiler")
    from tests import simulated

    return simulated


def record():
    """Returns an event of the device's own type, as engines make them."""
    event = torch.get_device_module(device()).Event()
    event.record()
    return event


@contextlib.contextmanager
def long_step():
    """Queues a step on the current stream that outlasts the block. The test fails if that waits for it."""
    over = threading.Event()
    if IS_REAL:
        torch.cuda._sleep(_BUSY_CYCLES)
    else:
        simulation().later(lambda: over.wait(2 * TIMEOUT))
    ended = record()
    try:
        yield
        assert not ended.query(), "the test has waited for a step that it should not need"
    finally:
        over.set()
