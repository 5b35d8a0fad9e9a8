"""Stands in for IPEX, whose kernels vLLM calls for attention on a CPU."""
