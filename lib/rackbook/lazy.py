"""Exports that load on first use, so that a rank needs no pandas and a kernel no torch."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def exports(package: str, **homes: str) -> Callable[[str], Any]:
    """A module `__getattr__` that finds each name in its submodule, and submodules by name."""

    def find(name: str) -> Any:
        if name in homes:
            return getattr(import_module(f"{package}.{homes[name]}"), name)
        if not name.startswith("_") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
