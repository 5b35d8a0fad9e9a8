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
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._lifeline import close_in_forks
from ._types import Arena, Event, Refused, StartError

_MAX_ADDRESS = 107  # Bytes in the path that a unix socket is bound or connected to.
_MAX_SOCKET = _MAX_ADDRESS - len(".arena")


class Unreachable(Exception):
    """The sidecar gave no usable answer, so nobody knows whether the call took effect."""


class _Attachment(NamedTuple):
    incarnation: str
    token: str
    lifeline: socket.socket
    """The sidecar ends our requests when this closes."""


class API:
    """Makes calls from any thread, each on a connection that no other is using.

    Connections are kept for the next call. One that the sidecar has closed meanwhile is no news about
    the sidecar, so a call that it provably never read is made again on a new one.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self.path = os.path.abspath(path)  # The engine may change its folder.
        self.timeout = timeout
        self._attachment: _Attachment | None = None
        self._idle: collections.deque[socket.socket] = collections.deque()
        self._pid = os.getpid()

    def call(
        self, method: str, target: str, arena: Arena | None = None, body: object = None, wait: float = 0
    ) -> Any:
        """Returns the decoded answer, or raises Refused or Unreachable."""
        if self._pid != os.getpid():  # A forked child would read its parent's answers.
            self._close_idle()
            self._pid = os.getpid()
        opened = 0
        while True:
            # A connection of its own costs a waiting call nothing, and shows that the socket is still there.
            sock = None if wait else self._take_idle()
            if not sock:
                sock, opened = self._open(wait), opened + 1
            try:
                answer = self._call_on(sock, method, target, arena, body)
            except BaseException as error:
                sock.close()
                # The sidecar closes even a new one if this process stalls before it sends.
                if opened < 2 and isinstance(error, Unreachable) and _was_unread(error.__cause__):
                    continue
                raise
            if wait:
                sock.close()
            elif sock.fileno() != -1:  # It has been closed if the answer said that it was the last.
                self._idle.append(sock)
            return answer

    def _take_idle(self) -> socket.socket | None:
        try:
            sock = self._idle.pop()
        except IndexError:
            return None
        sock.settimeout(self.timeout)
        return sock

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _open(self, wait: float = 0) -> socket.socket:
        try:
            return _connect(self.path, self.timeout + wait)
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
        raise Refused(code, message.removeprefix(f"{code}: "))

    def events(self, arena: Arena, after: int, wait: float) -> tuple[list[Event], int]:
        """Acknowledges the events up to `after`, and returns later ones with the last one's number."""
        target = f"/v1/events?after={after}&wait_ms={round(wait * 1000)}"
        batch = self.call("GET", target, arena, wait=wait)["events"] or []
        return [_event(e) for e in batch], batch[-1]["seq"] if batch else after

    def map_arena(self) -> Arena:
        """Returns the arena once it is ours alone: no earlier engine's request can touch it any more."""
        self._close_idle()  # They may lead to the last sidecar.
        path = self.path + ".arena"
        descriptors: list[int] = []
        try:
            with _connect(path, self.timeout) as sock:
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
            return  # It was silent for a while, and we never left.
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
        self._close_idle()
        attachment, self._attachment = self._attachment, None
        if attachment:
            attachment.lifeline.close()

    def is_listening(self) -> bool:
        try:
            _connect(self.path, self.timeout).close()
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
                quick._close_idle()
            time.sleep(0.05)
        return False


def _was_unread(cause: BaseException | None) -> bool:
    """A unix socket gives these errors only if its other end was closed with our bytes unread."""
    return isinstance(cause, OSError) and cause.errno in (errno.EPIPE, errno.ECONNRESET)


def check_socket(path: str) -> str:
    """Returns `path`, or raises StartError if no sidecar could listen on it."""
    size = min(len(os.fsencode(name)) for name in (path, os.path.abspath(path)))
    if size > _MAX_SOCKET:
        raise StartError(f"socket has {size} bytes, and Linux allows {_MAX_SOCKET}: choose a shorter path")
    return path


def _connect(path: str, timeout: float) -> socket.socket:
    try:
        sock = socket.socket(socket.AF_UNIX)
    except OSError as error:  # A shortage of our own, which says nothing about the sidecar.
        raise Refused("busy", f"this process cannot open a socket: {error}") from error
    try:
        sock.settimeout(timeout)
        with _address(path) as address:
            sock.connect(address)
    except BaseException:
        sock.close()
        raise
    return sock


@contextlib.contextmanager
def _address(path: str) -> Iterator[str]:
    """Yields a name for a socket that is short enough to connect to, however deep its folder is."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield path
        return
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise Refused("busy", f"this process cannot open a socket: {error}") from error
        raise
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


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
    )
