"""What every forked server starts with: its imports, and a scheduler that tests can watch and stop."""

import importlib
import os
import time
from pathlib import Path

from tests.real_sglang import speculation

speculation.supply()
Scheduler = importlib.import_module("sglang.srt.managers.scheduler").Scheduler
importlib.import_module("sglang.srt.entrypoints.http_server")
importlib.import_module("tests.real_sglang.kernels").supply()
speculation.allow_backend()
for model in ("llama", "deepseek_v2", "gemma3_causal", "lfm2"):
    importlib.import_module(f"sglang.srt.models.{model}")
_run_batch = Scheduler.run_batch


def run_batch(scheduler, batch, *rest, **options):
    """Notes each step of a prefill, and hangs in the step whose number the `.hang` file has."""
    if not batch.forward_mode.is_extend() or batch.forward_mode.is_prebuilt():
        return _run_batch(scheduler, batch, *rest, **options)
    steps = Path(os.environ["KVHAUL_TEST_STEPS"])
    with steps.open("a") as file:
        print(os.getpid(), batch.extend_num_tokens, file=file)
    while steps.with_suffix(f".hang.{len(steps.read_text().splitlines())}").exists():
        time.sleep(0.01)
    return _run_batch(scheduler, batch, *rest, **options)


Scheduler.run_batch = run_batch
