"""Turning a sweep into tables of results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from rackbook.collectives.analysis.tables import (
    SUMMARY,
    UNKNOWN,
    make_table,
    median_launches,
    split_into_series,
)
from rackbook.collectives.findings.logs import run_findings
from rackbook.collectives.findings.ranks import log_findings, rank_findings
from rackbook.collectives.measuring import binaries
from rackbook.collectives.readers.identification import runs_in
from rackbook.collectives.readers.logs import file_findings, parse_files, rows_of
from rackbook.collectives.spec import Sweep
from rackbook.errors import Error, UsageError
from rackbook.inputs.nccl_conventions import (
    CHUNKED,
    COLLECTIVES,
    DTYPES,
    REDUCING,
    ROOTED,
    bus_factor,
    forced_algorithm,
)
from rackbook.inputs.paths import Paths
from rackbook.launch import links
from rackbook.launch.rank.timing import LAUNCH_BOUND
from rackbook.prose import count, listing
from rackbook.record.findings import Finding
from rackbook.report.environment import backend, hardware
from rackbook.run import Run

# NCCL names its transport only at this level. These subsystems print nothing during timed calls.
NCCL_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV"}


class Measurement(NamedTuple):
    summary: pd.DataFrame
    launches: pd.DataFrame
    findings: list[Finding]


def measure(sweep: Sweep, run: Run) -> Measurement:
    """Measure a sweep on the ranks of `run`, or read the sweep's `logs` if it has any.

    The result has three attributes:

    launches: one row per launch, collective, size and placement. The main columns are `series`
        (the measurement or log), `collective`, `launch`, `bytes`, `in_place`, `time_us` (of the
        slowest rank), `algbw_gb_s`, `busbw_gb_s`, `wrong` and `complete`.
    summary: the median launch of each case, or the rows of the logs as `read_logs` returns them.
    findings: about the run itself, such as skipped sizes, crashes and the transport.
    """
    if sweep.logs:
        measured = import_logs(sweep.logs, sweep.collectives)
        if sweep.link_gbit_s:
            summary, launches = (_with_given_rate(it, sweep.link_gbit_s) for it in measured[:2])
            measured = Measurement(summary, launches, measured.findings)
        run.environment["imported"] = _origin(measured.launches)
        run.environment["conditions"] = _conditions(measured.launches)
        return measured
    # Rails measure the network, so they must not use NVLink between nodes.
    env = NCCL_LOGGING | ({"NCCL_MNNVL_ENABLE": "0"} if sweep.groups == "rail" else {})
    if sweep.engine == "nccl-tests":
        rows, findings = binaries.measure(sweep, run, env)
    else:
        try:
            samples = run.launch("rackbook.collectives.worker:main", sweep, env=env)
        except Error:
            run.add(*(it for it in log_findings(run, sweep) if it.level != "info"))
            raise
        rows = slowest_ranks(samples, sweep, run.environment)
        findings = rank_findings(samples, sweep, run)
    if rows.empty:
        run.add(*findings)
        run.raise_if_failed()
        raise Error(f"nothing was measured. {' '.join(finding.text for finding in findings[:2])}")
    rows = make_table(_with_links(rows, sweep, run.environment))
    return Measurement(median_launches(rows)[SUMMARY], rows, findings)


def _with_links(rows: pd.DataFrame, sweep: Sweep, environment: dict[str, Any]) -> pd.DataFrame:
    """Add what the probe and the ranks' variables say about the links."""
    nccl_algo = environment.get("variables", {}).get("NCCL_ALGO", "")
    gbit_s = links.ring_gbit_s(environment, sweep.groups)
    if sweep.link_gbit_s:  # the total of a node, which its rails share
        rails = len(environment["ranks"]) // len(environment["nodes"])
        gbit_s = sweep.link_gbit_s / (rails if sweep.groups == "rail" else 1)
    return rows.assign(
        link_gbit_s=gbit_s,
        link_detected=not sweep.link_gbit_s and pd.notna(gbit_s),
        nics=None if sweep.link_gbit_s else links.ring_nics(environment, sweep.groups),
        nvlink_domains=links.nvlink_domains(environment, sweep.groups),
        algorithm=[forced_algorithm(nccl_algo, name) for name in rows["collective"]],
    )


def import_logs(paths: Paths, wanted: Sequence[str] = COLLECTIVES) -> Measurement:
    logs = parse_files(paths)
    findings = list(file_findings(logs))
    runs = runs_in(logs, hint=wanted[0] if len(wanted) == 1 else None)
    if set(wanted) != set(COLLECTIVES):
        found = listing(dict.fromkeys(run.collective for run in runs))
        if not (runs := [run for run in runs if run.collective in (*wanted, UNKNOWN)]):
            text = f"the logs contain {found}, but not {listing(wanted)}."
            raise UsageError(f"{text} Set `-p collectives=all`.")
    rows = rows_of(runs)
    return Measurement(rows[SUMMARY], split_into_series(rows), findings + run_findings(runs))


def _with_given_rate(rows: pd.DataFrame, link_gbit_s: float) -> pd.DataFrame:
    """`link_gbit_s` is the total of a node. Groups with one rank per node share it."""
    ranks, nodes, size = (rows[name].astype(float) for name in ("ranks", "nodes", "group_size"))
    sharing = (ranks / size).where((size == nodes) & (size > 1), 1)
    given = rows.assign(link_gbit_s=link_gbit_s / sharing, link_detected=False, nics=None)
    return given.astype(rows.dtypes)


def slowest_ranks(samples: pd.DataFrame, sweep: Sweep, environment: dict[str, Any]) -> pd.DataFrame:
    """Reduce the samples to one row per launch and case, with the time of the slowest rank."""
    if "time_us" not in samples:
        return make_table([])
    keys = ["launch", "collective", "bytes", "in_place"]
    rows = samples.groupby(keys, sort=False).agg(
        time_us=("time_us", "max"),
        mean_time_us=("time_us", "mean"),
        host_us=("host_us", "max"),
        wrong=("wrong", "sum"),
        ranks=("ranks", "first"),
        complete=("complete", "all"),
        reported=("rank", "size"),
    )
    # Drop the cases that some rank did not report. That rank may have been the slowest.
    rows = rows[rows["reported"] == len(environment["ranks"])].reset_index()
    factors = list(map(bus_factor, rows["collective"], rows["ranks"]))
    chunks = rows["ranks"].where(rows["collective"].isin(CHUNKED), 1)
    hosts = [node["host"] for node in environment["nodes"]]
    on_cpu = environment["device"] == "cpu"
    source = backend(environment)
    source += {"all": "", "node": ", within each node", "rail": ", along each rail"}[sweep.groups]
    return make_table(
        rows.assign(
            source=source,
            series=source,
            section=rows["collective"].map(sweep.collectives.index),
            nodes=1 if sweep.groups == "node" else len(hosts),
            algbw_gb_s=rows["bytes"] / rows["time_us"] / 1e3,
            busbw_gb_s=rows["bytes"] / rows["time_us"] / 1e3 * factors,
            launch_bound=rows["host_us"] >= LAUNCH_BOUND * rows["time_us"],
            count=rows["bytes"] // DTYPES[sweep.dtype][1] // chunks,
            dtype=DTYPES[sweep.dtype][0],
            reduction=[sweep.reduction if c in REDUCING else "none" for c in rows["collective"]],
            root=["0" if name in ROOTED else "-1" for name in rows["collective"]],
            group_size=rows["ranks"],
            hosts=listing(hosts, 4),
            gpu="CPU" if on_cpu else hardware(environment),
        )
    )


def _origin(rows: pd.DataFrame) -> str:
    """Describe the logs, and their hardware if it is the same in all of them."""
    names = [Path(source).name for source in rows["source"].unique()]
    origin = f"Results from {names[0] if len(names) == 1 else count(len(names), 'log')}"
    jobs = rows.dropna(subset="group_size")[["ranks", "nodes", "gpu"]].drop_duplicates()
    if len(jobs) != 1 or rows["group_size"].isna().any():
        return origin if names else "The logs contain no results"
    ranks, nodes, gpu = jobs.iloc[0]
    return f"{origin}: {count(ranks, 'rank')} on {count(nodes, 'node')} · {gpu}"


def _conditions(rows: pd.DataFrame) -> dict[str, str]:
    """The conditions that must match for two imported results to be comparable."""
    columns = {"ranks": "ranks", "nodes": "nodes", "GPU": "gpu"}
    return {name: listing(sorted(rows[of].dropna().unique())) for name, of in columns.items()}
