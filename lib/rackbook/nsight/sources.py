"""Telling captures apart by their content, and working through them a few at a time."""

import os
import shlex
import shutil
import sqlite3
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from rackbook.inputs.paths import Paths, find_files
from rackbook.notebook.progress import Progress
from rackbook.nsight import exported, kineto
from rackbook.nsight.trace import Trace, UnreadableError
from rackbook.nsight.wrapper import UNKNOWN_OPTION, export_command

T = TypeVar("T")

_REPORTS = (".nsys-rep", ".qdrep")
_MOST_THREADS = 4
_QUIET_S = 3
_COPYING_S = 2
_IN_FLIGHT_BYTES = 1 << 29  # of files being read at once
# A file is anybody's, and may hold anything in any place.
_MALFORMED = (sqlite3.Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# Parsing JSON holds Python's lock, so a second trace would only take memory.
_parsing = threading.Lock()


def choose(paths: Paths) -> list[Path]:
    """The files meant, less each report whose export is among them too."""
    found = find_files(paths)
    done = {path.with_suffix("") for path in found if is_export(path)}
    return [p for p in found if p.suffix not in _REPORTS or p.with_suffix("") not in done]


def stale(chosen: Sequence[Path]) -> dict[Path, str]:
    """The exports that may be of an earlier capture. Copying too can make one look so."""
    exports = filter(is_export, chosen)
    pairs = ((path, path.with_suffix(suffix)) for path in exports for suffix in _REPORTS)
    return {
        export: f"{export} is older than {report.name}, and may be of an earlier capture. "
        "If it is, delete it, and the report is read."
        for export, report in pairs
        if report.exists() and report.stat().st_mtime > export.stat().st_mtime + _COPYING_S
    }


def is_export(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError:
        return False


def traces(path: Path) -> list[Trace]:
    if not path.stat().st_size:
        raise UnreadableError("it is empty")
    if is_export(path):
        return exported.read(path, str(path))
    if path.suffix in _REPORTS:
        with tempfile.TemporaryDirectory(prefix="rackbook-") as folder:
            return exported.read(_export(path, Path(folder, "export.sqlite")), str(path))
    with _parsing:
        return kineto.read(path, str(path))


def _export(report: Path, target: Path) -> Path:
    by_hand = shlex.join(export_command("nsys", report, report.with_suffix(".sqlite")))
    if not (nsys := shutil.which("nsys")):
        raise UnreadableError(
            f"only nsys reads it, and none is on PATH. Where one is, run `{by_hand}`"
        )
    for sizes in (True, False):
        command = export_command(nsys, report.resolve(), target, sizes=sizes)
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if UNKNOWN_OPTION not in done.stdout + done.stderr:
            break
    if done.returncode or not target.exists():
        said = " ".join((done.stderr.strip() or done.stdout).split())[-200:]
        raise UnreadableError(
            f"nsys could not export it ({said}). If it is whole, run `{by_hand}` with an nsys "
            "as new as the one that made it"
        )
    return target


def each(paths: Sequence[Path], work: Callable[[Path], T]) -> Iterator[tuple[Path, T | str]]:
    """What `work` makes of each file, in order, or else why it could not be read.

    SQLite, zlib, numpy and nsys all work outside Python's lock, so threads are enough.
    """

    def attempt(path: Path) -> T | str:
        try:
            return work(path)
        except UnreadableError as error:
            return str(error)
        except PermissionError:
            return "you may not read it"
        except (OSError, *_MALFORMED) as error:
            return f"it is cut short or damaged ({error})"

    largest = max((path.stat().st_size for path in paths if path.exists()), default=0)
    threads = max(1, min(_MOST_THREADS, os.cpu_count() or 1, _IN_FLIGHT_BYTES // (largest + 1)))
    running: deque[Future[T | str]] = deque()
    began = time.monotonic()
    with ThreadPoolExecutor(threads) as pool, Progress("reading captures") as progress:
        for done, path in enumerate(paths):
            if time.monotonic() - began > _QUIET_S:
                progress.update(path.name, done / len(paths))
            for ahead in paths[done + len(running) : done + threads]:
                running.append(pool.submit(attempt, ahead))
            yield path, running.popleft().result()
