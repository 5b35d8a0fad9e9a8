"""A simulated accelerator for torch, on which the connectors' code for devices runs unchanged.

Each stream is a thread, so work really lands late, and code that lacks a wait gets wrong bytes. The CPU
cannot read the device's memory, and a kernel cannot read what has been freed or lies between allocations:
either ends the process. A copy to or from the host blocks unless that memory is pinned. It shows nothing of
speed, nor of a real device's kernels and driver.

Importing this builds simulated.cpp, which needs a C++ compiler and takes a minute the first time.
"""

import ctypes
import hashlib
import itertools
import os
import subprocess
import types
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support import ROOT

_SOURCE, _TORCH = Path(__file__).with_name("simulated.cpp"), Path(torch.__file__).parent


def _built():
    version = hashlib.sha256(_SOURCE.read_bytes() + str(torch.__version__).encode()).hexdigest()[:16]
    library = ROOT / ".tools" / f"simulated-{version}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{_TORCH}/include", f"-L{_TORCH}/lib"]
        subprocess.run(["c++", *options, _SOURCE, "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
        unfinished.rename(library)
    return library


def _check_error(code):
    if code:
        raise RuntimeError("the simulated device has refused that")


# What torch, and the copier, look for in a module like torch.cuda.
backend = types.ModuleType("simulated")
backend.is_available = backend.is_initialized = lambda: True
backend.current_device, backend.device_count = lambda: 0, lambda: 1
backend._is_in_bad_fork, backend.manual_seed_all = lambda: False, lambda _: None
backend.check_error, backend.Event = _check_error, torch.Event
backend.current_stream = torch.accelerator.current_stream
backend.cudart = lambda: types.SimpleNamespace(
    cudaHostRegister=lambda start, size, _: not torch.ops.simulated.pin(start, size),
    cudaHostUnregister=lambda start: not torch.ops.simulated.unpin(start),
)
torch.utils.rename_privateuse1_backend("simulated")
torch._register_device_module("simulated", backend)
torch.ops.load_library(_built())
DEVICE = torch.device("simulated", 0)

_calls, _numbers = {}, itertools.count()
_call = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda number: _calls.pop(number)())


def later(function):
    """Queues a call on the current stream, as a kernel of the test's own."""
    _calls[number := next(_numbers)] = function
    torch.ops.simulated.call_later(ctypes.cast(_call, ctypes.c_void_p).value, number)


def bytes_of(tensor):
    """Returns a CPU tensor with the same memory, for such kernels."""
    return torch.ops.simulated.bytes(tensor)


class Counts(NamedTuple):
    kernels: int
    queued_copies: int
    blocking_copies: int


def take_counts():
    """Returns what all streams have been given since the last call."""
    return Counts(*torch.ops.simulated.take_counts())
