"""The sidecar's two sockets: JSON over HTTP on one, the arena's descriptor on the other."""

from __future__ import annotations

import collections
import contextlib
import errno
import http.client
import json
import mmap
import os
import socket
import time
import urllib.parse
from collections.abc import Callable
from typing import Any, NamedTuple

from ._lifeline import close_in_forks
from ._socket import MAX_ADDRESS, PatientSocket, connect
from ._types import Arena, Event, Refused, StartError

_MAX_SOCKET = MAX_ADDRESS - len(".arena")


class Unreachable(Exception):
    """The sidecar gave no usable answer, so nobody knows whether the call took effect."""


class _Attachment(NamedTuple):
    incarnation: str
    token: str
    lifeline: socket.socket
    """The sidecar ends our requests when this closes."""


class API:
    """Makes calls from any thread, each on a connection that no other is using.

    Connections are kept for the next call. A healthy sidecar may close one, as it does if this process
    stands still in mid-call. So a call is made once more on a new connection, if that is safe.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self.path = os.path.abspath(path)  # The engine may change its folder.
        self.timeout = timeout
        self._attachment: _Attachment | None = None
        self._idle: collections.deque[PatientSocket] = collections.deque()

    def call(
        self,
        method: str,
        target: str,
        arena: Arena | None = None,
        body: object = None,
        wait: float = 0,
        wanted: Callable[[], bool] | None = None,
    ) -> Any:
        """Returns the decoded answer, or raises Refused or Unreachable.

        The sidecar may take `wait` seconds longer than usual, unless `wanted` turns false meanwhile.
        """
        opened = 0
        while True:
            sock = self._take_idle(wait)
            if not sock:
                sock, opened = self._open(wait), opened + 1
            sock.wanted = wanted
            try:
                answer = self._call_on(sock, method, target, arena, body)
            except BaseException as error:
                sock.close()
                if opened < 2 and isinstance(error, Unreachable) and _may_repeat(method, error.__cause__):
                    continue
                raise
            if sock.fileno() != -1:  # It has been closed if the answer said that it was the last.
                self._idle.append(sock)
            return answer

    def _take_idle(self, wait: float) -> PatientSocket | None:
        try:
            sock = self._idle.pop()
        except IndexError:
            return None
        sock.patience = self.timeout + wait
        return sock

    def close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _open(self, wait: float = 0) -> PatientSocket:
        try:
            return connect(self.path, self.timeout + wait)
        except OSError as error:
            raise Unreachable(f"{self.path}: {error}") from error

    def _call_on(
        self, sock: socket.socket, method: str, target: str, arena: Arena | None, body: object
    ) -> Any:
        headers = {"Content-Type": "application/json"}
        if arena:
            headers["Kvhaul-Incarnation"] = arena.incarnation
            if attachment := self._attachment:
                headers["Kvhaul-Engine"] = attachment.token
        payload = None if body is None else json.dumps(body).encode()
        connection = http.client.HTTPConnection("kvhaul")
        connection.sock = sock
        unsent = None
        try:
            try:
                connection.request(method, target, payload, headers)
            except BrokenPipeError as error:  # A refusal can come before all of the body is sent.
                unsent = error
            with connection.getresponse() as response:
                text = response.read()
            answer = json.loads(text) if text else None
            if response.status < 300:
                return answer
            code, message = answer["error"]["code"], answer["error"]["message"]  # type: ignore[index]
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise Unreachable(f"{self.path}: {error}") from unsent or error
        finally:
            del unsent  # With its traceback it would form a cycle, which keeps a dead sidecar's arena.
        raise Refused(code, message.removeprefix(f"{code}: "))

    def events(
        self, arena: Arena, after: int, wait: float, wanted: Callable[[], bool] | None = None
    ) -> tuple[list[Event], int]:
        """Acknowledges the events up to `after`, and returns later ones with the last one's number."""
        target = f"/v1/events?after={after}&wait_ms={round(wait * 1000)}"
        batch = self.call("GET", target, arena, wait=wait, wanted=wanted)["events"] or []
        return [_event(e) for e in batch], batch[-1]["seq"] if batch else after

    def map_arena(self) -> Arena:
        """Returns the arena once it is ours alone: no earlier engine's request can touch it any more."""
        self.close_idle()  # They may lead to the last sidecar.
        path = self.path + ".arena"
        descriptors: list[int] = []
        try:
            with connect(path, self.timeout) as sock:
                line, descriptors, _, _ = socket.recv_fds(sock, 1024, 1, socket.MSG_CMSG_CLOEXEC)
            if line and not descriptors:
                raise Refused("conflict", line.decode().strip().removeprefix("conflict: "))
            if not descriptors:
                raise Unreachable(f"{path}: no descriptor came with the answer")
            arena = Arena(memoryview(mmap.mmap(descriptors[0], 0)), line.decode().strip())
        except (OSError, ValueError) as error:
            raise Unreachable(f"{path}: {error}") from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._attach(arena)
        return arena

    def _attach(self, arena: Arena) -> None:
        if self._attachment and self._attachment.incarnation == arena.incarnation:
            return  # The same sidecar has woken up, and we are still attached to it.
        self.detach()
        lifeline = self._open()
        close_in_forks(lifeline)
        try:
            body = {"name": f"the engine with pid {os.getpid()}"}
            token = self._call_on(lifeline, "POST", "/v1/attach", arena, body)["engine"]
        except BaseException:
            lifeline.close()
            raise
        self._attachment = _Attachment(arena.incarnation, token, lifeline)

    def detach(self) -> None:
        """Lets the next engine in."""
        self.close_idle()
        attachment, self._attachment = self._attachment, None
        if attachment:
            attachment.lifeline.close()

    def is_listening(self) -> bool:
        try:
            connect(self.path, self.timeout).close()
        except (OSError, Refused):
            return False
        return True

    def has_ended(self, arena: Arena) -> bool:
        """Reports whether the sidecar that owned `arena` is known to be dead, not merely silent."""
        quick = API(self.path, 0.2)
        for _ in range(5):  # A dying process closes its sockets one at a time.
            try:
                return bool(quick.call("GET", "/v1/status")["incarnation"] != arena.incarnation)
            except (Unreachable, Refused) as error:
                if isinstance(error.__cause__, (ConnectionRefusedError, FileNotFoundError)):
                    return True
            finally:
                quick.close_idle()
            time.sleep(0.05)
        return False


def _may_repeat(method: str, cause: BaseException | None) -> bool:
    """Reports whether a call whose connection was closed can be made again without taking effect twice."""
    # A unix socket gives these errors only if its other end was closed with our bytes unread.
    unread = isinstance(cause, OSError) and cause.errno in (errno.EPIPE, errno.ECONNRESET)
    return unread or (method == "GET" and not isinstance(cause, socket.timeout))


def is_lost(error: Exception) -> bool:
    """Reports whether a call's error shows that the sidecar which it was meant for is gone or frozen."""
    return not isinstance(error, Refused) or error.code == "restarted"


def segment(id: str) -> str:
    """Quotes an id for a path. Its dots are escaped too, so that ".." is not taken for a step."""
    return urllib.parse.quote(id, safe="").replace(".", "%2E")


def check_socket(path: str) -> str:
    """Returns `path`, or raises StartError if no sidecar could listen on it."""
    size = min(len(os.fsencode(name)) for name in (path, os.path.abspath(path)))
    if size > _MAX_SOCKET:
        raise StartError(f"socket has {size} bytes, and Linux allows {_MAX_SOCKET}: choose a shorter path")
    return path


def _event(fields: dict[str, Any]) -> Event:
    return Event(
        id=fields["id"],
        op=fields["op"],
        ok=fields["status"] == "ok",
        code=fields.get("code", ""),
        cause=fields.get("cause", ""),
        transport=fields.get("transport", ""),
        bytes=fields.get("bytes", 0),
        invalid_blocks=tuple(fields.get("invalid_blocks") or ()),
        invalid_groups={name: tuple(blocks) for name, blocks in fields.get("invalid_groups", {}).items()},
        peers=tuple(fields.get("peers", ())),
        ms=fields.get("ms", {}),
        note=fields.get("note", ""),
    )
