"""The sidecar's two sockets: JSON over HTTP on one, the arena's descriptor on the other."""

from __future__ import annotations

import contextlib
import http.client
import json
import mmap
import os
import socket
import time
from typing import Any

from ._types import Arena, Event, Refused


class Unreachable(Exception):
    """The sidecar gave no usable answer, so nobody knows whether the call took effect."""


class API:
    """Makes each call on a connection of its own.

    That is cheap on a unix socket, lets threads call side by side, and means that a broken
    connection is news about the sidecar and never just an idle one that it closed.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self.path = os.path.abspath(path)  # The engine may change its folder.
        self.timeout = timeout

    def call(
        self, method: str, target: str, arena: Arena | None = None, body: object = None, wait: float = 0
    ) -> Any:
        """Returns the decoded answer, or raises Refused or Unreachable."""
        headers = {"Content-Type": "application/json"}
        if arena:
            headers["Kvhaul-Incarnation"] = arena.incarnation
        payload = None if body is None else json.dumps(body).encode()
        connection = http.client.HTTPConnection("kvhaul")
        try:
            connection.sock = _connect(self.path, self.timeout + wait)
            with contextlib.suppress(BrokenPipeError):  # A refusal can come before all of the body is sent.
                connection.request(method, target, payload, headers)
            response = connection.getresponse()
            text = response.read()
            answer = json.loads(text) if text else None
            if response.status < 300:
                return answer
            code, message = answer["error"]["code"], answer["error"]["message"]  # type: ignore[index]
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise Unreachable(f"{self.path}: {error}") from error
        finally:
            connection.close()
        raise Refused(code, message.removeprefix(f"{code}: "))

    def events(self, arena: Arena, after: int, wait: float) -> tuple[list[Event], int]:
        """Acknowledges the events up to `after`, and returns later ones with the last one's number."""
        target = f"/v1/events?after={after}&wait_ms={round(wait * 1000)}"
        batch = self.call("GET", target, arena, wait=wait)["events"] or []
        return [_event(e) for e in batch], batch[-1]["seq"] if batch else after

    def map_arena(self) -> Arena:
        path = self.path + ".arena"
        descriptors: list[int] = []
        try:
            with _connect(path, self.timeout) as sock:
                line, descriptors, _, _ = socket.recv_fds(sock, 1024, 1, socket.MSG_CMSG_CLOEXEC)
            if not descriptors:
                raise Unreachable(f"{path}: no descriptor came with the answer")
            arena = Arena(memoryview(mmap.mmap(descriptors[0], 0)), line.decode().strip())
        except (OSError, ValueError) as error:
            raise Unreachable(f"{path}: {error}") from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self.call("GET", "/v1/status")  # One socket may open before the other.
        return arena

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
            time.sleep(0.05)
        return False


def _connect(path: str, timeout: float) -> socket.socket:
    try:
        sock = socket.socket(socket.AF_UNIX)
    except OSError as error:  # A shortage of our own, which says nothing about the sidecar.
        raise Refused("busy", f"this process cannot open a socket: {error}") from error
    try:
        sock.settimeout(timeout)
        sock.connect(path)
    except BaseException:
        sock.close()
        raise
    return sock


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
    )
