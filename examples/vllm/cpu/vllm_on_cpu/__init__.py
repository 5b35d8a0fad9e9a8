"""Runs the CUDA wheel of vLLM without a GPU, slowly. It is for the demo and the tests, not for serving.

The scheduler, the model runner and the cache are vLLM's own. Only the kernels that the wheel has
for no CPU are supplied here, in plain torch. vLLM finds this plugin when the folder above is on
PYTHONPATH, and then needs TRITON_INTERPRET=1, --enforce-eager and no custom ops.
"""


def platform_class() -> str:
    return "vllm_on_cpu.platform.Platform"
