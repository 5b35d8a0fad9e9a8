"""Runs `vllm` in a fork of a process that has already imported it.

Each server is three or more processes, and each would take a quarter of a minute to import it.
"""

import multiprocessing
import os
import sys

from tests.programs import forks

forks.set_forkserver_preload(
    [
        "vllm.entrypoints.cli.main",
        "vllm.entrypoints.cli.serve",
        "vllm.v1.engine.core",
        "vllm.model_executor.models.llama",
        "tests.real_vllm.counting_worker",
    ]
)


def serve():
    exec(os.environ.get("KVHAUL_TEST_BEFORE", ""), {"vllm": sys.modules["vllm"]})
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _method=None: fork  # On a CPU, vLLM would spawn its workers.
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()
    main()
