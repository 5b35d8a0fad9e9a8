"""What differs between a sidecar that the client started and one that it attached to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from ._api import API, Unreachable
from ._types import Arena, Refused, StartError


class Closing(Protocol):
    """What a sidecar may have done while the client closes. Each method returns if the sidecar is lost."""

    def deliver_while_draining(self) -> None:
        """Delivers events until the engine stops waiting for the drain."""

    def deliver_until_idle(self, seconds: float) -> None:
        """Delivers events until no request is left, for at most so long."""

    def cancel_all(self) -> None: ...


class Sidecar(Protocol):
    """One sidecar after another, on the same socket. See StartedSidecar and AttachedSidecar."""

    api: API
    is_ours: bool
    max_pause: float
    """The longest pause between two attempts to connect, in seconds."""

    @property
    def block_sizes(self) -> Mapping[str, int]:
        """The tokens in a block of each group, as far as they are known."""

    def connect(self, wanted: Callable[[], bool]) -> Arena:
        """Returns the arena of a sidecar that is ready, or raises StartError."""

    def give_up(self, arena: Arena, symptom: str) -> Refused:
        """Returns the code and the cause with which the requests of a lost sidecar are to fail."""

    def wind_down(self, closing: Closing, drain: bool) -> str:
        """Ends the requests for `Client.close`, and returns the code for those that are left."""

    def release(self) -> None:
        """Frees all that is left."""

    def reconfigured(self, config: Mapping[str, Any] | None) -> contextlib.AbstractContextManager[None]:
        """Surrounds a reload, and makes it read `config` if one is given."""


class AttachedSidecar:
    """A sidecar that something else runs. We can neither kill it nor start another."""

    is_ours = False
    max_pause = 0.2

    def __init__(self, api: API) -> None:
        self.api = api
        self.block_sizes: Mapping[str, int] = {}

    def connect(self, wanted: Callable[[], bool]) -> Arena:
        try:
            return self.api.map_arena()
        except (Unreachable, Refused) as error:
            raise StartError(str(error)) from error

    def give_up(self, arena: Arena, symptom: str) -> Refused:
        if self.api.has_ended(arena):
            return Refused("sidecar_lost", f"the sidecar has ended: {symptom}")
        # It may only be frozen, and go on writing when it wakes.
        return Refused("unfenced", f"the sidecar does not answer: {symptom}")

    def wind_down(self, closing: Closing, drain: bool) -> str:
        if drain:
            closing.deliver_until_idle(self.api.timeout)
        closing.cancel_all()
        closing.deliver_until_idle(self.api.timeout)
        return "unfenced"

    def release(self) -> None:
        self.api.detach()

    @contextlib.contextmanager
    def reconfigured(self, config: Mapping[str, Any] | None) -> Iterator[None]:
        if config is not None:
            raise Refused("invalid", "only a sidecar that this client started can be given a config")
        yield
