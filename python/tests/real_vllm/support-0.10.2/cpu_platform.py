"""Makes a CUDA build of vLLM choose its CPU platform."""


def name():
    return "vllm.platforms.cpu.CpuPlatform"
