"""A parser for the output of nccl-tests and rccl-tests, as real jobs write it.

Any line may have a prefix, so patterns are searched for and never anchored. NCCL and libfabric
write messages into the middle of rows, so a row is assembled from pieces.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rackbook.collectives.readers.transport import Transport
from rackbook.inputs import files

_LONGEST_LINE = 1 << 16
_DTYPE = r"u?int\d{0,2}|half|b?float\d{0,2}|double|char|(?:bf|fp)\d\d|(?:fp?8_?)?e\dm\d"
_ROW = re.compile(rf"(?<![\d.])(\d{{1,16}})\s+(\d{{1,16}})\s+({_DTYPE})(?!\w)")
_REDOP = re.compile(r"sum|prod|max|min|avg|mulsum|none")
_NUMBER = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?|-?inf|-?nan"
_CELL = re.compile(rf"-1|N/A|{_NUMBER}")
# A root or a count of wrong values, directly followed by a message. Neither has leading zeros.
_CELL_BEFORE_MESSAGE = re.compile(rf"-1|N/A|0e\+00|0|{_NUMBER}")
_ROW_FRAGMENT = re.compile(rf"\d\s+(?:{_DTYPE})|\s\d+\.\d+\s+\d+\.\d+\s")
_NCCL_HOST = re.compile(r"([\w.-]{1,255}):\d+:\d+ \[\d+\]$")
_TAG = re.compile(r"\[\d+,\d+\]<stdout>:")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")

_TITLE = re.compile(r"#\s*Collective test starting:\s*([\w./-]+)")
_START = re.compile(r"#\s*nThread\s")
_RANK = re.compile(
    r"#\s*Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+(\d+)"
    r'\s+\[([^\]]*)\]\s*([^"\\]*)'
)
_PLACEMENTS = re.compile(r"#\s+((?:out-of|in)-place.*)")
_HEADER = re.compile(r"#\s*size\s+count\s+type\s(.*)")
_REDUCED = re.compile(r"#\s*Reducing maxBytes to (\d{1,20})")
_BOUNDS = re.compile(r"#\s*Out of bounds values\s*:\s*(\d+)")
_FOOTER = re.compile(rf"#?\s*Avg bus bandwidth\s*:\s*({_NUMBER})")
_FAILURE = re.compile(r"Test (?:NCCL|CUDA|HIP|RCCL) failure|Test timeout|Invalid number of GPUs")
_CRASH = re.compile(
    r"(?:srun|slurmstepd): error|Segmentation fault|Bus error|exited on signal|CANCELLED AT"
    r"|Test failure|Caught signal|error while loading shared libraries"
)
# Slurm prints these as errors, but the job continues.
_HARMLESS = re.compile(r"going to /tmp instead|TMPDIR|pseudo-terminal|ioctl\(TIOC|error: WARNING")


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
    def is_empty(self) -> bool:
        return not self.rows and self.average is None and not self.error

    @property
    def readable_rows(self) -> list[Row]:
        return [row for row in self.rows if self.results(row)]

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
            if _CELL.fullmatch(word):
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


def parse_file(path: Path) -> Log:
    parser = Parser()
    try:
        with files.open_text(path) as text:
            parser.feed(iter(partial(text.readline, _LONGEST_LINE), ""))
    except OSError as error:
        return Log(path, parser.sections, getattr(error, "strerror", None) or str(error))
    return Log(path, parser.sections, crash=parser.crash)


class Parser:
    def __init__(self) -> None:
        self.sections: list[Section] = []
        self._latest = Section()  # added to `sections` when its first line is read
        # Concurrent runs are distinguished by the prefix of their first line.
        self._by_prefix: dict[str, Section] = {}
        self._hosts: set[str] = set()
        self.crash: str | None = None

    def feed(self, lines: Iterable[str]) -> None:
        clean_head, clean_words = "", 0  # of the last INFO message that was on its own line
        for line in lines:
            head, info, message = line.partition(" NCCL INFO ")
            if not info:
                self._read(line)
                continue
            self._latest.transport.read_line(message)
            words = len(head.split())
            # Counting the words first avoids a search on millions of lines.
            if words > clean_words + 1 and _ROW_FRAGMENT.search(head):
                self._read(self._without_host(head, clean_head))
            else:
                clean_head, clean_words = head, words

    def _without_host(self, head: str, clean_head: str) -> str:
        """Remove NCCL's trailing `host:pid:tid [gpu]`. The host name may start with digits."""
        if not (match := _NCCL_HOST.search(head[-300:])):
            return head
        head = head[: len(head) - len(match[0])] + match[1]
        for host in (*_NCCL_HOST.findall(clean_head[-300:]), *sorted(self._hosts, key=len)[::-1]):
            if head.endswith(host):
                return head.removesuffix(host)
        return head

    def _read(self, line: str) -> None:
        if "\x1b" in line:
            line = _COLOUR.sub("", line)
        if line.count("<stdout>:") > 1:  # mpirun tags each read, even in the middle of a line
            tag, _, rest = line.partition("<stdout>:")
            line = f"{tag}<stdout>:{_TAG.sub('', rest)}"
        if ("#" in line or "Avg bus" in line) and self._read_comment(line):
            return
        if match := _ROW.search(line):
            self._begin_row(line, match)
        elif match := _FAILURE.search(line):
            section = self._section(line[: match.start()])
            if section.average is not None:  # the next run failed before its first line
                section = self._begin("")
            section.error = section.error or line.strip()[:300]
        elif "NCCL WARN" in line:
            self._latest.warning = line[line.index("NCCL WARN") :].strip()[:300]
        elif _CRASH.search(line):
            self._latest.error = self._latest.error or line.strip()[:300]
            if not self.crash and not _HARMLESS.search(line):
                self.crash = line.strip()[:300]
        else:
            self._continue_row(line.split())

    def _read_comment(self, line: str) -> bool:
        if match := _TITLE.search(line):
            self._begin(line[: match.start()]).binary = match[1]
        elif match := _START.search(line):
            section = self._section(line[: match.start()])
            if section.has_start or section.columns or section.rows or section.error:
                section = self._begin(line[: match.start()])
            section.has_start = True
            self._by_prefix[line[: match.start()].strip()] = section
        elif match := _RANK.search(line):
            rank, group, host, index, bus, name = match.groups()
            device = Device(int(group or 0), host, f"{index} [{bus}]", name.strip()[:80])
            section = self._before_rows(line[: match.start()])
            section.mixed |= section.devices.setdefault(int(rank), device) is not device
            self._hosts.add(host.partition(".")[0])
        elif match := _PLACEMENTS.search(line):
            self._before_rows(line[: match.start()]).only_in_place = "out-of" not in match[1]
        elif match := _HEADER.search(line):
            section = self._before_rows(line[: match.start()])
            section.mixed |= section.columns is not None
            section.columns = match[1].split()
        elif match := _REDUCED.search(line):
            self._section(line[: match.start()]).size_limit = int(match[1])
        elif match := _BOUNDS.search(line):
            self._section(line[: match.start()]).out_of_bounds = int(match[1])
        elif (match := _FOOTER.search(line)) and self.sections:
            self._end(self._section(line[: match.start()]), float(match[1]))
        return bool(match)

    def _begin(self, prefix: str) -> Section:
        if self.sections:
            self._latest = Section()
        self.sections.append(self._latest)
        self._latest.error = None
        self._by_prefix[prefix.strip()] = self._latest
        return self._latest

    def _end(self, section: Section, average: float) -> None:
        if section.average is None:
            section.average = average
        elif self.sections[1:] and self.sections[-2].is_empty:
            section.mixed = True  # this is the footer of the run that began just before it

    def _section(self, prefix: str) -> Section:
        if not self.sections:
            self._begin(prefix)
        return self._by_prefix.get(prefix.strip(), self._latest)

    def _before_rows(self, prefix: str) -> Section:
        """Return the run of a header line. A header after rows starts a new, pasted table."""
        section = self._section(prefix)
        if section.rows and section.average is None and section.has_start and not section.devices:
            section.mixed = True  # those rows belong to another run
        if section.average is not None or (section.rows and not section.mixed):
            return self._begin(prefix)
        return section

    def _begin_row(self, line: str, match: re.Match[str]) -> None:
        prefix, words = line[: match.start()], line[match.end() :].split()
        row = Row(int(match[1]), int(match[2]), match[3])
        if words and (redop := _REDOP.match(words[0])):
            row.redop, words = redop[0], words[1:] if redop[0] == words[0] else []
        if not self.sections and not (words[3:] and all(map(_CELL.fullmatch, words[:4]))):
            return  # without a header, only a complete row identifies nccl-tests output
        section = self._section(prefix)
        if section.average is not None:
            # Rows after the footer come from a concurrent run, if one started before this run.
            section.mixed |= len(self.sections) > 1 and self.sections[-2].is_empty
            section = section if section.mixed else self._begin(prefix)
        section.rows.append(row)
        section.prefix_words = len(prefix.split())
        section.extend_row(words)

    def _continue_row(self, words: list[str]) -> None:
        skip = self._latest.prefix_words
        section = self._by_prefix.get(" ".join(words[:skip]), self._latest)
        cells = words[section.prefix_words :]
        if section.rows and cells[3:] and all(map(_CELL.fullmatch, cells[:3])):
            section.extend_row(cells)
