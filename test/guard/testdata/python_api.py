"""Prints the public names of the kvhaul package in the given folder, and their parameters."""

import inspect
import sys
from collections.abc import Iterator


def parameters(name: str, function: object) -> Iterator[str]:
    """A line for each, so that one can be added without changing the others'."""
    assert callable(function)
    for i, p in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if p.kind is p.KEYWORD_ONLY else f"position {i}"
        yield f"{name}({p.name}): {place}"
        if p.default is not p.empty:  # A parameter may gain a default, but not lose one.
            yield f"{name}({p.name}): {place}, optional"


def members(name: str, cls: type) -> Iterator[str]:
    """Constructors are left out: programs get these objects from the package."""
    yield name
    yield from (f"{name} is a {base.__name__}" for base in cls.__mro__ if issubclass(base, Exception))
    yield from (f"{name}.{field}" for field in getattr(cls, "__annotations__", ()) if field[0] != "_")
    for member, value in inspect.getmembers(cls):
        if member[0] != "_" and (inspect.isfunction(value) or inspect.ismethod(value)):
            yield f"{name}.{member}()"
            yield from parameters(f"{name}.{member}", value)


sys.path.insert(0, sys.argv[1])
package = __import__("kvhaul")
for public in package.__all__:
    print(*members(public, getattr(package, public)), sep="\n")
