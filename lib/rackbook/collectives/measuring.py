"""From a sweep to its measurement, by whichever way the sweep asks for."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from rackbook.collectives import binaries
from rackbook.collectives.groups import slow_groups
from rackbook.collectives.imported import import_logs
from rackbook.collectives.measurement import SUMMARY, Measurement, middle_launches, table
from rackbook.collectives.spec import Sweep
from rackbook.collectives.transport import Transport
from rackbook.errors import Error
from rackbook.inputs.nccl_conventions import CHUNKED, DTYPES, REDUCING, ROOTED, bus_factor
from rackbook.inputs.units import format_size
from rackbook.launch import links
from rackbook.launch.rank.timing import LAUNCH_BOUND
from rackbook.prose import count, listing
from rackbook.record.findings import Finding
from rackbook.record.folder import Folder
from rackbook.report.environment import backend, hardware
from rackbook.run import Run

# NCCL names its transport only at this level. These subsystems are silent while it is timed.
NCCL_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV"}


def measure(sweep: Sweep, run: Run) -> Measurement:
    """Measure the sweep on the run's ranks, or read its `logs` where it has some."""
    if sweep.logs:
        measured = import_logs(sweep.logs, sweep.collectives)
        measured.launches["link_gbit_s"] = _given_link(measured.launches, sweep)
        run.environment["imported"] = _origin(measured.launches)
        run.environment["conditions"] = _conditions(measured.launches)
        return measured
    if sweep.engine == "nccl-tests":
        rows, findings = binaries.measure(sweep, run, NCCL_LOGGING)
    else:
        samples = run.launch("rackbook.collectives.worker:main", sweep, env=NCCL_LOGGING)
        rows = slowest_ranks(samples, sweep, run.environment)
        findings = [*_skipped(samples), *_about_ranks(sweep, run)]
        findings += slow_groups(samples, sweep.groups)
    if rows.empty:
        run.add(*findings)
        run.raise_if_failed()
        raise Error(f"nothing was measured. {' '.join(finding.text for finding in findings[:2])}")
    if sweep.link_gbit_s:
        rows["link_gbit_s"] = _given_link(rows, sweep)
    else:
        rows["link_gbit_s"] = links.ring_gbit_s(run.environment, sweep.groups)
    summary = middle_launches(rows)[[*SUMMARY, "mean_time_us", "launch_bound"]]
    return Measurement(summary, rows, findings)


def _given_link(rows: pd.DataFrame, sweep: Sweep) -> pd.Series:
    """The rate given is a whole node's. Groups with one rank on each node share it."""
    ranks, nodes, size = (rows[name].astype(float) for name in ("ranks", "nodes", "group_size"))
    sharing = (ranks / size).where((size == nodes) & (size > 1), 1)
    return (sweep.link_gbit_s or float("nan")) / sharing


def slowest_ranks(samples: pd.DataFrame, sweep: Sweep, environment: dict[str, Any]) -> pd.DataFrame:
    """One row a launch and case. A collective is over only when its slowest rank is done."""
    if "time_us" not in samples:
        return table([])
    keys = ["launch", "collective", "bytes", "in_place"]
    rows = samples.groupby(keys, sort=False).agg(
        time_us=("time_us", "max"),
        mean_time_us=("time_us", "mean"),
        host_us=("host_us", "max"),
        wrong=("wrong", "sum"),
        ranks=("ranks", "first"),
        complete=("complete", "all"),
        heard=("rank", "size"),
    )
    # Where a launch broke off, the rank that is missing may well have been the slowest.
    rows = rows[rows["heard"] == len(environment["ranks"])].reset_index()
    factors = list(map(bus_factor, rows["collective"], rows["ranks"]))
    chunks = rows["ranks"].where(rows["collective"].isin(CHUNKED), 1)
    hosts = [node["host"] for node in environment["nodes"]]
    on_cpu = environment["device"] == "cpu"
    source = backend(environment)
    source += {"all": "", "node": ", within each node", "rail": ", along each rail"}[sweep.groups]
    return table(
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
    """What ran where, as far as the logs tell."""
    names = [Path(source).name for source in rows["source"].unique()]
    origin = f"Figures from {names[0] if len(names) == 1 else count(len(names), 'log')}"
    jobs = rows.dropna(subset="group_size")[["ranks", "nodes", "gpu"]].drop_duplicates()
    if len(jobs) != 1 or rows["group_size"].isna().any():
        return origin if names else "The logs hold no figures"
    ranks, nodes, gpu = jobs.iloc[0]
    return f"{origin}: {count(ranks, 'rank')} on {count(nodes, 'node')} · {gpu}"


def _conditions(rows: pd.DataFrame) -> dict[str, str]:
    """What a comparison of two logs must know to be alike."""
    columns = {"ranks": "ranks", "nodes": "nodes", "GPU": "gpu"}
    return {name: listing(sorted(rows[of].dropna().unique())) for name, of in columns.items()}


def _skipped(samples: pd.DataFrame) -> Iterator[Finding]:
    for reason, rows in samples.groupby("skipped") if "skipped" in samples else ():
        names, sizes = listing(rows["collective"].unique(), 9), sorted(rows["bytes"].unique())
        if reason == "memory":
            yield Finding(
                "warning",
                "size-skipped",
                f"{names}: sizes from {format_size(sizes[0])} up would not fit in memory, and were "
                "skipped. Lower max_bytes, or use fewer ranks a node.",
                sizes,
            )
        elif reason == "empty":
            text = f"{names}: the smallest sizes round down to no bytes at all, and were skipped."
            yield Finding("info", "size-empty", f"{text} Raise min_bytes.", sizes)
        else:
            yield Finding("info", "size-empty", "sendrecv needs two ranks, and was skipped.")


def _about_ranks(sweep: Sweep, run: Run) -> Iterator[Finding]:
    environment = run.environment
    asked = {"in_place": {True}, "out_of_place": {False}, "both": {True, False}}.get(
        sweep.placement
    )
    if fixed := [c for c in sweep.collectives if asked and set(sweep.placements_of(c)) != asked]:
        text = f"torch.distributed has one placement for {listing(fixed)}, so that was measured."
        yield Finding("info", "placement", f"{text} engine=nccl-tests has both.", fixed)
    if environment["device"] == "cpu":
        text = "These are CPU figures, from Gloo. They say nothing about GPUs, NCCL or NVLink."
        yield Finding("info", "cpu", text)
        return
    transport = Transport()
    for rank in environment["ranks"]:
        path = Folder(run.folder).rank_log(rank["rank"])
        with suppress(OSError), path.open(errors="replace") as log:  # it may not show here yet
            for line in log:
                transport.hear(line)
    nodes = environment["nodes"]
    nvlink = links.ring_gbit_s(environment, "node") > 0
    yield from list(
        transport.findings("", len(nodes), rdma=links.has_rdma(environment), nvlink=nvlink)
    ) or [
        Finding(
            "warning",
            "transport-unknown",
            "NCCL's log does not say which transport it used. Unset NCCL_DEBUG_FILE, and leave "
            "NCCL_DEBUG out of `env`.",
        )
    ]
