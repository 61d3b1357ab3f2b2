"""The tables of a check."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from rackbook.check.analysis import coverage
from rackbook.check.analysis.costs import Costs
from rackbook.check.analysis.faults import Diagnosis
from rackbook.prose import listing

_OF_SINGLE_NODES = ("node_health", "node_pairs")
_SUBSYSTEM = ["subsystem", "of", "measured", "expected", "unit", "basis"]
_DEVICE_SPEEDS = {
    "gemm_tflop_s": ("matrix multiplication", "TFLOP/s"),
    "memory_gb_s": ("memory bandwidth", "GB/s"),
}


def tables_of(diagnosis: Diagnosis, costs: Costs) -> dict[str, pd.DataFrame]:
    """Return the tables of a check by name.

    verdict: one row, with `verdict`, `step_ms`, `healthy_step_ms` and `lost_gpu_hours_per_day`.
    faults: one row per fault, the most costly first.
    nodes: one row per node, with its `verdict` (ok, suspect, bad or not_checked), and its speeds
        as shares of the expected ones.
    steps: the step time now, once repaired, and without the bad nodes.
    subsystems: measured and expected values.
    not_checked: what was left out, and why.
    warnings: the stages' warnings that are no part of a fault.
    """
    columns = ["case", "nodes", "step_ms", "basis"]
    steps = pd.DataFrame([(case, *step) for case, step in costs.steps.items()], columns=columns)
    tokens = steps["nodes"] * costs.ranks_per_node * costs.tokens_per_rank
    return {
        "verdict": pd.DataFrame([_verdict(diagnosis, costs)]),
        "faults": _faults(costs),
        "nodes": _nodes(diagnosis),
        "steps": steps.assign(tokens_per_s=tokens / steps["step_ms"] * 1e3),
        "subsystems": pd.DataFrame(_subsystems(diagnosis), columns=_SUBSYSTEM),
        "not_checked": pd.DataFrame(_not_checked(diagnosis), columns=["check", "nodes", "reason"]),
        "warnings": pd.DataFrame(_warnings(diagnosis), columns=["stage", "code", "text"]),
    }


def _verdict(diagnosis: Diagnosis, costs: Costs) -> dict[str, Any]:
    now = costs.steps.get("now")
    healthy = costs.steps.get("repaired", now)
    return {
        "verdict": diagnosis.verdict,
        "step_ms": now.step_ms if now else math.nan,
        "healthy_step_ms": healthy.step_ms if healthy else math.nan,
        "lost_gpu_hours_per_day": costs.lost_hours_per_day,
        "faults": len(diagnosis.faults),
        "nodes": len(diagnosis.stages.nodes),
        "bad_nodes": len(diagnosis.bad),
        "step_basis": now.basis if now else "",
        "healthy_step_basis": healthy.basis if healthy else "",
    }


def _faults(costs: Costs) -> pd.DataFrame:
    columns = ["fault", "cause", "node", "lost_gpu_hours_per_day", "gain_of_excluding"]
    rows = [
        (fault.title, fault.cause, fault.node, cost.lost_hours_per_day, cost.gain_of_excluding)
        for fault, cost in costs.faults.items()
    ]
    return pd.DataFrame(rows, columns=columns)


def _nodes(diagnosis: Diagnosis) -> pd.DataFrame:
    stages = diagnosis.stages
    suspects = {node for doubt in diagnosis.doubts for node in doubt.suspects}
    for symptom in (it for fault in diagnosis.faults if not fault.node for it in fault.symptoms):
        suspects |= symptom.nodes if len(symptom.nodes) < len(stages.nodes) else set()
    verdicts = dict.fromkeys(stages.nodes, "ok")
    for notebook in _OF_SINGLE_NODES:
        verdicts |= dict.fromkeys(coverage.unchecked_nodes(stages, notebook), "not_checked")
    verdicts |= dict.fromkeys(suspects, "suspect") | dict.fromkeys(diagnosis.bad, "bad")
    table = coverage.node_shares(stages).reset_index()
    table.insert(1, "verdict", table["node"].map(verdicts))
    return table


def _subsystems(diagnosis: Diagnosis) -> Iterator[tuple[Any, ...]]:
    stages = diagnosis.stages
    for name, (subsystem, unit) in _DEVICE_SPEEDS.items():
        rows = stages.table("node_health", "devices", [name, f"expected_{name}"]).dropna()
        if len(rows):
            slowest = rows.loc[(rows[name] / rows[f"expected_{name}"]).idxmin()]
            yield subsystem, "slowest device", *slowest, unit, "healthy devices of its type"
    pairs = stages.table("node_pairs", "pairs", ["busbw_gb_s", "share"]).dropna()
    if len(pairs := pairs[pairs["share"] > 0]):
        rate, share = pairs.loc[pairs["share"].idxmin()]
        yield "link", "slowest pair", rate, rate / share, "GB/s", "healthy pairs"
    columns = ["collective", "busbw_gb_s", "expected_low_gb_s", "basis", "ranks"]
    for stage in stages.of("collectives"):
        # Without a link rate, the healthy nodes are the only reference.
        rest = diagnosis.without_bad_nodes(stage)
        reference = dict(rest.table("verdicts", columns[:2]).to_numpy()) if rest else {}
        verdicts = stage.table("verdicts", columns)
        for name, rate, low, basis, ranks in verdicts.to_numpy():
            if pd.isna(low):
                low = reference.get(name, math.nan)
                basis = "the healthy nodes alone" if name in reference else "no reference"
            yield name, f"{ranks} ranks", rate, low, "GB/s", basis


def _not_checked(diagnosis: Diagnosis) -> Iterator[tuple[str, str, str]]:
    stages = diagnosis.stages

    def some(nodes: Any) -> str:
        return "all" if len(set(nodes)) == len(stages.nodes) else listing(dict.fromkeys(nodes), 4)

    yield from dict.fromkeys((it.stage, listing(it.suspects), it.text) for it in diagnosis.doubts)
    for notebook in filter(stages.of, _OF_SINGLE_NODES):
        nodes = coverage.unchecked_nodes(stages, notebook)
        if left_out := [node for node in diagnosis.bad if node in nodes]:
            yield notebook, listing(left_out, 4), "The node had already failed."
    rows = stages.table("node_health", "not_checked", ["host", "check", "reason"])
    for reason, alike in rows.groupby("reason", sort=False):
        yield listing(alike["check"].unique(), 12), some(alike["host"]), str(reason)
    rows = stages.table("collectives", "verdicts", ["collective", "verdict", "reason"])
    for reason, alike in rows[rows["verdict"] == "cannot tell"].groupby("reason", sort=False):
        yield f"expected bandwidth of {listing(alike['collective'].unique())}", "all", str(reason)
    if len(stages.nodes) == 1:
        yield "network", "all", "There is only one node."


def _warnings(diagnosis: Diagnosis) -> Iterator[tuple[str, str, str]]:
    seen = {it.finding.text for fault in diagnosis.faults for it in fault.symptoms}
    seen |= {doubt.text.removeprefix(f"{doubt.stage}: ") for doubt in diagnosis.doubts}
    for stage in diagnosis.stages.all:
        for finding in stage.result.findings:
            if finding.level == "warning" and finding.text not in seen:
                seen.add(finding.text)
                yield stage.result.folder.path.name, finding.code, finding.text
