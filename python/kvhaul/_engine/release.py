"""What a connector makes of the installed release of its engine.

Every release is checked at start for the names that the connector relies on. One that has not been tested
may still have changed what they mean. So it moves whole pages from rank to rank, and pairs only with
servers that are like it, for which that is right whatever the pages hold.
"""

from __future__ import annotations

import contextlib
import dis
import importlib
import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Series = tuple[int, int]
"""The major and minor number of a version."""


@dataclass(frozen=True)
class Release:
    engine: str
    version: str
    tested: tuple[Series, Series]
    """The first and the last series that the tests have run on."""
    refusal: type[ValueError]
    """It is given the words that follow "does not support"."""

    @property
    def series(self) -> Series:
        """A build from source that does not know its version is taken for a new one."""
        numbers = re.match(r"(?!0\.[01]\.(?:0\.)?dev)(\d+)\.(\d+)", self.version)
        return (int(numbers[1]), int(numbers[2])) if numbers else (1 << 30, 0)

    @property
    def is_tested(self) -> bool:
        """Fixes of a tested series, and builds for other devices, keep its interface. Nightlies may not."""
        final = re.fullmatch(r"[\d.]+(post\d+)?(\+.*)?", self.version)
        return bool(final) and self.tested[0] <= self.series <= self.tested[1]

    @property
    def warning(self) -> str:
        return (
            f"kvhaul has not been tested with {self.engine} {self.version}, only with {self._tested_ones}. "
            "All that it relies on is there, so it runs, but it pairs only with servers of the same "
            "version, attention backend, cache layout, block size and tensor-parallel size"
        )

    def refuse_before(self, oldest: Series) -> None:
        if self.series < oldest:
            raise self.refusal(f"{self.engine} {self.version}. It needs {_dotted(oldest)} or later")

    def require(self, names: Mapping[str, str]) -> None:
        """`names` lists, for each "module" or "module:Class", the names that it must have."""
        changes = []
        for path, members in names.items():
            module, _, name = path.partition(":")
            try:
                owner = importlib.import_module(module)
                owner = getattr(owner, name) if name else owner
            except (AttributeError, ImportError) as error:
                changes.append(f"{path} cannot be imported: {error}")
                continue
            missing = [member for member in members.split() if not _has(owner, member)]
            changes += [f"{name or module}.{member} is gone" for member in missing]
        self._refuse(changes)

    def require_calls(self, ours: type, base: type, hooks: Iterable[str]) -> None:
        """Checks that the engine still declares each hook, and passes no argument that ours cannot take."""
        changes = []
        for hook in hooks:
            if not hasattr(base, hook):
                changes.append(f"{base.__name__}.{hook} is gone")
            elif callable(theirs := getattr(base, hook)):
                given = inspect.signature(theirs).parameters
                taken = inspect.signature(getattr(ours, hook)).parameters
                open_ended = any(each.kind is each.VAR_KEYWORD for each in taken.values())
                more = list(taken.values())[len(given) :]
                fits = list(given) == list(taken)[: len(given)] and all(
                    p.default is not p.empty for p in more
                )
                if not (fits or open_ended):
                    changes.append(f"{base.__name__}.{hook} takes ({', '.join(given)})")
        self._refuse(changes)

    def require_known(self, owner: str, in_use: Iterable[str], known: Collection[str]) -> None:
        """Refuses fields that a later release has added and set, since they may change what a cache holds."""
        self._refuse([f"{owner}.{field} is new, and in use" for field in in_use if field not in known])

    @contextlib.contextmanager
    def interface(self) -> Iterator[None]:
        """Turns the symptoms of any other change, at start, into a refusal."""
        try:
            yield
        except (AttributeError, ImportError, TypeError) as error:
            raise self._changed(str(error)) from error

    @property
    def _tested_ones(self) -> str:
        return " to ".join(map(_dotted, dict.fromkeys(self.tested)))

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise self._changed("; ".join(changes))

    def _changed(self, what: str) -> ValueError:
        tested = f"It has been tested with {self._tested_ones}"
        return self.refusal(f"the interface of {self.engine} {self.version}: {what}. {tested}")


def _dotted(series: Series) -> str:
    return f"{series[0]}.{series[1]}"


def _has(owner: Any, name: str) -> bool:
    """Like `hasattr`, but for a class it also finds the fields of its instances: those that it declares, and
    those that one of its methods sets.
    """
    if hasattr(owner, name):
        return True
    for kind in getattr(owner, "__mro__", ()):
        if name in getattr(kind, "__annotations__", ()):
            return True
        for method in filter(inspect.isfunction, vars(kind).values()):
            code = inspect.unwrap(method).__code__
            steps = dis.get_instructions(code) if name in code.co_names else ()
            if any(step.opname == "STORE_ATTR" and step.argval == name for step in steps):
                return True
    return False
