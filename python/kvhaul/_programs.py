"""Finds the sidecar's program. A platform's wheel has it, with its plugins beside it."""

from __future__ import annotations

import os
import shutil
import sys

_CARRIED = os.path.join(os.path.dirname(__file__), "bin", "kvhaul")


def find(program: str) -> str | None:
    """Prefers the wheel's own program to one on PATH, since it has the same version as this package."""
    return (program == "kvhaul" and shutil.which(_CARRIED)) or shutil.which(program)


def main() -> None:
    """The `kvhaul` command of such a wheel."""
    os.execv(_CARRIED, ["kvhaul", *sys.argv[1:]])
