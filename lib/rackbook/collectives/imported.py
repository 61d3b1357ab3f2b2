"""nccl-tests logs as tables, with findings about the files and the runs in them."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rackbook import files
from rackbook.collectives import identify
from rackbook.collectives.conventions import COLLECTIVES
from rackbook.collectives.logs import Log, Section, parse_file
from rackbook.collectives.measurement import COLUMNS, SUMMARY, Measurement, table
from rackbook.errors import UsageError
from rackbook.progress import Progress
from rackbook.prose import listing
from rackbook.record.result import Finding, at_most
from rackbook.units import format_size

UNKNOWN = "unknown"


@dataclass
class LoggedRun:
    """A section of a log, and what we make of it."""

    log: Log
    label: str  # the shortest name that tells its file from the others
    index: int
    section: Section
    collective: str
    basis: str  # `named`, `inferred`, or for an unknown one its candidates

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(device.host for device in self.section.devices.values()))


def read_logs(paths: files.Paths) -> pd.DataFrame:
    """One row for each size and placement in nccl-tests or rccl-tests output.

    `paths` is a file, a folder, a glob or a list of them. A file that is no such log is named in
    a warning, or in a ValueError where none is one.
    """
    logs = [parse_file(path) for path in files.find(paths)]
    for finding in _file_findings(logs):
        warnings.warn(finding.text, stacklevel=2)
    return rows_of(runs_in(logs))[SUMMARY]


def import_logs(paths: files.Paths, wanted: Sequence[str] = COLLECTIVES) -> Measurement:
    found, logs = files.find(paths), []
    with Progress("reading logs") as progress:
        for done, path in enumerate(found):
            progress.update(path.name, done / len(found))
            logs.append(parse_file(path))
    findings = list(_file_findings(logs))
    runs = runs_in(logs, hint=wanted[0] if len(wanted) == 1 else None)
    if set(wanted) != set(COLLECTIVES):
        held = listing(dict.fromkeys(run.collective for run in runs))
        if not (runs := [run for run in runs if run.collective in (*wanted, UNKNOWN)]):
            raise UsageError(f"the logs hold {held}, not {listing(wanted)}. Set collectives=all.")
    rows = rows_of(runs)
    return Measurement(rows[SUMMARY], rows, findings + run_findings(runs))


def runs_in(logs: Sequence[Log], hint: str | None = None) -> list[LoggedRun]:
    folders = [str(log.path.absolute().parent) for log in logs]
    repeated = {name for name, n in Counter(log.path.name for log in logs).items() if n > 1}
    runs = []
    for log in logs:
        label = log.path.name
        if label in repeated:
            label = os.path.relpath(log.path, os.path.commonpath(folders))
        for index, section in enumerate(log.sections):
            runs.append(LoggedRun(log, label, index, section, *_identify(section, log.path, hint)))
    return runs


def _identify(section: Section, path: Path, hint: str | None) -> tuple[str, str]:
    if name := identify.named(section):
        return name, "named"
    possible = identify.candidates(section)
    for clue in (set(possible), {hint}, identify.in_file_name(path.name)):
        if len(fitting := [name for name in possible if name in clue]) == 1:
            return fitting[0], "inferred"
    return UNKNOWN, " or ".join(possible)


def _cells(run: LoggedRun) -> Iterator[dict[str, Any]]:
    section = run.section
    columns = section.columns or []
    about = {
        "source": str(run.log.path),
        "section": run.index,
        "collective": run.collective,
        "ranks": len(section.devices) or None,
        "nodes": len(run.hosts) or None,
        "complete": section.average is not None,
        "series": run.label,
        "hosts": listing(sorted(run.hosts, key=files.natural), 4),
        "group_size": identify.group_size(section),
        "gpu": listing(sorted({device.name for device in section.devices.values()})),
    }
    for row in section.rows:
        for in_place, (time, algbw, busbw, wrong) in section.halves(row).items():
            # The old `error` column is a rounding error, not a count.
            counted = "#wrong" in columns if columns else "e" not in wrong
            yield about | {
                "bytes": row.bytes,
                "in_place": in_place,
                # `-C 1` prints the host's time in this column, and not the collective's.
                "time_us": None if "cputime" in columns else float(time),
                "algbw_gb_s": float(algbw),
                "busbw_gb_s": float(busbw),
                "wrong": int(float(wrong)) if counted and wrong[0].isdigit() else None,
                "count": row.count,
                "dtype": row.dtype,
                "reduction": row.redop,
                "root": row.cells[0] if section.has_root(row) else "-1",
            }


def rows_of(runs: Sequence[LoggedRun]) -> pd.DataFrame:
    """Runs of one file that differ in nothing are the launches of one series."""
    rows = table([cells for run in runs for cells in _cells(run)])
    curve, setting = ["source", "collective"], ["dtype", "reduction", "root", "ranks", "hosts"]
    repeats = rows.groupby([*curve, *setting, "bytes", "in_place"], dropna=False)["section"]
    rows["launch"] = repeats.rank(method="dense").astype("int64") - 1
    # Two unknown runs need not be of the same collective.
    rows["run"] = (rows["launch"] + 1).where(rows["collective"] == UNKNOWN, 1)
    rows.loc[rows["collective"] == UNKNOWN, "launch"] = 0
    for name in (*setting, "run"):
        varies = rows.groupby(curve)[name].transform("nunique") > 1
        text = rows.loc[varies, name].astype("string").fillna("unknown")
        rows.loc[varies, "series"] += f", {name} " + text
    return rows[list(COLUMNS)]


def _file_findings(logs: Sequence[Log]) -> Iterator[Finding]:
    foreign = [log for log in logs if not log.sections]
    names = [f"{log.path} ({log.damage})" if log.damage else log.path for log in foreign]
    text = f"{listing(names)}: not nccl-tests or rccl-tests output."
    if len(foreign) == len(logs):
        raise UsageError(f"{text} Give the text that a binary such as all_reduce_perf prints.")
    if foreign:
        yield Finding("warning", "not-a-log", f"{text} Left out.", [log.path for log in foreign])
    for log in logs:
        if log.sections and log.damage:
            text = f"{log.path} is damaged ({log.damage}), and was read up to there. Copy it again."
            yield Finding("warning", "damaged-log", text, [log.path])


def run_findings(runs: Sequence[LoggedRun], rdma: bool = False) -> list[Finding]:
    by_file = defaultdict(list)
    for run in runs:
        by_file[run.label].append(run)
    findings = at_most(
        finding
        for label, own in by_file.items()
        for finding in (*_deaths(label, own), *_doubts(label, own, rdma))
    )
    if inferred := [run for run in runs if run.basis == "inferred" and run.section.rows]:
        guesses = listing(dict.fromkeys(f"{run.collective} in {run.label}" for run in inferred), 4)
        text = f"Where a log does not name its collective, it is inferred: {guesses}."
        labels = list(dict.fromkeys(run.label for run in inferred))
        findings.append(Finding("info", "collective-inferred", text, labels))
    return findings


def _name(run: LoggedRun) -> str:
    rows = [row for row in run.section.rows if run.section.halves(row)]
    about = [run.collective] if run.collective != UNKNOWN else []
    about += [f"after {format_size(rows[-1].bytes)}"] if rows else []
    return f"run {run.index + 1}" + (f" ({', '.join(about)})" if about else "")


def _deaths(label: str, runs: list[LoggedRun]) -> Iterator[Finding]:
    cut = [run for run in runs if run.section.average is None]
    pasted = [
        run
        for run in cut
        if run.section.rows
        and not (run.section.has_start or run.section.error or run.section.binary)
    ]
    if pasted:
        yield Finding(
            "warning",
            "partial-log",
            f"{label}: this is a table without its run's first and last lines, so it is not known "
            "whether the run finished. Give the whole log to have it judged.",
            [label],
        )
    by_cause = defaultdict(list)
    for run in cut:
        if not any(run is table for table in pasted):
            said = list(filter(None, [run.section.error, run.section.warning]))
            by_cause[" · ".join(said)].append(run)
    for cause, died in by_cause.items():
        what = listing(map(_name, died))
        why = f": {cause}." if cause else ", and the log does not say why."
        yield Finding(
            "problem",
            "run-died",
            f"{label}: {what} stopped early{why} Run it again with NCCL_DEBUG=WARN.",
            [label, *dict.fromkeys(host for run in died for host in run.hosts)],
        )


def _doubts(label: str, runs: list[LoggedRun], rdma: bool) -> Iterator[Finding]:
    measured = [run for run in runs if run.section.rows]
    if unknown := [run for run in measured if run.collective == UNKNOWN]:
        yield Finding(
            "warning",
            "collective-unknown",
            f"{label}: the collective is unknown, as the log does not name it and its table fits "
            f"{unknown[0].basis or 'none that we know'}. Say which with -p collectives=NAME.",
            [label],
        )
    for run in runs:
        section = run.section
        yield from section.transport.findings(f"{label}: ", len(run.hosts) or None, rdma=rdma)
        places = Counter((device.host, device.place) for device in section.devices.values())
        if shared := [f"GPU {place} of {host}" for (host, place), n in places.items() if n > 1]:
            text = f"{label}: ranks share {listing(shared)}, so this measures no link between GPUs."
            yield Finding("warning", "shared-gpu", f"{text} Give each rank its own.", [label])
        if section.size_limit:
            text = f"{label}: sizes over {format_size(section.size_limit)} did not fit in memory."
            yield Finding("info", "size-skipped", text, [label])
        if section.out_of_bounds and not any(cells["wrong"] for cells in _cells(run)):
            text = f"{label}: {run.collective} failed its own check of the values. Trust no figure."
            yield Finding("problem", "wrong-values", text, [label])
