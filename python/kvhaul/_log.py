"""Passes a sidecar's output on to a Python logger, which adds a time and a level of its own."""

from __future__ import annotations

import collections
import contextlib
import json
import logging
import re
import threading
from collections.abc import Iterable, Iterator

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
}
_TEXT = re.compile(r"\d{4}-\S+ \[(?P<level>TRACE|DEBUG|INFO|WARN|ERROR)\] +(?P<message>.*)")
_QUEUED_LINES = 1024
_FLUSH_SECONDS = 1


class QueuedLog:
    """Logs from a thread of its own, since a handler may block, as on a pipe that nobody reads.

    Lines that find the queue full are dropped, and counted once the logger takes lines again.
    """

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._changed = threading.Condition()
        self._lines: collections.deque[tuple[int, str, tuple[object, ...]]] = collections.deque()
        self._dropped = 0
        self._writing = False

    def log(self, level: int, message: str, *args: object) -> None:
        with self._changed:
            if len(self._lines) >= _QUEUED_LINES:
                self._dropped += 1
                return
            self._lines.append((level, message, args))
            if not self._writing:
                with contextlib.suppress(RuntimeError):  # No thread can start: the next line tries again.
                    threading.Thread(target=self._write, name="kvhaul-log", daemon=True).start()
                    self._writing = True

    def info(self, message: str, *args: object) -> None:
        self.log(logging.INFO, message, *args)

    def warning(self, message: str, *args: object) -> None:
        self.log(logging.WARNING, message, *args)

    def error(self, message: str, *args: object) -> None:
        self.log(logging.ERROR, message, *args)

    def flush(self) -> None:
        """Waits a moment for the queued lines to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._writing, _FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            with self._changed:
                if not self._lines:
                    self._writing = False
                    self._changed.notify_all()
                    return
                level, message, args = self._lines.popleft()
                if dropped := self._dropped:
                    self._dropped = 0
                    self.warning("%d log lines were dropped while the log was blocked", dropped)
            with contextlib.suppress(Exception):  # A handler that raises must not end the log.
                self._logger.log(level, message, *args)


def records(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields each line's level, and the line without its time and level."""
    level = logging.ERROR
    for line in filter(None, map(str.rstrip, lines)):
        if line.startswith("  "):  # A value of several lines goes on.
            yield level, line
        else:
            level, message = _parse(line)
            yield level, message


def _parse(line: str) -> tuple[int, str]:
    if match := _TEXT.fullmatch(line):
        return _LEVELS[match["level"].lower()], match["message"]
    if line.startswith("{"):
        with contextlib.suppress(ValueError, KeyError):
            fields = json.loads(line)
            del fields["@timestamp"]
            return _LEVELS[fields.pop("@level")], json.dumps(fields)
    return logging.ERROR, line  # All else that it writes is the reason why it is exiting.
