"""A parser for the output of nccl-tests and rccl-tests, as real jobs write it.

Any line may have a prefix, so patterns are searched for and never anchored. NCCL and libfabric
write messages into the middle of rows, so a row is assembled from pieces.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from rackbook.collectives.readers import json_output
from rackbook.collectives.readers.lines import LONGEST_LINE, lines_of
from rackbook.collectives.readers.sections import CELL, NUMBER, Device, Log, Row, Section
from rackbook.collectives.readers.transport import is_relevant
from rackbook.inputs import files

_DTYPE = r"u?int\d{0,2}|half|b?float\d{0,2}|double|char|(?:bf|fp)\d\d|(?:fp?8_?)?e\dm\d"
_ROW = re.compile(rf"(?<![\d.])(\d{{1,16}})\s+(\d{{1,16}})\s+({_DTYPE})(?!\w)")
_REDOP = re.compile(r"sum|prod|max|min|avg|mulsum|none")
_ROW_FRAGMENT = re.compile(rf"\d\s+(?:{_DTYPE})|\s\d+\.\d+\s+\d+\.\d+\s")
_NCCL_HOST = re.compile(r"([\w.-]{1,255}):\d+:\d+ \[\d+\]$")
_SENDER = re.compile(r"(?<![\w.-])([\w.-]{1,255}):\d+:\d+ \[\d+\]")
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
_FOOTER = re.compile(rf"#?\s*Avg bus bandwidth\s*:\s*({NUMBER})\s*(FAILED)?")
_END = re.compile(r"(Out of bounds values|Avg bus bandwidth|Collective test concluded)\s*:")
_FAILURE = re.compile(r"Test (?:NCCL|CUDA|HIP|RCCL) failure|Test timeout|Invalid number of GPUs")
_CRASH = re.compile(
    r"(?:srun|slurmstepd): error|Segmentation fault|Bus error|exited on signal|CANCELLED AT"
    r"|Test failure|Caught signal|error while loading shared libraries"
)
# Slurm prints these as errors, but the job continues.
_HARMLESS = re.compile(r"going to /tmp instead|TMPDIR|pseudo-terminal|ioctl\(TIOC|error: WARNING")


def parse_file(path: Path) -> Log:
    parser = Parser()
    try:
        with files.open_text(path) as text:
            head = text.read(4096) + text.readline(LONGEST_LINE)
            if json_output.is_json_output(head) and "# nThread" not in head:
                return json_output.parse_json(path, head + text.read(json_output.MAX_CHARACTERS))
            parser.feed(lines_of(text, head))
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
            if is_relevant(message):
                self._read_message(head, message)
            words = len(head.split())
            # Counting the words first avoids a search on millions of lines.
            if words > clean_words + 1 and _ROW_FRAGMENT.search(head):
                self._read(self._without_host(head, clean_head))
            else:
                clean_head, clean_words = head, words

    def _read_message(self, head: str, message: str) -> None:
        """Pass one of NCCL's messages to its host, whose name may follow the cell of a row."""
        name = "".join(_SENDER.findall(head[-400:])[-1:])
        if name not in self._hosts and re.match(r"[-\d.]|N/A", name):
            name = max(filter(name.endswith, self._hosts), key=len, default=name)
        self._latest.transport.hosts[name or "an unnamed host"].read(message)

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
        if "#" in line or "Avg bus" in line:
            is_comment = self._read_comment(line)
            if self.sections and _END.search(line):
                self._section(line.partition("#")[0]).saw_end = True
            if is_comment:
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
            self._read_message(*line.split("NCCL WARN", 1))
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
            self._end(self._section(line[: match.start()]), float(match[1]), bool(match[2]))
        return bool(match)

    def _begin(self, prefix: str) -> Section:
        if self.sections:
            self._latest = Section()
        self.sections.append(self._latest)
        self._latest.error = None
        self._by_prefix[prefix.strip()] = self._latest
        return self._latest

    def _end(self, section: Section, average: float, too_slow: bool) -> None:
        # Concurrent copies print their lines in any order, but each prints one start and one
        # footer. A footer without a start of its own belongs to an earlier run that is still open.
        if section.average is not None or not (section.has_start or section.binary):
            opened = [at for at, run in enumerate(self.sections) if run.is_open]
            for run in self.sections[opened[-1] :] if opened else ():
                run.mixed = True
        if section.average is None:
            section.average, section.too_slow = average, too_slow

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
        if not self.sections and not (words[3:] and all(map(CELL.fullmatch, words[:4]))):
            return  # without a header, only a complete row identifies nccl-tests output
        section = self._section(prefix)
        if section.average is not None:
            section = section if section.mixed else self._begin(prefix)
        section.rows.append(row)
        section.prefix_words = len(prefix.split())
        section.extend_row(words)

    def _continue_row(self, words: list[str]) -> None:
        skip = self._latest.prefix_words
        section = self._by_prefix.get(" ".join(words[:skip]), self._latest)
        cells = words[section.prefix_words :]
        if section.rows and cells[3:] and all(map(CELL.fullmatch, cells[:3])):
            section.extend_row(cells)
