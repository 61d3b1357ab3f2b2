"""Findings about a sweep that ran with torch.distributed: its samples, groups and transport."""

import re
from collections.abc import Iterator
from contextlib import suppress
from statistics import median

import pandas as pd

from rackbook.collectives.findings.transport import Hardware, transport_findings
from rackbook.collectives.readers.transport import Transport, is_relevant
from rackbook.collectives.spec import Sweep
from rackbook.inputs.units import format_size
from rackbook.launch import links
from rackbook.prose import listing
from rackbook.record.findings import Finding
from rackbook.record.folder import Folder
from rackbook.record.shared_findings import measured_on_cpu
from rackbook.run import Run
from rackbook.stats.variation import stragglers

_MESSAGE = re.compile(r"NCCL (INFO|WARN) (.*)")
_PLACEMENTS = {"in_place": {True}, "out_of_place": {False}, "both": {True, False}}


def rank_findings(samples: pd.DataFrame, sweep: Sweep, run: Run) -> list[Finding]:
    on_cpu = run.environment["device"] == "cpu"
    return [
        *_skipped_sizes(samples),
        *_unsupported_placements(sweep),
        *(
            [measured_on_cpu("The backend was Gloo, not NCCL.")]
            if on_cpu
            else _transport(run, sweep)
        ),
        *slow_groups(samples, sweep.groups),
    ]


def _skipped_sizes(samples: pd.DataFrame) -> Iterator[Finding]:
    for reason, rows in samples.groupby("skipped") if "skipped" in samples else ():
        names, sizes = listing(rows["collective"].unique(), 9), sorted(rows["bytes"].unique())
        if reason == "memory":
            text = f"{names}: sizes of {format_size(sizes[0])} and above were skipped because they "
            text += "do not fit in memory. Lower `max_bytes`, or use fewer ranks per node."
            yield Finding("warning", "size-skipped", text, sizes)
        elif reason == "empty":
            text = f"{names}: the smallest sizes were skipped because they round down to 0 bytes."
            yield Finding("info", "size-empty", f"{text} Raise `min_bytes`.", sizes)
        else:
            yield Finding("info", "size-empty", "sendrecv was skipped because it needs two ranks.")


def _unsupported_placements(sweep: Sweep) -> Iterator[Finding]:
    asked = _PLACEMENTS.get(sweep.placement)
    if fixed := [c for c in sweep.collectives if asked and set(sweep.placements_of(c)) != asked]:
        text = "torch.distributed supports only one placement (in-place or out-of-place) for "
        text += f"{listing(fixed)}, so that one was measured. "
        text += "To measure both, use `-p engine=nccl-tests`."
        yield Finding("info", "placement", text, fixed)


def _transport(run: Run, sweep: Sweep) -> list[Finding]:
    findings = log_findings(run, sweep)
    if any(finding.code.startswith("transport") for finding in findings):
        return findings
    text = "NCCL's log does not say which transport it used. Unset NCCL_DEBUG_FILE, and do not set "
    return [*findings, Finding("warning", "transport-unknown", f"{text}NCCL_DEBUG in `env`.")]


def log_findings(run: Run, sweep: Sweep) -> list[Finding]:
    """What NCCL wrote to the ranks' logs. This also works if the launch failed."""
    transport, environment = Transport(), run.environment
    logs = list(Folder(run.folder).logs.glob("rank-*.log"))
    for path in logs:
        # On a shared file system, the log may not be visible on this node yet.
        with suppress(OSError), path.open(errors="replace") as log:
            host = transport.hosts[log.readline().rpartition(" on ")[2].strip()]
            for match in filter(None, map(_MESSAGE.search, log)):
                if match[1] == "WARN" or is_relevant(match[2]):
                    host.read(match[2])
    if not (nodes := environment.get("nodes")):
        return []
    hardware = Hardware(
        nodes=1 if sweep.groups == "node" else len(nodes),
        ranks_per_node=1 if sweep.groups == "rail" else len(logs) // len(nodes),
        gpu=listing(sorted({gpu["name"] for node in nodes for gpu in node["gpus"]})),
        has_rdma=links.has_rdma(environment),
        has_nvlink="ranks" in environment and links.ring_gbit_s(environment, "node") > 0,
    )
    return transport_findings(transport, hardware)


def slow_groups(samples: pd.DataFrame, groups: str) -> list[Finding]:
    """Compare the nodes or the rails, at the largest size of the first collective measured."""
    if groups == "all" or "time_us" not in samples:
        return []
    rows = samples[samples["complete"] & samples["time_us"].notna()]
    if rows.empty or rows["ranks"].max() == 1:
        return []
    collective = rows["collective"].iloc[0]
    rows = rows[rows["collective"] == collective]
    rows = rows[rows["bytes"] == (size := rows["bytes"].max())]
    local = rows["rank"] - rows.groupby("host")["rank"].transform("min")
    names = rows["host"] if groups == "node" else local.map("rail {}".format)
    slowest = rows.groupby([names.rename("group"), "launch"])["time_us"].max()
    times = slowest.groupby("group").agg(list).to_dict()
    case = f"{collective} at {format_size(size)}"
    if slow := stragglers(times, "lower"):
        ratios = listing(f"{ratio:.2f} times as long on {name}" for name, ratio in slow.items())
        text = f"{case} takes {ratios} as on the median {groups}, and is slow in every launch."
        text += f" The plots show the slowest {groups}. Check its GPUs and links."
        return [Finding("problem", "slow-group", text, list(slow))]
    medians = {name: median(values) for name, values in times.items()}
    worst = max(medians, key=medians.__getitem__)
    text = (
        f"The plots show the slowest {groups}. For {case} this is {worst}, which takes "
        f"{medians[worst] / median(medians.values()):.2f} times as long as the median {groups}. "
        "That is not enough evidence of a fault."
    )
    return [Finding("info", "groups", text, [worst])] if len(times) > 1 else []
