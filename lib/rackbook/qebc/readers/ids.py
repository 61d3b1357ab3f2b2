"""Reading recorded ids from a CSV file, or from an .npz file with one array per table."""

import re
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rackbook.errors import UsageError
from rackbook.inputs import files, sheets
from rackbook.inputs.units import format_size
from rackbook.prose import listing, squash

MAX_TEXT = 256 << 20  # CSV is parsed at only a few MB/s
MAX_ARRAYS = 2 << 30


def check_ids(path: Path, names: Sequence[str]) -> None:
    """Check only the file's size and its first ids, because reading all of it can take minutes."""
    with files.reading(path):
        if zipfile.is_zipfile(path):
            with _archive(path) as arrays:
                size = sum(member.file_size for member in arrays.zip.infolist())
                _limit(size, MAX_ARRAYS, "Save a shorter recording.")
                _refuse_missing(name for name in names if name not in arrays.files)
        else:
            with files.open_text(path) as file:
                _limit(len(file.read(MAX_TEXT + 1)), MAX_TEXT, "Shorten it, or save it as .npz.")
            list(islice(_cells(path, names), 1_000))


def read_ids(path: Path, names: Sequence[str]) -> list[Any]:
    """Return the ids of each table in their recorded order, as unsigned 64-bit integers."""
    check_ids(path, names)
    with files.reading(path):
        found: dict[str, Any] = {name: array("Q") for name in names}
        if zipfile.is_zipfile(path):
            with _archive(path) as arrays:
                found = {name: np.ravel(arrays[name]) for name in names}
            for name, ids in found.items():
                if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0):
                    raise UsageError(f"the ids of {name} must be non-negative integers.")
        else:
            for name, value in _cells(path, names):
                found[name].append(value)
        _refuse_missing(name for name in names if not len(found[name]))
    return [np.asarray(found[name], np.uint64) for name in names]


def _limit(size: int, most: int, remedy: str) -> None:
    if size > most:
        raise UsageError(f"its content is over the limit of {format_size(most)}. {remedy}")


def _refuse_missing(names: Iterable[str]) -> None:
    if missing := listing(names):
        raise UsageError(f"it has no ids for {missing}. It needs ids for every table, by name.")


@contextmanager
def _archive(path: Path) -> Iterator[Any]:
    try:
        with np.load(path) as arrays:
            yield arrays
    except UsageError:
        raise
    except (ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"it cannot be read as .npz: {error}. Save it with numpy.savez.") from None


def _cells(path: Path, names: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yield (table, id) pairs. The CSV file has either one row per id or one column per table."""
    known = {name.casefold(): name for name in names} | {name: name for name in names}

    def table(cell: str) -> str | None:
        return known.get(cell) or known.get(cell.casefold())

    def is_long(header: list[str]) -> bool:
        return {"table", "id"} <= set(map(squash, header))

    with files.open_text(path) as file:
        rows = sheets.rows(file, lambda it: is_long(it) or {*names} <= {*map(table, it)})
        _, header = next(rows, (0, []))
        if not header:
            raise UsageError(
                "it has no header. Give it the columns table and id, or a column for each of "
                f"{listing(names)}."
            )
        long = is_long(header)
        columns = list(map(squash if long else table, header))
        for number, cells in rows:
            row = dict(zip(columns, cells, strict=False))
            if long and row.get("id") and not row.get("table"):  # as from merged spreadsheet cells
                raise UsageError(f"line {number} has an id but no table. Fill in every row.")
            pairs = [(table(row.get("table", "")), row.get("id", ""))] if long else row.items()
            for name, cell in pairs:
                if name and cell:
                    # Only brackets make a list: 12,345 could be one id or two.
                    words = re.findall(r"[^\s,\[\]]+", cell) if cell[0] == "[" else [cell]
                    yield from ((name, _id(word, number)) for word in words)


def _id(word: str, line: int) -> int:
    digits = word.removesuffix(".0")  # pandas writes a column with gaps as floats
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 20 and int(digits) < 1 << 64):
        raise UsageError(
            f"line {line}: {word[:40]!r} is not an id. Write one in digits, such as 1700, "
            "or several as [3 1700]."
        )
    return int(digits)
