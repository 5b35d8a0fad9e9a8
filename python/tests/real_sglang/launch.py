"""Runs SGLang in a fork of a process that has already imported it, which saves half a minute."""

import multiprocessing
import os
import runpy
import sys

from tests.programs import forks

forks.set_forkserver_preload(["tests.real_sglang.preloaded"])


def serve():
    exec(os.environ.get("KVHAUL_TEST_BEFORE", ""), {"sglang": sys.modules["sglang"]})
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
