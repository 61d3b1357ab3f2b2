"""Reading document lengths and block masks from text, CSV, JSON or .npy files."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rackbook.context_parallel.planning.limits import MAX_CELLS, MAX_CHARACTERS, MAX_DOCUMENTS
from rackbook.context_parallel.planning.masks import Ints, Mask, as_lengths
from rackbook.errors import UsageError
from rackbook.inputs import files, sheets
from rackbook.prose import listing, squash

_LENGTH_NAME = re.compile(
    r"(doc|document|seq|sequence|token)?(len|length)s?|(n|num)?tokens|tokencount"
)
_COMMENT = re.compile(r"(#(?![A-Z/]{3})|//).*")  # but not a spreadsheet's #N/A or #DIV/0!
_PLAIN = re.compile(r"0|[1-9]\d{0,14}")
_GROUPED = re.compile(r"\d{1,3}([,. ]\d{3})+")
_CAPTION = re.compile(r" *(doc|document|seq|sequence|token) lengths\W*", re.I)
_WORD = re.compile(r'[^\s,;"]+')

Line = tuple[int, str]


def read_lengths(path: Path) -> list[Ints]:
    """Read the document lengths of each batch. Each row is a batch, and so is a single column."""
    with files.reading(path):
        found = _length_in(_read(path, _parse_lengths, MAX_DOCUMENTS))
        if isinstance(found, np.ndarray):
            return list(map(_batch, np.atleast_2d(found.squeeze())))
        records = found if isinstance(found, list) else [found]
        items = list(map(_length_in, records))
        if not items or isinstance(items[0], list):
            return list(map(_batch, items or [items]))
        batches = defaultdict(list)
        for record, length in zip(records, items, strict=True):
            batches[str(record.get("batch")) if isinstance(record, dict) else ""].append(length)
        return list(map(_batch, batches.values()))


def read_mask(path: Path, block: int) -> Mask:
    """Read a matrix of 0 and 1, with one row per query block."""
    with files.reading(path):
        matrix = _read(path, lambda text: list(map(_row, _lines(text))), MAX_CELLS)
        return Mask.from_blocks(matrix, block)


def _read(path: Path, parse: Callable[[str], Any], max_values: int) -> Any:
    if path.suffix.lower() == ".npy":
        try:
            array = np.lib.format.open_memmap(path, "r")
        except ValueError:
            raise UsageError("it is not a complete numeric array. Write it with np.save.") from None
        if array.size > max_values:
            raise UsageError(f"it exceeds the limit of {max_values:,} values. Save fewer values.")
        return array
    text = files.read_typed(path, MAX_CHARACTERS)
    if "\0" in text:
        raise UsageError("it is not text. Save it as text, CSV, JSON or .npy.")
    lines = [line for line in text.split("\n") if line.strip() and not _COMMENT.match(line)]
    if not lines or not lines[0].lstrip().startswith(("[", "{")):
        return parse(text)
    with suppress(ValueError, RecursionError):
        if len(lines) > 1:
            return list(map(json.loads, lines))  # JSON Lines
    try:
        return json.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it starts like JSON, but is not valid JSON: {error}.") from None


def _parse_lengths(text: str) -> list[list[int]]:
    table = sheets.rows(io.StringIO(text), _is_header)
    if header := next(table, None):
        return _from_table([squash(name) for name in header[1]], table)
    lines = _lines(text)
    titled = bool(lines) and _is_title(lines[0])
    lines = lines[titled:]
    grouped = [line for _, line in lines if _GROUPED.fullmatch(line)]
    plain = [line for _, line in lines if line.isdigit()]
    if grouped and len(lines) > 1 and len(grouped) + len(plain) == len(lines):
        raise UsageError(
            f"{grouped[0]!r} could be one length or several. Remove thousands separators, or "
            "put each batch in [brackets]."
        )
    rows = list(map(_row, lines))
    if all(len(row) == 1 for row in rows):
        return [[length for (length,) in rows]]
    if titled or _is_numbered(rows) or _has_commented_header(text, rows):
        raise UsageError(
            "it looks like a table. Add a header without a #, such as `batch,length`, or put "
            "each batch in [brackets]."
        )
    return rows


def _is_header(cells: list[str]) -> bool:
    named = [cell for cell in cells if _LENGTH_NAME.fullmatch(squash(cell))]
    return len(named) == 1 and len(cells) > 1 and not re.match(r"#\s*\w", cells[0])


def _is_title(line: Line) -> bool:
    """Whether the first line is the header of a single column, which may have any name."""
    number, text = line
    if not re.match(r"[^\W\d]", text) or squash(text) in ("na", "nan", "inf"):
        return False
    if re.search(r"[,;\t|]|batch", text, re.IGNORECASE):
        raise UsageError(f"line {number} is {text[:60]!r}. Name the column of lengths `length`.")
    return True


def _is_numbered(rows: list[list[int]]) -> bool:
    """Whether the first column numbers the rows or their batches, like a pandas index."""
    steps = {below[0] - above[0] for above, below in pairwise(rows)}
    return len(rows) > 1 and rows[0][0] <= 1 and steps <= {0, 1}


def _has_commented_header(text: str, rows: list[list[int]]) -> bool:
    """Whether a comment names each column, including a length, as np.savetxt's header does."""
    lines = (line[1:] for line in text.split("\n")[:100] if line[:1] == "#")
    comments = (_WORD.findall(line) for line in lines if not _CAPTION.fullmatch(line))
    widths = {len(row) for row in rows}
    return len(rows) > 1 and any(widths == {len(it)} and _is_header(it) for it in comments)


def _refuse_histogram(names: Iterable[str]) -> None:
    if {"count", "freq", "frequency"}.intersection(names):
        raise UsageError("it looks like a histogram. List the length of each document, in order.")


def _from_table(names: list[str], rows: Iterable[sheets.Row]) -> list[list[int]]:
    """Read the column of lengths, grouped by the `batch` column if there is one."""
    _refuse_histogram(names)
    column = next(at for at, name in enumerate(names) if _LENGTH_NAME.fullmatch(name))
    batches, total = defaultdict(list), 0
    for number, cells in rows:
        cells += [""] * (len(names) - len(cells))
        batch = _number(cells[names.index("batch")], number) if "batch" in names else 0
        length = _number(cells[column], number)
        if length >= total or squash(cells[0]) != "sum":  # "sum" may also name a task
            sheets.refuse_total(cells[0])
        batches[batch].append(length)
        total += length
    return list(batches.values())


def _length_in(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    keys = [key for key in record if _LENGTH_NAME.fullmatch(squash(key))]
    if len(keys) != 1 or squash(keys[0]) == "tokens":  # in JSON, that key holds token ids
        raise UsageError(f"it has the keys {listing(record)}. Name the key with lengths `length`.")
    if not isinstance(record[keys[0]], list):
        _refuse_histogram(map(squash, record))
    return record[keys[0]]


def _lines(text: str) -> list[Line]:
    lines = (line.strip(' \t,;"') for line in _COMMENT.sub("", text).split("\n"))
    return [(number, line) for number, line in enumerate(lines, start=1) if _WORD.search(line)]


def _row(line: Line) -> list[int]:
    number, text = line
    return [_number(word, number) for word in _WORD.findall(text)]


def _number(word: str, line: int) -> int:
    if _PLAIN.fullmatch(word):
        return int(word)
    # Refuse 096, which follows a thousands separator, and 4K, which could be 4,000 or 4,096.
    if re.fullmatch(r"\+?(?!0\d)\d[^kKmM]*", word):
        with suppress(UsageError):
            return sheets.count(word)
    raise UsageError(f"line {line} has {word[:30]!r}. Write a whole number, such as 4096.")


def _batch(values: Any) -> Ints:
    lengths = as_lengths(values)
    steps = np.diff(lengths)
    if values[0] == 0 and len(steps) and steps[0] > 0 and (steps >= 0).all():
        raise UsageError("the values rise from 0, like cu_seqlens. Give their differences instead.")
    return lengths
