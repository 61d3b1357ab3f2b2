"""An nsys export, opened read-only. Any table or column may be absent."""

import sqlite3
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rackbook.nsight.readers.trace import Ints, UnreadableError

_CHUNK = 100_000  # rows


class Database:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            header = file.read(100)
        # https://sqlite.org/fileformat.html#the_database_header
        page, pages = int.from_bytes(header[16:18], "big"), int.from_bytes(header[28:32], "big")
        self._bytes = path.stat().st_size
        if self._bytes < max(512, page * pages):
            raise UnreadableError("it is truncated. Copy or export it again")
        self._sql = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)
        self._sql.text_factory = lambda text: text.decode(errors="replace")

    def close(self) -> None:
        self._sql.close()

    @cached_property
    def tables(self) -> set[str]:
        found = self._sql.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        return {name for (name,) in found}

    def existing(self, table: str, *columns: str) -> list[str]:
        """The columns, with NULL for those that this schema lacks. Expressions are unchanged."""
        known = {row[1] for row in self._sql.execute(f"PRAGMA table_info({table})")}
        return ["NULL" if name.isidentifier() and name not in known else name for name in columns]

    def rows(
        self, table: str, *columns: str, where: str = "1", group_by: str = ""
    ) -> Iterator[Any]:
        if table not in self.tables:
            return iter(())
        wanted = ", ".join(self.existing(table, *columns))
        where += f" GROUP BY {group_by}" if group_by else ""
        # Other tools add indexes to an export, and one would change the order of the rows.
        return self._sql.execute(f"SELECT {wanted} FROM {table} NOT INDEXED WHERE {where}")

    def value(self, table: str, column: str, where: str = "1") -> Any:
        return next(self.rows(table, column, where=where), (None,))[0]

    def string(self, index: int | None) -> str:
        found = self._sql.execute("SELECT value FROM StringIds WHERE id = ?", [index]).fetchone()
        return str(found[0]) if found else ""

    def chunks(self, table: str, *columns: str, where: str = "1") -> Iterator[list[Ints]]:
        """Read integer columns in chunks, with -1 for NULL.

        SQLite joins each column into one string, which numpy parses. Fetching rows would create a
        Python object per cell, which takes five times as long.
        """
        joined = [f"group_concat(ifnull({name}, -1))" for name in self.existing(table, *columns)]
        first = self.value(table, "min(rowid)")
        while first is not None:
            part = f"rowid BETWEEN {first} AND {first + _CHUNK - 1} AND ({where})"
            texts = next(self.rows(table, *joined, where=part))
            if texts[0] is not None:
                yield [np.fromstring(text, np.int64, sep=",") for text in texts]
            first = self.value(table, "min(rowid)", f"rowid >= {first + _CHUNK}")

    def columns(self, table: str, *columns: str, where: str = "1") -> list[Ints]:
        # Allocate space for every row. Only the part that is filled uses memory.
        most = min(self.value(table, "max(rowid) + 1") or 0, self._bytes)
        whole, filled = [np.empty(most, np.int64) for _ in columns], 0
        for chunk in self.chunks(table, *columns, where=where):
            for column, part in zip(whole, chunk, strict=True):
                column[filled : filled + len(chunk[0])] = part
            filled += len(chunk[0])
        return [column[:filled] for column in whole]
