"""The backend's classes, by the names under which SGLang asks for them."""

from __future__ import annotations

from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.runtime_context import get_serving

from . import _interface, _internals, _ranks
from ._board import Board
from ._handover import Receiver, Sender
from ._manager import Manager
from ._settings import Settings


class _Board(Board):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(host, port, _ranks.workers(), get_serving().port, Settings().trust())


def classes() -> dict[str, type]:
    """Also sets the hooks. A server with another backend never has them."""
    _interface.check_hooks(Sender, Receiver)
    _internals.set_hooks()
    return {
        "kvargs": KVArgs,
        "manager": Manager,
        "sender": Sender,
        "receiver": Receiver,
        "bootstrap_server": _Board,
    }
