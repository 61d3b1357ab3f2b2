"""Recognise the format of each capture, and read several files in parallel."""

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

from rackbook.inputs.paths import Paths, as_text, find_files
from rackbook.inputs.units import format_size
from rackbook.notebook.progress import Progress
from rackbook.nsight.readers import kineto, nsys
from rackbook.nsight.readers.trace import Trace, UnreadableError
from rackbook.nsight.wrapper.export import UNKNOWN_OPTION, export_command

T = TypeVar("T")

_REPORTS = (".nsys-rep", ".qdrep")
_MAX_THREADS = 4
_PROGRESS_AFTER_S = 3
_MTIME_TOLERANCE_S = 2
_IN_FLIGHT_BYTES = 1 << 29  # of files being read at once
# A file from another tool may hold any value in any place.
_MALFORMED = (sqlite3.Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# Parsing JSON holds the GIL, so parsing two traces at once would only use more memory.
_parsing = threading.Lock()


def choose(paths: Paths) -> list[Path]:
    """The files that `paths` names, without reports whose SQLite export is also among them."""
    found = find_files(paths)
    done = {path.with_suffix("") for path in found if is_export(path)}
    return [p for p in found if p.suffix not in _REPORTS or p.with_suffix("") not in done]


def stale(chosen: Sequence[Path]) -> dict[Path, str]:
    """Warnings for exports that are older than their report. Copying can also cause this."""
    exports = filter(is_export, chosen)
    pairs = ((path, path.with_suffix(suffix)) for path in exports for suffix in _REPORTS)
    return {
        export: f"{export} is older than {report.name}, so it may be from an earlier "
        "capture. If so, delete it, and the report will be read instead."
        for export, report in pairs
        if report.exists() and report.stat().st_mtime > export.stat().st_mtime + _MTIME_TOLERANCE_S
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
        return nsys.read(path, as_text(path))
    if path.suffix in _REPORTS:
        with tempfile.TemporaryDirectory(prefix="rackbook-") as folder:
            return nsys.read(_export(path, Path(folder, "export.sqlite")), as_text(path))
    with _parsing:
        return kineto.read(path, as_text(path))


def _export(report: Path, target: Path) -> Path:
    by_hand = shlex.join(export_command("nsys", report, report.with_suffix(".sqlite")))
    if not (program := shutil.which("nsys")):
        raise UnreadableError(
            f"reading it needs nsys, which is not on PATH. On a machine with nsys, run `{by_hand}`"
        )
    for sizes in (True, False):
        command = export_command(program, report.resolve(), target, sizes=sizes)
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if UNKNOWN_OPTION not in done.stdout + done.stderr:
            break
    if done.returncode or not target.exists():
        said = " ".join((done.stderr.strip() or done.stdout).split())[-200:]
        raise UnreadableError(
            f"nsys could not export it ({said}). If the file is complete, run `{by_hand}` with "
            "an nsys at least as new as the one that captured it"
        )
    return target


def each(paths: Sequence[Path], work: Callable[[Path], T]) -> Iterator[tuple[Path, T | str]]:
    """Yield each file with the result of `work`, or with the reason why it cannot be read.

    SQLite, zlib, numpy and nsys all release the GIL, so threads are enough.
    """

    def attempt(path: Path) -> T | str:
        try:
            return work(path)
        except UnreadableError as error:
            return str(error)
        except MemoryError:
            return (
                f"there is not enough memory to read its {format_size(path.stat().st_size)}. Use a "
                "machine or a job with more memory, or profile fewer steps"
            )
        except PermissionError:
            return "you have no permission to read it"
        except (OSError, *_MALFORMED) as error:
            return f"it is truncated or damaged ({error})"

    largest = max((path.stat().st_size for path in paths if path.exists()), default=0)
    threads = max(1, min(_MAX_THREADS, os.cpu_count() or 1, _IN_FLIGHT_BYTES // (largest + 1)))
    running: deque[Future[T | str]] = deque()
    began = time.monotonic()
    with ThreadPoolExecutor(threads) as pool, Progress("reading captures") as progress:
        for done, path in enumerate(paths):
            if time.monotonic() - began > _PROGRESS_AFTER_S:
                progress.update(as_text(path.name), done / len(paths))
            for ahead in paths[done + len(running) : done + threads]:
                running.append(pool.submit(attempt, ahead))
            yield path, running.popleft().result()
