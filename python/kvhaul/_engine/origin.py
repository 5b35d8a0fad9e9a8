"""What a prompt's KV depends on that can change while a server runs.

What is fixed at start is in the cache's model and format, which the sidecars compare. The rest travels
with each offer and is bound into its key, and the consumer compares it with its own just before it loads.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

_MAX_TEXT = 300


@dataclass(frozen=True)
class Origin:
    version: str = ""
    """The engine's `weight_version`."""
    weights: str = ""
    """A hash of the weights in memory, unless they are still those that the server started with."""
    sharding: str = ""
    """A hash of how the ranks share and pack those weights. Servers can compare `weights` only if this is
    equal.
    """
    weights_sum: str = ""
    """A weaker hash, which most models have the same in any sharding."""
    vouched: bool = False
    """Whether `version` was set together with exactly these weights.

    An equal version is then evidence of equal weights, where the hashes cannot be compared.
    """
    adapter: str = ""
    """A hash of the request's LoRA adapter."""
    media: str = ""
    """A hash of the settings by which the request's images and the like are processed."""
    doubt: str = ""
    """Why some of the above is not known. Such KV is never handed over."""

    def fields(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value}

    @classmethod
    def parse(cls, fields: object) -> Origin:
        """Raises ValueError for anything that `fields` could not have returned."""
        kinds = {field.name: type(field.default) for field in dataclasses.fields(cls)}
        if not isinstance(fields, dict) or any(
            type(value) is not kinds.get(name) or len(str(value)) > _MAX_TEXT
            for name, value in fields.items()
        ):
            raise ValueError("`origin` does not describe weights and adapters")
        return cls(**fields)

    def difference(self, theirs: Origin) -> str:
        """Says why KV that was computed under `theirs` is not what we would compute. Returns "" if it is."""
        if self.doubt or theirs.doubt:
            return self.doubt or f"at the prefill server {theirs.doubt!r}"
        if self.version != theirs.version:
            return f"weight_version is {self.version!r} here and {theirs.version!r} at the prefill server"
        if self.adapter != theirs.adapter:
            return "the LoRA adapter of that name has other weights or settings at the prefill server"
        if self.media != theirs.media:
            return "the prefill server processes multimodal input with other settings"
        if self.weights == theirs.weights:
            return ""
        if not (self.weights and theirs.weights):
            where = (
                "here and not at the prefill server" if self.weights else "at the prefill server and not here"
            )
            return f"the weights have been replaced {where}"
        # The hashes differ, but the weights may still be the same ones, sharded differently. No one of these
        # signs proves that, so we ask for two.
        signs = (
            self.sharding != theirs.sharding,
            self.weights_sum == theirs.weights_sum,
            self.vouched and theirs.vouched,
        )
        if sum(signs) >= 2:
            return ""
        return (
            "the weights in memory differ from the prefill server's. If they are the same ones in another "
            "sharding or packing, give both servers one new weight_version with them"
        )
