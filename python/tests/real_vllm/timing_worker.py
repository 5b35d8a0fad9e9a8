"""vLLM's CPU worker for the benchmark. It notes when each forward pass ends, and computes next to nothing.

Projections and attention would take seconds on a CPU, and hide all else. A prefill either writes the cache as
ever or, while the `.timed` file exists, sleeps for as long as an H100 would compute.
"""

import os
import time

from vllm.v1.worker.cpu_worker import CPUWorker

from tests.real_vllm.counting_worker import hasten_interpreted_kernels

SECONDS_PER_TOKEN = 30e-6


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        hasten_interpreted_kernels()

    def compile_or_warm_up_model(self):
        from vllm_on_cpu.attention import Attention

        layers = list(self.vllm_config.compilation_config.static_forward_context.values())
        config = self.vllm_config.model_config

        def only_cache(positions, **_):
            if len(positions) >= 128 and os.path.exists(f"{os.environ['KVHAUL_TEST_STEPS']}.timed"):
                time.sleep(len(positions) * SECONDS_PER_TOKEN)
            else:
                width = layers[0].num_kv_heads * layers[0].head_size
                rows = positions.to(config.dtype)[:, None].expand(-1, width).contiguous()
                for layer in layers:
                    layer(rows, rows, rows)
            with open(os.environ["KVHAUL_TEST_STEPS"], "a") as steps:
                print(time.monotonic(), file=steps)
            return positions.new_zeros(len(positions), config.get_hidden_size(), dtype=config.dtype)

        Attention.forward = lambda *_, output, **__: output
        self.get_model().forward = only_cache
        return super().compile_or_warm_up_model()


def stop_spinning():
    """vLLM's processes wait for each other by spinning. A GPU's machine has cores to spare for that."""
    from vllm.distributed.device_communicators import shm_broadcast

    shm_broadcast.sched_yield = lambda: time.sleep(0.0002)
