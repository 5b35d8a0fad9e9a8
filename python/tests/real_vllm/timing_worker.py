"""vLLM's CPU worker for the benchmark. It notes when each forward pass ends, and computes next to nothing.

The cache is written as ever. Projections and attention would take seconds on a CPU, and hide all else.
"""

import os
import time

from vllm.v1.worker.cpu_worker import CPUWorker

from tests.real_vllm.counting_worker import hasten_interpreted_kernels


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        hasten_interpreted_kernels()

    def compile_or_warm_up_model(self):
        from vllm_on_cpu.attention import Attention

        layers = list(self.vllm_config.compilation_config.static_forward_context.values())
        config = self.vllm_config.model_config

        def only_cache(positions, **_):
            width = layers[0].num_kv_heads * layers[0].head_size
            rows = positions.to(config.dtype)[:, None].expand(-1, width).contiguous()
            for layer in layers:
                layer(rows, rows, rows)
            with open(os.environ["KVHAUL_TEST_STEPS"], "a") as steps:
                print(time.monotonic(), file=steps)
            return rows.new_zeros(len(rows), config.get_hidden_size())

        Attention.forward = lambda *_, output, **__: output
        self.get_model().forward = only_cache
        return super().compile_or_warm_up_model()
