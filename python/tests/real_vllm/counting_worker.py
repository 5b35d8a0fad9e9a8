"""vLLM's CPU worker, which also records how many tokens really went through the model.

It can also lose one group of a pull, to show that the tests would notice.
"""

import dataclasses
import os
import sys
from types import SimpleNamespace

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        hasten_interpreted_kernels()
        torch.Tensor.record_stream = lambda *_: None  # vLLM's checksums call it, and a CPU has no streams.

    def execute_model(self, scheduler_output):
        if self.rank == 0 and scheduler_output.num_scheduled_tokens:
            with open(os.environ["KVHAUL_TEST_STEPS"], "a") as steps:
                for request, tokens in scheduler_output.num_scheduled_tokens.items():
                    print(request, tokens, file=steps)
        return super().execute_model(scheduler_output)

    def compile_or_warm_up_model(self):
        if groups := sys.modules.get("kvhaul._engine.groups"):  # A server with no connector has none.
            groups.Group.load = _losing(groups.Group.load)
        return super().compile_or_warm_up_model()


def hasten_interpreted_kernels():
    """None of this changes a result. A step of a model with states would take seconds."""
    from triton.runtime import interpreter
    from vllm.v1.worker import mamba_utils

    def patch_once(kernel, patch=interpreter._patch_lang):
        if kernel.__module__ not in patched:
            patched.add(kernel.__module__)
            patch(kernel)
        return SimpleNamespace(restore=lambda: None)

    patched, builder = set(), interpreter.interpreter_builder
    interpreter._patch_lang = patch_once
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    mamba_utils._TEMPORAL_TILES = 1


def _losing(load):
    def load_or_lose(group, memory, *rest):
        if os.path.exists(f"{os.environ['KVHAUL_TEST_STEPS']}.without.{group.name}"):
            memory = memoryview(bytearray(len(memory)))
        load(group, memory, *rest)

    return load_or_lose
