"""Reading nccl-tests logs into tables."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pandas as pd

from rackbook.collectives.analysis.peers import cluster_names
from rackbook.collectives.analysis.tables import SUMMARY, UNKNOWN, make_table
from rackbook.collectives.readers.identification import LoggedRun, group_size, runs_in
from rackbook.collectives.readers.parser import parse_file
from rackbook.collectives.readers.sections import Log, Section
from rackbook.errors import UsageError
from rackbook.inputs.nccl_conventions import forced_algorithm
from rackbook.inputs.paths import Paths, as_text, find_files, natural
from rackbook.notebook.progress import Progress
from rackbook.prose import listing
from rackbook.record.findings import Finding


def read_logs(paths: Paths) -> pd.DataFrame:
    """Read nccl-tests or rccl-tests output into one row per run, size and placement.

    `paths` is a file, a folder, a glob or a list of them. Other files are skipped with a warning.
    If no file is a log, this raises a ValueError.

    The main columns are `source` (the file), `section` (the index of the run in the file),
    `collective`, `ranks`, `nodes`, `bytes`, `in_place`, `time_us`, `algbw_gb_s`, `busbw_gb_s`,
    `wrong` (the number of wrong values) and `complete` (whether the run finished).
    """
    logs = [parse_file(path) for path in find_files(paths)]
    for finding in file_findings(logs):
        warnings.warn(finding.text, stacklevel=2)
    return rows_of(runs_in(logs))[SUMMARY]


def read_runs(paths: Paths) -> pd.DataFrame:
    """Read nccl-tests or rccl-tests output into one row per run, including runs that failed.

    `paths` is a file, a folder, a glob or a list of them. A file without a run also gets a row.

    The columns are `source`, `section`, `collective`, `hosts` (a list), `ranks`, `gpu`,
    `busbw_gb_s` (a dict from each size to its mean over the placements), `average_gb_s` (from the
    footer), `wrong` (whether any value was wrong), `complete`, `error` and `bus_ids` (a set of
    the host and PCI bus id of each GPU).
    """
    logs = parse_files(paths)
    without_run = [
        LoggedRun(log, "", 0, Section(error=log.crash), UNKNOWN, "")
        for log in logs
        if not log.sections
    ]
    rows = [
        {
            "source": as_text(run.log.path),
            "section": run.index if run.log.sections else None,
            "collective": run.collective,
            "hosts": run.hosts,
            "ranks": len(section.devices) or None,
            "gpu": run.gpu,
            "busbw_gb_s": {
                row.bytes: fmean(float(cells[2]) for cells in results.values())
                for row in section.rows
                if (results := section.results(row))
            },
            "average_gb_s": section.average,
            "wrong": bool(section.out_of_bounds or has_wrong_values(run)),
            "complete": section.average is not None,
            "error": section.error or section.warning or "",
            "bus_ids": {
                (gpu.host, gpu.address.partition("[")[2].rstrip("]"))
                for gpu in section.devices.values()
            },
        }
        for run in runs_in(logs) + without_run
        for section in [run.section]
    ]
    return pd.DataFrame(rows).astype({"section": "Int64", "ranks": "Int64"})


def parse_files(paths: Paths) -> list[Log]:
    found, logs = find_files(paths), []
    with Progress("reading logs") as progress:
        for done, path in enumerate(found):
            progress.update(as_text(path.name), done / len(found))
            logs.append(parse_file(path))
    # If job.out has an unfinished run, a crash in job.err is the same failure.
    unfinished = (log.path for log in logs if any(run.average is None for run in log.sections))
    reported = {path.with_suffix(suffix) for path in unfinished for suffix in (".err", ".stderr")}
    return [replace(log, crash=None) if log.path in reported else log for log in logs]


def rows_of(runs: Sequence[LoggedRun]) -> pd.DataFrame:
    """Build the table of results, with the label of each file as its `series`."""
    # `hosts` lists only the first few nodes, so `node_set` distinguishes runs by all of them.
    ids: dict[frozenset[str], int] = {}
    rows = make_table(
        record | {"node_set": ids.setdefault(hosts, len(ids)), "cluster": cluster}
        for run, cluster in zip(runs, cluster_names([run.hosts for run in runs]), strict=True)
        for hosts in [frozenset(run.hosts)]
        for record in _records(run)
    )
    rows["node_set"] = rows.groupby(["source", "hosts"])["node_set"].rank("dense").astype("int64")
    return rows


def has_wrong_values(run: LoggedRun) -> bool:
    return any(record["wrong"] for record in _records(run))


def _records(run: LoggedRun) -> Iterator[dict[str, Any]]:
    section = run.section
    columns, nic_rates = section.columns or [], run.nic_rates
    setup = {
        "source": as_text(run.log.path),
        "section": run.index,
        "collective": run.collective,
        "ranks": len(section.devices) or None,
        "nodes": len(run.hosts) or None,
        "complete": section.average is not None,
        "series": run.label,
        "hosts": listing(sorted(run.hosts, key=natural), 4),
        "group_size": group_size(section),
        "gpu": run.gpu,
        "mixed": section.mixed,
        "failed": section.too_slow or section.out_of_bounds > 0,
        "link_gbit_s": sum(nic_rates) or None,
        "link_detected": bool(nic_rates),
        "nics": len(nic_rates) or None,
        "nvlink_domains": run.nvlink_domains,
        "algorithm": forced_algorithm(section.transport.setting("NCCL_ALGO"), run.collective),
    }
    for row in section.rows:
        for in_place, (time, algbw, busbw, wrong) in section.results(row).items():
            # The `error` column of old versions is a rounding error, not a count.
            counted = "#wrong" in columns if columns else "e" not in wrong
            yield setup | {
                "bytes": row.bytes,
                "in_place": in_place,
                # With `-C 1`, this column has the CPU time and not the time of the collective.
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
    """The first versions of nccl-tests printed milliseconds. The bandwidth reveals the unit."""
    in_ms = float(algbw) >= 0.1 and 0.7e6 < size / max(float(time) * float(algbw), 1e-9) < 1.4e6
    return float(time) * (1000 if in_ms else 1)


def file_findings(logs: Sequence[Log]) -> Iterator[Finding]:
    """Report files that are damaged or contain no run. Raise an error if none contains a run."""
    others = [log for log in logs if not log.sections]
    names = [f"{log.path} ({log.damage})" if log.damage else log.path for log in others]
    text = f"{listing(names)}: not nccl-tests or rccl-tests output."
    if len(others) == len(logs):
        raise UsageError(f"{text} Provide the text that a binary such as all_reduce_perf prints.")
    if others:
        yield Finding("warning", "not-a-log", f"Skipped {text}", [log.path for log in others])
    if crashed := [log for log in others if log.crash]:
        text = f"{listing(log.path for log in crashed)}: the job failed before nccl-tests printed "
        text += f"anything. The first error is: {crashed[0].crash}"
        yield Finding("problem", "run-died", text, [log.path for log in crashed])
    for log in logs:
        if log.sections and log.damage:
            text = f"{log.path} is damaged ({log.damage}), so only part of it was read."
            yield Finding("warning", "damaged-log", f"{text} Copy the file again.", [log.path])
