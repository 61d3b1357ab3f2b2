"""Users' files of document lengths and of block masks: text, CSV, JSON or .npy."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from rackbook import files
from rackbook.context_parallel.limits import MAX_CELLS, MAX_CHARACTERS
from rackbook.errors import UsageError
from rackbook.prose import listing, squash

_LENGTH_COLUMN = re.compile(r"(doc|document|seq|sequence|token)?(len|length)s?|(n|num)?tokens")
_WHOLE = re.compile(r"\+?(0|[1-9]\d{0,14})(\.00?)?|\d(\.\d+)?[eE]\+[01]?\d")
_COMMENT = re.compile(r"#(?![A-Z/]{3}).*")  # but not a spreadsheet's #N/A or #DIV/0!
_GROUPED = re.compile(r"\d{1,3}([,. ]\d{3})+")
_SPACES = str.maketrans("\xa0\u202f\u2009", "   ", "\u200b\ufeff\x1a")

Line = tuple[int, str]


def read_lengths(path: Path) -> list[list[int]]:
    """The document lengths of each batch: a row is a batch, and so is a lone column."""
    with _naming(path):
        batches = _read(path, _parse_lengths)
        batches = batches.tolist() if hasattr(batches, "tolist") else batches
        if isinstance(batches, dict):
            batches = _length_in(batches)
        if not isinstance(batches, list):
            batches = [batches]
        batches = [_length_in(item) if isinstance(item, dict) else item for item in batches]
        if not batches or not all(isinstance(batch, list) for batch in batches):
            batches = [batches]
        return [_checked(batch) for batch in batches]


def read_blocks(path: Path) -> Any:
    """A matrix of 0 and 1, with a row for each query block."""
    with _naming(path):
        return _read(path, lambda lines: [_row(line) for line in lines])


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (*files.READ_ERRORS, ValueError, RecursionError, csv.Error) as error:
        raise UsageError(f"cannot read {path}: {error}. Save it as text, JSON or .npy.") from None


def _read(path: Path, parse: Callable[[list[Line]], Any]) -> Any:
    if path.suffix.lower() == ".npy":
        import numpy as np

        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.size > MAX_CELLS:
            raise UsageError(f"it has over {MAX_CELLS:,} numbers, which is the limit.")
        return array
    with files.open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1).translate(_SPACES)
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"it has over {MAX_CHARACTERS:,} characters, which is the limit.")
    text = _COMMENT.sub("", text)
    lines = [line for line in enumerate(text.split("\n"), start=1) if line[1].strip(' \t,;"')]
    if not text.lstrip().startswith(("[", "{")):
        return parse(lines)
    try:
        return json.loads(text)
    except ValueError as error:
        with suppress(ValueError):
            return [json.loads(line) for _, line in lines]  # JSON Lines
        raise UsageError(f"it begins like JSON, and is not: {error}.") from None


def _parse_lengths(lines: list[Line]) -> list[list[int]]:
    if lines and re.match(r"\W*[^\W\d]", lines[0][1]):
        return _from_table(lines)
    bare = [line.strip(' \t,;"') for _, line in lines]
    grouped = [text for text in bare if _GROUPED.fullmatch(text)]
    if len(bare) > 1 and grouped and all(_GROUPED.fullmatch(t) or t.isdigit() for t in bare):
        raise UsageError(
            f"{grouped[0]!r} could be one length or several. Leave out thousands marks, or put "
            "each batch in [brackets]."
        )
    rows = [_row(line) for line in lines]
    return [[length for (length,) in rows]] if all(len(row) == 1 for row in rows) else rows


def _from_table(lines: list[Line]) -> list[list[int]]:
    """Under a header, the lengths are one column, which a `batch` column may group."""
    delimiter = max(",;\t", key=lines[0][1].count)
    header, *rows = csv.reader((line for _, line in lines), delimiter=delimiter)
    names = [squash(name) for name in header]
    found = [at for at, name in enumerate(names) if _LENGTH_COLUMN.fullmatch(name)]
    if len(found) != 1 and (len(names) > 1 or names[0] in ("batch", "na", "nan", "div0")):
        raise UsageError(
            f"line {lines[0][0]} is a header with {listing(repr(name[:30]) for name in header)}. "
            "Call the one column of lengths `length`."
        )
    batches: dict[int, list[int]] = {}
    for (number, _), cells in zip(lines[1:], rows, strict=False):
        if any(cells[len(names) :]) or len(cells) < len(names):
            raise UsageError(f"line {number} does not have the header's {len(names)} columns.")
        batch = _number(cells[names.index("batch")], number) if "batch" in names else 0
        batches.setdefault(batch, []).append(_number(cells[found[0] if found else 0], number))
    return list(batches.values())


def _length_in(record: dict[str, Any]) -> Any:
    keys = [key for key in record if _LENGTH_COLUMN.fullmatch(squash(key))]
    if len(keys) != 1 or squash(keys[0]) == "tokens":  # there, it usually holds the tokens' ids
        raise UsageError(f"it has the keys {listing(record)}. Call the one with lengths `length`.")
    return record[keys[0]]


def _row(line: Line) -> list[int]:
    number, text = line
    return [_number(word, number) for word in re.findall(r'[^\s,;"]+', text)]


def _number(word: str, line: int) -> int:
    if not _WHOLE.fullmatch(word.strip()) or not float(word).is_integer():
        raise UsageError(f"line {line} has {word[:30]!r}. Write a whole number, such as 4096.")
    return int(float(word))


def _checked(lengths: list[Any]) -> list[int]:
    for length in lengths:
        if type(length) not in (int, float) or length < 0 or length % 1:
            raise UsageError(f"{str(length)[:30]!r} is not a length. Write it like 4096.")
    if not any(lengths):
        raise UsageError("a batch has no tokens. Write its documents' lengths, such as 4096 300.")
    if lengths[2:] and not lengths[0] and all(a < b for a, b in pairwise(lengths)):
        raise UsageError("these rise from 0, like cu_seqlens. Give their differences, the lengths.")
    return [int(length) for length in lengths if length]
