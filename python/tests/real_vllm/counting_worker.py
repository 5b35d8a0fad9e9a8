"""vLLM's CPU worker, which also records how many tokens really went through the model."""

import os

import vllm
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        if vllm.__version__.startswith("0.10."):
            # Only a driver returns its output, and a connector needs every rank's.
            self.is_driver_worker = True

    def execute_model(self, scheduler_output):
        if self.rank == 0 and scheduler_output.num_scheduled_tokens:
            with open(os.environ["KVHAUL_TEST_STEPS"], "a") as steps:
                for request, tokens in scheduler_output.num_scheduled_tokens.items():
                    print(request, tokens, file=steps)
        return super().execute_model(scheduler_output)
