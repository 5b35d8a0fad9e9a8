"""Starts programs as children of a process that has already imported vLLM.

Each server is three or more processes, and each would take a quarter of a minute to import it.
This module does not import kvhaul, so that a server can be given another copy of that.
"""

import multiprocessing
import os
import sys

_PRELOADED = [
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
    "vllm.model_executor.models.llama",
    "tests.real_vllm.counting_worker",
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_PRELOADED)


def start(command, env, log, forked):
    """Returns a multiprocessing.Process that leads a session. If `forked`, the command is `vllm`'s."""
    log.write_text("")
    process = _context.Process(target=_run, args=(list(map(str, command)), env, log, forked))
    process.start()
    return process


def _run(command, env, log, forked):
    os.setsid()
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ.update(env)
    if not forked:
        os.execvp(command[0], command)
    sys.path[:0] = env.get("PYTHONPATH", "").split(":")
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _method=None: fork  # On a CPU, vLLM would spawn its workers.
    sys.argv = command
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()
    main()
