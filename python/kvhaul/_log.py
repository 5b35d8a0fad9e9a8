"""Passes a sidecar's output on to a Python logger, which adds a time and a level of its own."""

from __future__ import annotations

import contextlib
import json
import logging
import re
from collections.abc import Iterable, Iterator

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
}
_TEXT = re.compile(r"\d{4}-\S+ \[(?P<level>TRACE|DEBUG|INFO|WARN|ERROR)\] +(?P<message>.*)")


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
