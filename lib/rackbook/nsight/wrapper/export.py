"""Export an nsys report to SQLite, and copy both files to the output folder."""

import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from rackbook.launch import processes
from rackbook.record.folder import safe_name, whole
from rackbook.record.provenance import hostname

UNKNOWN_OPTION = "unrecognised option"  # in nsys's error message


def export_command(nsys: str, report: Path, target: Path, *, sizes: bool = True) -> list[str]:
    """The export command. Message sizes need the blobs, which nsys 2024.3 cannot export."""
    options = ["--type", "sqlite", *["--include-blobs", "true"] * sizes]
    return [nsys, "export", *options, "--force-overwrite", "true", "-o", str(target), str(report)]


def log(rank: int, text: str) -> None:
    with suppress(OSError):
        print(f"rackbook profile: rank {rank} {text}", file=sys.stderr, flush=True)


def _reserve(out: Path, name: str) -> str:
    """Reserve a unique file name, even if several ranks have the same RANK and end together."""
    out.mkdir(parents=True, exist_ok=True)
    for stem in chain([name], (f"{name}.{number}" for number in count(2))):
        if not (out / f"{stem}.sqlite").exists():
            with suppress(FileExistsError):
                (out / f"{stem}.nsys-rep").touch(0o600, exist_ok=False)
                break
    return stem


def deliver(nsys: str, scratch: Path, out: Path, rank: int, by_steps: bool) -> None:
    """Copy the report to `out`, and then its export. Files of an earlier job are kept."""
    report, export = scratch / "rank.nsys-rep", scratch / "rank.sqlite"
    if not report.exists():
        hint = "Check that the loop uses mark_steps and reaches these steps." if by_steps else ""
        said = processes.last_line(scratch / "nsys.log")
        log(
            rank, f"has no capture: the job ended too early, or nsys failed. {hint or said}".strip()
        )
        return
    stem = _reserve(out, f"rank{rank:04}-{safe_name(hostname())}")

    def copy(source: Path) -> Path:
        with whole(target := out / f"{stem}{source.suffix}") as temporary:
            temporary.touch(0o600)  # it contains the job's environment
            shutil.copyfile(source, temporary)
        return target

    kept = copy(report)
    quiet = subprocess.DEVNULL
    exporting = export_command(nsys, report, export)
    if subprocess.run(exporting, stdin=quiet, stdout=quiet, stderr=quiet).returncode:
        by_hand = shlex.join(export_command("nsys", kept, kept.with_suffix(".sqlite")))
        log(rank, f"wrote {kept}, but could not export it. With a newer nsys, run: {by_hand}")
    else:
        log(rank, f"wrote {copy(export)}")
