"""Converting what users type to a declared type.

Values arrive as text from the command line and from parameter files, and partly converted from
plain papermill. The declared type decides what a value means, not its appearance.
"""

import ast
import json
import math
import os
import re
import types
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from rackbook.errors import UsageError
from rackbook.inputs.paths import as_pattern, find_files
from rackbook.inputs.units import parse_seconds, parse_share, parse_size
from rackbook.prose import squash, suggest

T = TypeVar("T")
_UNIONS = (Union, types.UnionType)
_QUOTES = "\"'“”‘’"
_TRUTH = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


class Unquoted(str):
    """Unquoted text from a parameter file, which may therefore be a number."""

    __slots__ = ()


def convert(value: Any, kind: Any) -> Any:
    """Convert `value` to the type `kind`. For `Annotated[type, function]`, call the function."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in _UNIONS:
        return _either(value, arguments)
    if kind is Any:
        return _guess(value)
    if value is None:
        raise UsageError("a value is required.")
    if origin is Annotated:
        return arguments[1](value)
    if origin is Literal:
        return choose(value, {str(choice): choice for choice in arguments})
    if origin in (list, tuple):
        return origin(convert(item, arguments[0] if arguments else Any) for item in split(value))
    if origin is dict:
        inner = arguments[1] if arguments else Any
        return {key: convert(item, inner) for key, item in pairs(value).items()}
    if isinstance(value, list | tuple | dict):
        raise UsageError(
            f"expected one value, not {value!r}. To try several, use `rackbook run --sweep`."
        )
    if kind is bool:
        return choose(value, _TRUTH)
    return _number(value, kind) if kind in (int, float) else str(value)


def required(kind: Any) -> Any:
    """Return `X` for the type `X | None`, and any other type unchanged."""
    others = set(get_args(kind)) - {type(None)}
    return others.pop() if get_origin(kind) in _UNIONS and len(others) == 1 else kind


def choose(value: object, choices: Mapping[str, T]) -> T:
    """Return the choice that `value` names, ignoring case and punctuation."""
    typed = str(value).strip().strip(_QUOTES)
    if typed in choices:
        return choices[typed]
    for name, choice in choices.items():
        if typed[:1].isalpha() and squash(name) == squash(typed):
            return choice
    raise UsageError(f"{value!r} is not a valid value. {suggest(typed, choices)}")


def one_of(value: object, names: Collection[str], **aliases: str) -> str:
    """Return the name that `value` spells, or that it is an alias of."""
    usable = {alias: name for alias, name in aliases.items() if name in names}
    return choose(value, {name: name for name in names} | usable)


def some_of(value: Any, names: Collection[str], **aliases: str) -> tuple[str, ...]:
    """Return the distinct names in a list. The word `all` stands for every name."""
    words = (one_of(word, [*names, "all"], **aliases) for word in split(value))
    return tuple(dict.fromkeys(it for word in words for it in (names if word == "all" else [word])))


def dtype_of(*names: str) -> Callable[[Any], str]:
    """A converter to one of these torch dtypes, which also accepts their usual short names."""
    aliases = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
    aliases |= {"half": "float16", "float": "float32", "double": "float64"}
    return lambda value: one_of(str(value).removeprefix("torch."), names, **aliases)


def split(value: Any) -> list[Any]:
    """The items of a list, of `1,8,32` or of `[1, 8, 32]`."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    if re.search(r"\d,0\d\d(?!\d)", value):
        raise UsageError(f"{value!r} could be one number or a list. Remove thousands separators.")
    text = value.strip()
    text = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
    return [item for part in text.split(",") if (item := part.strip().strip(_QUOTES))]


def pairs(value: Any) -> dict[str, Any]:
    """Return a dict from a mapping, from its Python or JSON text, or from `A=1,B=x,y`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):
            return pairs(json.loads(value))
        try:
            value = ast.literal_eval(value.strip())
        except (SyntaxError, ValueError, TypeError):
            raise UsageError("cannot read this mapping. Write it like A=1,B=2.") from None
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    # Only a separator before `NAME=` starts a pair: NCCL_IB_HCA=mlx5_0,mlx5_1 is one.
    items = re.split(r"[,;\s]\s*(?=[A-Za-z_]\w*=)", value) if isinstance(value, str) else value
    parts = [str(item).strip().partition("=") for item in split(items) if str(item).strip()]
    if not all(equals for _, equals, _ in parts):
        raise UsageError("expected NAME=VALUE pairs, such as A=1,B=2.")
    return {name.strip(): item.strip() for name, _, item in parts}


def _either(value: Any, kinds: tuple[Any, ...]) -> Any:
    if type(None) in kinds and str(value).strip().lower() in ("none", "null", ""):
        return None
    *first, last = (kind for kind in kinds if kind is not type(None))
    for kind in first:
        try:
            return convert(value, kind)
        except UsageError:
            continue
    return convert(value, last)


def _number(value: Any, kind: type) -> Any:
    text = str(value).strip().strip(_QUOTES)
    try:
        if kind is int and re.fullmatch(r"[+-]?\d+", text):
            return int(text)
        number = float(text)
    except ValueError:
        number = math.nan
    # 1.000 means one in some locales and one thousand in others.
    whole = number.is_integer() and not re.fullmatch(r"\d+\.000", text)
    if not math.isfinite(number) or (kind is int and not whole):
        example = "a whole number, such as 20" if kind is int else "a number, such as 0.5"
        raise UsageError(f"{value!r} is not {example}.")
    return kind(number)


def _guess(value: Any) -> Any:
    """With no declared type, only text that would be written back the same is converted."""
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"-?(0|[1-9]\d{0,30})(\.\d*[1-9]|\.0)?", value):
        return float(value) if "." in value else int(value)
    return {"true": True, "false": False, "none": None, "null": None}.get(value.lower(), value)


def between(low: int, high: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        number: int = convert(value, int)
        if not low <= number <= high:
            raise UsageError(f"{number} is out of range. Use {low:,} to {high:,}.")
        return number

    return check


def split_paths(value: Any) -> tuple[str, ...]:
    """Like `split`, but a path that exists stays whole, even with a comma in it."""
    whole = isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.lexists(value))
    return tuple(map(str, [value] if whole else split(value)))


def _existing(value: Any) -> tuple[str, ...]:
    patterns = tuple(map(as_pattern, split_paths(value)))
    if not patterns:  # as from a glob that matched nothing; without files, a notebook measures
        raise UsageError("the list of files is empty. Check the path, or set it to None.")
    find_files(patterns)
    return patterns


Size = Annotated[int, parse_size]
Seconds = Annotated[float, parse_seconds]
Share = Annotated[float, parse_share]
Files = Annotated[tuple[str, ...], _existing]
