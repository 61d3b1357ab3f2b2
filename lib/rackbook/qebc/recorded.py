"""Ids that the user recorded: CSV, or an .npz file with an array for each table."""

import re
import zipfile
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rackbook import files
from rackbook.errors import UsageError
from rackbook.prose import listing, squash
from rackbook.qebc.tables import csv_rows

MAX_IDS = 200_000_000
_HINT = "Give it the columns table and id, or a column for each table."


def read_ids(path: Path, names: Sequence[str]) -> list[Any]:
    """For each table, its ids in the order recorded, as unsigned 64-bit integers."""
    import numpy as np

    found: dict[str, Any] = {name: array("Q") for name in names}
    if zipfile.is_zipfile(path):
        found |= _arrays(path, names)
    else:
        for count, (name, value) in enumerate(_cells(path, names)):
            found[name].append(value)
            if count >= MAX_IDS:
                raise UsageError(f"{path} has over {MAX_IDS:,} ids, which is the limit.")
    if absent := [name for name in names if not len(found[name])]:
        raise UsageError(f"{path} has no ids for {listing(absent)}. It needs some for each table.")
    return [np.asarray(found[name], np.uint64) for name in names]


def check_beginning(path: Path, names: Sequence[str]) -> None:
    """Raise what can be seen at a glance, since reading a whole recording takes a while."""
    if not zipfile.is_zipfile(path):
        list(islice(_cells(path, names), 1_000))


def _arrays(path: Path, names: Sequence[str]) -> dict[str, Any]:
    import numpy as np

    try:
        with zipfile.ZipFile(path) as packed:
            if sum(member.file_size for member in packed.infolist()) > 8 * MAX_IDS:
                raise ValueError(f"it is over the limit of {MAX_IDS:,} 64-bit ids")
        with np.load(path) as arrays:
            found = {name: np.ravel(arrays[name]) for name in names if name in arrays}
    except (*files.READ_ERRORS, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path} as .npz: {error}.") from None
    for name, ids in found.items():
        if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0):
            raise UsageError(f"{path}: the ids of {name} must be integers, from 0 up.")
    return found


def _cells(path: Path, names: Sequence[str]) -> Iterator[tuple[str, int]]:
    known = {name.casefold(): name for name in names} | {name: name for name in names}

    def table(cell: str) -> str | None:
        return known.get(cell) or known.get(cell.casefold())

    def is_long(header: list[str]) -> bool:
        return {"table", "id"} <= set(map(squash, header))

    try:
        with files.open_text(path) as file:
            rows = csv_rows(file, lambda it: is_long(it) or {*names} <= {*map(table, it)}, path)
            _, header = next(rows, (0, []))
            if not header:
                raise UsageError(f"{path} has no header. {_HINT} The tables are {listing(names)}.")
            long = is_long(header)
            columns = list(map(squash if long else table, header))
            for number, cells in rows:
                row = dict(zip(columns, cells, strict=False))
                pairs = [(table(row.get("table", "")), row.get("id", ""))] if long else row.items()
                for name, cell in pairs:
                    # Only brackets make a list: 12,345 could be one id or two.
                    words = re.findall(r"[^\s,\[\]]+", cell) if cell[:1] == "[" else [cell]
                    if name and cell:
                        yield from ((name, _id(word, path, number)) for word in words)
    except files.READ_ERRORS as error:
        raise UsageError(f"cannot read {path}: {error}.") from None


def _id(word: str, path: Path, line: int) -> int:
    digits = word.removesuffix(".0")  # pandas writes a column with gaps as floats
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 20 and int(digits) < 1 << 64):
        raise UsageError(
            f"{path}, line {line}: {word[:40]!r} is not an id. Write one in digits, such as 1700, "
            "or several as [3 1700]."
        )
    return int(digits)
