"""A notebook's parameters, read from the source of its parameters cell."""

import ast
import contextlib
import re
import textwrap
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from rackbook.errors import UsageError
from rackbook.inputs.values import Files, Size, required

_TYPES = {
    **{kind.__name__: kind for kind in (bool, dict, float, int, list, str, tuple)},
    **{name: getattr(typing, name) for name in ("Any", "Literal", "Optional")},
    **{"Files": Files, "Size": Size, "Path": str},
    **{"rackbook": SimpleNamespace(Files=Files, Size=Size), "typing": typing, "__builtins__": {}},
}
_HOLDERS = (ast.Assign, ast.AnnAssign, ast.Tuple, ast.If, ast.Try, ast.ExceptHandler, ast.With)
_MAGIC = re.compile(r"^([ \t]*(?:\w+ *= *)?)(?:%[%a-z]|![^=]).*", re.M)


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Any
    default: Any  # its source, where it is an expression
    computed: bool  # the default is an expression, so only the kernel knows its value
    help: str
    needs_converting: bool = False  # its default is text, and its annotation says otherwise
    reads: frozenset[str] = frozenset()  # the names that it is computed from


def declared(source: str) -> dict[str, Parameter]:
    """Each assignment of a cell, typed by its annotation or else by its default."""
    lines = as_python(source).split("\n")
    found: dict[str, Parameter] = {}
    annotation: ast.expr | None
    for node in ast.parse("\n".join(lines)).body:
        match node:
            case ast.Assign([ast.Name(name)], value):
                annotation = None
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                pass
            case _:
                for inner in assigned_within(node):
                    by_code = Parameter(inner, Any, "(set by code)", True, "", reads=read_in(node))
                    found.setdefault(inner, by_code)
                continue
        try:
            default, computed = ast.literal_eval(value), False
        except (ValueError, TypeError):
            default, computed = ast.unparse(value), True
        built = list[Any] | None if isinstance(value, ast.List | ast.ListComp) else Any
        kind = _annotated(annotation) or (built if computed else _kind_of(default))
        kind = typing.Optional[kind] if default is None and kind is not Any else kind  # noqa: UP045
        comment, as_text = _comment(lines, node), not computed and _is_text_for(default, kind)
        found[name] = Parameter(name, kind, default, computed, comment, as_text, read_in(value))
    return found


def _is_text_for(default: Any, kind: Any) -> bool:
    """Whether a default is text, or a list with some, where its annotation says otherwise."""
    if isinstance(default, list | tuple):
        kind = required(kind)
        inner, *others = typing.get_args(kind) or [Any]
        is_uniform = typing.get_origin(kind) in (list, tuple) and set(others) <= {inner, ...}
        return is_uniform and any(_is_text_for(item, inner) for item in default)
    return isinstance(default, str) and kind not in (str, Any)


def refuse_stale(found: Mapping[str, Parameter], given: Collection[str]) -> None:
    """Values are set after the parameters cell has run, too late for what it computes."""
    for parameter in found.values():
        if parameter.name not in given and (sources := sorted(parameter.reads.intersection(given))):
            raise UsageError(
                f"{parameter.name} is computed from the default of {sources[0]}, so it would "
                "ignore the value that you set. Compute it in a cell below the parameters cell."
            )


def as_python(source: str) -> str:
    """Replace IPython magics with calls, so that the cell parses as Python."""
    try:
        ast.parse(source)
    except SyntaxError:
        return _MAGIC.sub(r"\1magic()", textwrap.dedent(source))
    return source


def assigned_within(node: ast.AST) -> Iterator[str]:
    """The names that are set under an `if` or the like, or several at once."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, _HOLDERS):
        for child in ast.iter_child_nodes(node):
            yield from assigned_within(child)


def _comment(lines: list[str], node: ast.stmt) -> str:
    """The comment after an assignment, or else the comment lines just above it."""
    after = lines[(node.end_lineno or 1) - 1].encode()[node.end_col_offset :].decode()
    above = takewhile(lambda line: line.startswith("#"), reversed(lines[: node.lineno - 1]))
    comments = [after] if "#" in after else reversed(list(above))
    return " ".join(comment.partition("#")[2].strip() for comment in comments)


def _annotated(annotation: ast.expr | None) -> Any:
    if annotation and not any(isinstance(node, ast.Call) for node in ast.walk(annotation)):
        with contextlib.suppress(NameError, AttributeError, TypeError):
            return eval(ast.unparse(annotation), dict(_TYPES))
    return None


def _kind_of(default: Any) -> Any:
    if isinstance(default, list | tuple):
        inner = {_kind_of(item) for item in default}
        return list.__class_getitem__(inner.pop() if len(inner) == 1 else Any)
    return type(default) if isinstance(default, bool | int | float | str | dict) else Any


def read_in(node: ast.AST) -> frozenset[str]:
    """The variables that a node reads, except those local to a comprehension or function."""
    if isinstance(node, ast.Name):
        return frozenset([node.id] if isinstance(node.ctx, ast.Load) else [])
    used = frozenset[str]().union(*map(read_in, ast.iter_child_nodes(node)))
    # The first iterable, and the defaults, are evaluated in the enclosing scope.
    if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        targets = (it for loop in node.generators for it in ast.walk(loop.target))
        own = {it.id for it in targets if isinstance(it, ast.Name)}
        return (used - own) | read_in(node.generators[0].iter)
    if isinstance(node, ast.Lambda | ast.FunctionDef):
        own = {it.arg for it in ast.iter_child_nodes(node.args) if isinstance(it, ast.arg)}
        return (used - own) | read_in(node.args)
    return used
