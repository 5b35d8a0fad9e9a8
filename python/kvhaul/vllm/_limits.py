"""Refuses at start what the connector would get wrong later."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Unsupported(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"KvhaulConnector does not support {what}")


class NotUnderstood(ValueError):
    """A layer's cache has a structure that we do not know, so it moves as pages."""


def check_engine(config: VllmConfig) -> None:
    """NixlConnector refuses these too."""
    parallel = config.parallel_config
    prefill, decode = parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size
    if prefill > 1 and config.kv_transfer_config.is_kv_consumer:
        raise Unsupported('prefill context parallelism, unless kv_role is "kv_producer"')
    if prefill > 1 and decode > 1 and (prefill != decode or parallel.tensor_parallel_size > 1):
        raise Unsupported(
            "both kinds of context parallelism, unless they have one size and there is no tensor parallelism"
        )
    if config.model_config.is_encoder_decoder:
        raise Unsupported("encoder-decoder models")
