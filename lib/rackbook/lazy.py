"""Exports that load on first use, so that a rank needs no pandas and a kernel needs no torch."""

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def exports(package: str) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Build a package's `__all__`, `__getattr__` and `__dir__`.

    They come from its imports under `if TYPE_CHECKING`, so each name is written once, where
    editors and type checkers look for it. `__dir__` also lists the sub-packages that have exports.
    """
    init = Path(str(sys.modules[package].__file__))
    modules = _exported_from(init)

    def find(name: str) -> Any:
        if name in modules:
            return getattr(import_module(modules[name]), name)
        if not name.startswith("_") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    def public_names() -> list[str]:
        children = init.parent.glob("*/__init__.py")
        return [*modules, *(child.parent.name for child in children if _exported_from(child))]

    return sorted(modules), find, public_names


def _exported_from(init: Path) -> dict[str, str]:
    """Map each name that an `__init__.py` exports to the module that defines it."""
    statements = ast.parse(init.read_text(encoding="utf-8")).body
    guarded = (node for block in statements if isinstance(block, ast.If) for node in block.body)
    imports = (node for node in guarded if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


@contextmanager
def without(module: str) -> Iterator[None]:
    """Hide an optional module from the imports in this block. It can still be imported later."""
    if module in sys.modules:
        yield
        return
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]
