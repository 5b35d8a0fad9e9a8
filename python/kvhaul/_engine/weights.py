"""Follows a running engine's weights, which trainers replace from files, from tensors or over the network.

Whatever the route, the weights in memory tell. They are read only after a call that may have changed them.
"""

from __future__ import annotations

import collections
import hashlib
import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .model import digest
from .origin import Origin

if TYPE_CHECKING:
    import torch

_log = logging.getLogger("kvhaul")

NO_VERSION = "default"
"""What both engines call the version of weights that were given none."""
_SAMPLED_WORDS = 4096
_MAX_VERSION = 200


class Shard(NamedTuple):
    """What one rank has of the weights."""

    packing: str
    """Its place among the ranks, and all that decides how it keeps them in memory."""
    exact: str
    sums: dict[str, int]
    """The sum of each tensor's 64-bit words. However a tensor is cut up, its parts add up to the same."""


def read_shard(
    model: Any, rank: str, experts_move: bool, hidden: Iterable[tuple[str, torch.Tensor]] = ()
) -> Shard:
    """`hidden` stands in for parameters that the engine has moved out of torch's sight.

    With `experts_move`, as under a load balancer, the experts' weights say nothing and are left out.
    """
    try:
        return _read(model, rank, experts_move, hidden)
    except Exception as error:  # Such as a quantized tensor that shows no bytes. All ranks must still answer.
        _log.warning("the weights cannot be read, so only a weight_version can pair this server: %r", error)
        return Shard(secrets.token_hex(), secrets.token_hex(), {secrets.token_hex(): 0})


def _read(model: Any, rank: str, experts_move: bool, hidden: Iterable[tuple[str, torch.Tensor]]) -> Shard:
    import torch

    tensors = {**dict(model.named_parameters()), **dict(hidden)}
    tensors.update((name, buffer) for name, buffer in model.named_buffers() if name.endswith("_scale"))
    exact, sums, shapes = hashlib.sha256(), {}, []
    for name, tensor in sorted(tensors.items()):
        if not (tensor.is_meta or (experts_move and ".experts." in name)):
            words = _words(tensor.detach())
            name = name.replace(".base_layer.", ".")  # Where vLLM keeps a layer that an adapter may extend.
            sums[name] = int(words.sum())
            samples = words[:: len(words) // _SAMPLED_WORDS | 1]  # The sum is blind to their order.
            exact.update(f"{name} {sums[name]}".encode() + samples.cpu().numpy().tobytes())
            shapes.append((name, tensor.shape, tensor.stride(), tensor.dtype))
    kernels = {type(getattr(module, "quant_method", None)).__name__ for module in model.modules()}
    cards = {
        torch.cuda.get_device_name(device)
        for device in {each.device for each in tensors.values() if each.is_cuda}
    }
    return Shard(digest([rank, shapes, sorted(kernels), sorted(cards)]), exact.hexdigest(), sums)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Views a tensor as 64-bit words, in their order in memory. Only a tensor that does not fit is copied."""
    import torch

    in_memory = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    data = in_memory.contiguous().view(-1).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return data.view(torch.int64) if len(data) else data.long()


class Weights:
    """One server's, as they bear on its KV."""

    def __init__(self, read: Callable[[], Sequence[Shard]], version: str, named: bool) -> None:
        """`read` returns every rank's shard. `named` says whether the cache's `model` identifies the weights
        that the server started with, which it does not if they were streamed.
        """
        self.salt = ""
        """Is added to a request's cache key, so that it finds nothing that was cached under earlier weights.

        Such KV would be handed over as if the present weights had made it. The salt is empty while the prefix
        cache cannot hold any.
        """
        self._salts, self._cache_is_empty = itertools.count(1), True
        self._read, self._stale = read, not named
        self._first: str | None = None if named else ""
        # For streamed weights, we treat the starting version as if it had just been set together with them.
        self._origin = Origin(_short(version) if named else NO_VERSION)
        self._unread_version = self._overtaken = False
        self._labelled = ""  # The hash of the weights at the time when the present version was set.
        self._label_is_new = False  # Whether the weights had changed since the version before was set.

    def has_salted(self, key: str | None) -> bool:
        return (key or "").endswith(self.salt)

    def cache_used(self) -> None:
        self._cache_is_empty = False

    def cache_emptied(self) -> None:
        self._cache_is_empty, self.salt = True, ""

    def before_change(self) -> None:
        """Notes the weights that the server started with, while they are still there."""
        if self._first is None:
            self._first = _exact(self._read())

    def after_change(self) -> None:
        self._stale, self._overtaken = True, self._unread_version
        # If the starting weights have not been hashed yet, they never can be.
        self._first = self._first or ""

    def version_came_unread(self) -> None:
        """Notes that a version was set while the weights cannot be read, as during a sleep.

        If they change again before they are read, that version no longer vouches for them.
        """
        self._unread_version, self._overtaken = True, False

    def origin(self, version: str) -> Origin:
        """Reads the weights if they may have changed, so they must be in memory."""
        now, version = self._origin, _short(version)
        if not self._stale and version == now.version:
            self._unread_version = False
            return now
        weights, sharding, total = now.weights, now.sharding, now.weights_sum
        if self._stale:
            shards, self._stale = self._read(), False
            weights, sharding, total = (
                _exact(shards),
                digest([shard.packing for shard in shards]),
                _sum(shards),
            )
            if weights == self._first:
                weights = sharding = total = ""
        if weights != now.weights and not self._cache_is_empty:
            self.salt = f"kvhaul-weights-{next(self._salts)}"
        if version != now.version:
            self._labelled, self._label_is_new = weights, weights != self._labelled and not self._overtaken
        self._unread_version = self._overtaken = False
        vouched = bool(weights) and weights == self._labelled and self._label_is_new
        self._origin = Origin(version, weights, sharding, total, vouched)
        return self._origin


def _short(version: str) -> str:
    return version if len(version) <= _MAX_VERSION else digest(version)


def _exact(shards: Sequence[Shard]) -> str:
    return digest([shard.exact for shard in shards])


def _sum(shards: Sequence[Shard]) -> str:
    """Hashes each tensor's sum over all ranks. Ranks with equal sums count once, as copies of one part."""
    parts = collections.defaultdict(set)
    for shard in shards:
        for name, total in shard.sums.items():
            parts[name].add(total)
    return digest({name: sum(totals) % (1 << 64) for name, totals in parts.items()})
