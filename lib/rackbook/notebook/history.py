"""Finding a notebook's parameters in the cells that its kernel has run.

Under JupyterLab and plain papermill, a kernel cannot see which cell is tagged `parameters`. A
notebook that passes its specs to `rackbook.start` needs this only to catch misspelt names.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from rackbook.errors import UsageError
from rackbook.inputs import spec
from rackbook.launch.job import Job
from rackbook.notebook.parameters import (
    Parameter,
    as_python,
    assigned_within,
    declared,
    read_in,
    refuse_stale,
)
from rackbook.prose import suggest

_BARE = (ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)
_ALIAS = re.compile(r"\brackbook as (\w+)")
_IMPORT = re.compile(r"^\s*(import .*\brackbook\b|from rackbook\b)", re.M)


def of_current_notebook(history: Sequence[str]) -> list[str]:
    """Drop the cells of other notebooks that have run in the same kernel.

    The history is split after each call of `start`. A part belongs to a new notebook if it imports
    rackbook, sets parameters and starts a run with a new name.
    """
    starters = _starters(history)
    cells_of: dict[str, list[str]] = {}  # by run name; the runs of one notebook share a list
    current: list[str] = []
    part: list[str] = []
    for cell in history:
        part.append(cell)
        for call in _calls(_statements(cell), starters):
            name = ast.unparse(call.args[0]) if call.args else ""
            finished = [at for at, earlier in enumerate(part[:-1], 1) if ".finish()" in earlier]
            own = part[max(finished, default=0) :]
            is_new = any(map(_IMPORT.search, own)) and in_kernel(own)
            owner = cells_of.setdefault(name, [] if cells_of and is_new else current)
            current += part[: len(part) - len(own)]
            owner += own
            current, part = owner, []
    return current + part


def in_kernel(history: Sequence[str]) -> dict[str, Parameter]:
    """Find the parameters of a notebook that runs in JupyterLab or plain papermill.

    They come from the cells that ran before the first `start`, and from later cells that assign
    one of them again, or assign a field of `Job`.
    """
    found: dict[str, Parameter] = {}
    starters = _starters(history)
    started = False
    for cell in history:
        statements = _statements(cell)
        before = list(takewhile(lambda node: not any(_calls([node], starters)), statements))
        names = declared("\n".join(map(ast.unparse, before)))
        is_bare = all(isinstance(node, _BARE) for node in statements) and before == statements
        if found and is_injected(cell) and not started:
            _check_injected(names, found)
        elif not is_bare and all(parameter.computed for parameter in names.values()):
            pass  # an ordinary cell, which assigns no literal
        elif not started or names.keys() & {*found, *spec.kinds(Job)}:
            # After `size: Size = "1K"`, a plain `size = "2K"` is still a size.
            typed = {name for name, parameter in found.items() if parameter.needs_converting}
            found |= {
                n: p for n, p in names.items() if not (n in typed and p.kind in (str, list[str]))
            }
        started |= bool(found) and before != statements
    return found


def _check_injected(given: dict[str, Parameter], known: dict[str, Parameter]) -> None:
    """Refuse an unknown parameter, which plain papermill only warns about."""
    for name in given:
        if name not in known and not name.startswith("PAPERMILL"):
            raise UsageError(f"this notebook has no parameter {name!r}. {suggest(name, known)}")
    unchanged = {n for n, p in given.items() if n in known and p.default == known[n].default}
    refuse_stale(known, given.keys() - unchanged)


def is_injected(cell: str) -> bool:
    """Whether papermill added the cell."""
    return cell.startswith("# Parameters\n")


def is_corrected(history: Sequence[str], typo: str, intended: str) -> bool:
    """Whether a later cell replaced the last one that assigned a misspelt name.

    That cell assigns either the intended name, or all the other names of the earlier cell.
    """
    cells = [assigned([cell]) for cell in history]
    last = max((at for at, names in enumerate(cells) if typo in names), default=None)
    if last is None:
        return False
    others = cells[last] - {typo}
    return any(intended in names or (others and others <= names) for names in cells[last + 1 :])


def assigned(history: Sequence[str]) -> set[str]:
    """The names that any of the cells assigns."""
    nodes = (node for cell in history for node in _statements(cell))
    return {name for node in nodes for name in assigned_within(node)}


def read(history: Sequence[str]) -> set[str]:
    """The names that any of the cells reads."""
    return {name for cell in history for node in _statements(cell) for name in read_in(node)}


def _statements(cell: str) -> list[ast.stmt]:
    try:
        return ast.parse(as_python(cell)).body
    except SyntaxError:
        return []


def _starters(history: Sequence[str]) -> set[str]:
    aliases = _ALIAS.findall("\n".join(history))
    return {"start", *(f"{package}.start" for package in ("rackbook", *aliases))}


def _calls(statements: Sequence[Any], functions: set[str]) -> Iterator[ast.Call]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return (call for call in calls if ast.unparse(call.func) in functions)
