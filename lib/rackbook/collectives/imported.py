"""nccl-tests logs as tables, with findings about the files and the runs in them."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pandas as pd

from rackbook.collectives import identify
from rackbook.collectives.identify import UNKNOWN, LoggedRun, runs_in
from rackbook.collectives.log_findings import run_findings
from rackbook.collectives.logs import Log, parse_file
from rackbook.collectives.measurement import COLUMNS, SUMMARY, Measurement, table
from rackbook.errors import UsageError
from rackbook.inputs.nccl_conventions import COLLECTIVES
from rackbook.inputs.paths import Paths, find_files, natural
from rackbook.notebook.progress import Progress
from rackbook.prose import listing
from rackbook.record.findings import Finding

_APART = 0.7


def read_logs(paths: Paths) -> pd.DataFrame:
    """One row for each size and placement in nccl-tests or rccl-tests output.

    `paths` is a file, a folder, a glob or a list of them. A file that is no such log is named in
    a warning, or in a ValueError where none is one.
    """
    logs = [parse_file(path) for path in find_files(paths)]
    for finding in _file_findings(logs):
        warnings.warn(finding.text, stacklevel=2)
    return rows_of(runs_in(logs))[SUMMARY]


def read_runs(paths: Paths) -> pd.DataFrame:
    """One row for each run in such output, even if it died at once, and for each file with none.

    `busbw_gb_s` maps each size to its mean over the placements, and `average_gb_s` is the footer.
    """
    logs = _parse(paths)
    rows = [
        {
            "source": str(run.log.path),
            "section": run.index,
            "collective": run.collective,
            "hosts": run.hosts,
            "ranks": len(section.devices) or None,
            "gpu": listing(sorted({device.name for device in section.devices.values()})),
            "busbw_gb_s": {
                row.bytes: fmean(float(half[2]) for half in halves.values())
                for row in section.rows
                if (halves := section.halves(row))
            },
            "average_gb_s": section.average,
            "wrong": bool(section.out_of_bounds or any(row["wrong"] for row in _cells(run))),
            "complete": section.average is not None,
            "error": section.error or section.warning or "",
        }
        for run in runs_in(logs)
        for section in [run.section]
    ]
    nothing: dict[str, Any] = {
        "section": None,
        "collective": UNKNOWN,
        "hosts": [],
        "ranks": None,
        "gpu": "",
    }
    nothing |= {"busbw_gb_s": {}, "average_gb_s": None, "wrong": False, "complete": False}
    bare = (log for log in logs if not log.sections)
    rows += [{"source": str(log.path), **nothing, "error": log.crash or ""} for log in bare]
    return pd.DataFrame(rows).astype({"section": "Int64", "ranks": "Int64"})


def _parse(paths: Paths) -> list[Log]:
    found, logs = find_files(paths), []
    with Progress("reading logs") as progress:
        for done, path in enumerate(found):
            progress.update(path.name, done / len(found))
            logs.append(parse_file(path))
    # Where job.out has a run that was cut short, the death in job.err is no second one.
    cut = (log.path for log in logs if any(run.average is None for run in log.sections))
    told = {path.with_suffix(suffix) for path in cut for suffix in (".err", ".stderr")}
    return [replace(log, crash=None) if log.path in told else log for log in logs]


def import_logs(paths: Paths, wanted: Sequence[str] = COLLECTIVES) -> Measurement:
    logs = _parse(paths)
    findings = list(_file_findings(logs))
    runs = runs_in(logs, hint=wanted[0] if len(wanted) == 1 else None)
    if set(wanted) != set(COLLECTIVES):
        held = listing(dict.fromkeys(run.collective for run in runs))
        if not (runs := [run for run in runs if run.collective in (*wanted, UNKNOWN)]):
            raise UsageError(f"the logs hold {held}, not {listing(wanted)}. Set collectives=all.")
    # Nobody can say which copy printed which of a mixed run's rows, so they make no curve.
    rows = rows_of([run for run in runs if not run.section.mixed])
    return Measurement(rows_of(runs)[SUMMARY], rows, findings + run_findings(runs))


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
        "hosts": listing(sorted(run.hosts, key=natural), 4),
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
                "time_us": None if "cputime" in columns else _time_us(row.bytes, time, algbw),
                "algbw_gb_s": float(algbw),
                "busbw_gb_s": float(busbw),
                "wrong": int(float(wrong)) if counted and wrong[0].isdigit() else None,
                "count": row.count,
                "dtype": row.dtype,
                "reduction": row.redop,
                "root": row.cells[0] if section.has_root(row) else "-1",
            }


def _time_us(size: int, time: str, algbw: str) -> float:
    """The first nccl-tests printed milliseconds, which the bandwidth gives away."""
    in_ms = float(algbw) >= 0.1 and 0.7e6 < size / max(float(time) * float(algbw), 1e-9) < 1.4e6
    return float(time) * (1000 if in_ms else 1)


def rows_of(runs: Sequence[LoggedRun]) -> pd.DataFrame:
    """Runs of one file that differ in nothing are the launches of one series."""
    rows = table([cells for run in runs for cells in _cells(run)])
    curve, setting = ["source", "collective"], ["dtype", "reduction", "root", "ranks", "hosts"]
    # `hosts` names only the first few.
    seen: dict[frozenset[str], int] = {}
    of_run = {
        (str(run.log.path), run.index): seen.setdefault(frozenset(run.hosts), len(seen))
        for run in runs
    }
    sets = pd.Series(map(of_run.get, zip(rows["source"], rows["section"], strict=True)), dtype=int)
    rows["node set"] = sets.groupby([rows["source"], rows["hosts"]]).rank("dense").astype("Int64")
    setting.append("node set")
    repeats = rows.groupby([*curve, *setting, "bytes", "in_place"], dropna=False)["section"]
    rows["launch"] = repeats.rank(method="dense").astype("int64") - 1
    # Runs that end far apart are a before and an after, and unknown ones may be anything.
    same = rows.groupby([*curve, *setting], dropna=False).ngroup()
    last = rows["algbw_gb_s"].where(rows["bytes"] == rows["bytes"].groupby(same).transform("max"))
    ends = last.groupby([same, rows["launch"]]).transform("max").groupby(same)
    apart = ends.transform("min") < _APART * ends.transform("max")
    apart |= rows["collective"] == UNKNOWN
    rows["run"] = (rows["launch"] + 1).where(apart, 1)
    rows.loc[apart, "launch"] = 0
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
    if crashed := [log for log in foreign if log.crash]:
        text = f"{listing(log.path for log in crashed)}: a job died, and left no run there. "
        text += f"The first says: {crashed[0].crash}"
        yield Finding("problem", "run-died", text, [log.path for log in crashed])
    for log in logs:
        if log.sections and log.damage:
            text = f"{log.path} is damaged ({log.damage}), and was read up to there. Copy it again."
            yield Finding("warning", "damaged-log", text, [log.path])
