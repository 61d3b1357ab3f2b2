"""A log of nccl-tests and its runs, as they were printed."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rackbook.collectives.readers.transport import Transport

NUMBER = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?|-?inf|-?nan"
CELL = re.compile(rf"-1|N/A|{NUMBER}")
# A root or a count of wrong values, directly followed by a message. Neither has leading zeros.
_CELL_BEFORE_MESSAGE = re.compile(rf"-1|N/A|0e\+00|0|{NUMBER}")


@dataclass
class Row:
    bytes: int
    count: int
    dtype: str
    redop: str = ""
    cells: list[str] = field(default_factory=list)  # the root, if any, and then the numbers


@dataclass(frozen=True)
class Device:
    group: int
    host: str
    address: str  # index and PCI bus id
    name: str


@dataclass
class Section:
    """One run of one binary."""

    binary: str | None = None
    has_start: bool = False
    devices: dict[int, Device] = field(default_factory=dict)
    columns: list[str] | None = None  # the column names after `type`
    only_in_place: bool = False
    rows: list[Row] = field(default_factory=list)
    size_limit: int | None = None  # set if the largest size was reduced to fit in memory
    mixed: bool = False  # the lines of several concurrent runs are interleaved
    out_of_bounds: int = 0
    average: float | None = None  # the average bus bandwidth in the footer
    too_slow: bool = False  # the footer says that the average is below NCCL_TESTS_MIN_BW
    saw_end: bool = False  # one of its last lines is there, even if the average is not readable
    error: str | None = None
    warning: str | None = None  # the last NCCL WARN line
    transport: Transport = field(default_factory=Transport)
    prefix_words: int = 0  # on the line that began the last row

    @property
    def width(self) -> int:
        """The number of cells per placement: 4, or more with per-iteration statistics."""
        times = [at for at, name in enumerate(self.columns or []) if name.endswith("time")]
        return times[1] - times[0] if times[1:] else 4

    @property
    def is_open(self) -> bool:
        """Whether the run started, and has neither ended nor failed."""
        return bool(self.has_start or self.binary) and self.average is None and not self.error

    @property
    def readable_rows(self) -> list[Row]:
        return [row for row in self.rows if self.results(row)]

    @property
    def has_results(self) -> bool:
        return any(map(self.results, self.rows))

    def has_root(self, row: Row) -> bool:
        if self.columns is None:
            return row.cells[:1] == ["-1"] or len(row.cells) % 4 == 1
        return "root" in self.columns

    def results(self, row: Row) -> dict[bool, list[str]]:
        """Map `in_place` to the time, algbw, busbw and errors, if all four were printed."""
        cells = row.cells[self.has_root(row) :]
        parts = [cells[:4], cells[self.width : self.width + 4]]
        placements = [True] if self.only_in_place else [False, True]
        return {
            in_place: part
            for in_place, part in zip(placements, parts, strict=False)
            if len(part) == 4 and not {"N/A", "-1"} & set(part[:3])
        }

    def extend_row(self, words: list[str]) -> None:
        """Append the cells at the start of `words` to the last row."""
        row, root = self.rows[-1], "root" in (self.columns or [])
        for word in (word.removesuffix("*") for word in words):  # old versions mark large errors
            if CELL.fullmatch(word):
                row.cells.append(word)
                continue
            at = len(row.cells) - root
            # Messages can appear only after the root and after the last cell of a placement.
            is_boundary = at < 0 or at % self.width == self.width - 1
            if is_boundary and (match := _CELL_BEFORE_MESSAGE.match(word)):
                row.cells.append(match[0])
            return


@dataclass
class Log:
    path: Path
    sections: list[Section]
    damage: str | None = None  # why the file could not be read to its end
    crash: str | None = None  # the first line that reports a crash
