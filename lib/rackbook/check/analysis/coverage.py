"""What the stages measured on each node, and what they could not settle."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from rackbook.check.readers import Stage, Stages
from rackbook.check.spec import STAGES
from rackbook.inputs.paths import natural
from rackbook.prose import listing
from rackbook.record import failures
from rackbook.record.findings import Finding

# These problems are with the input, or may be with software, so they do not fail a cluster.
_DOUBTFUL_PROBLEMS = ("launch-failed", "unreadable-run", "separate-copies")
_LOW = ("below-link-rate", "below-published", "slower-run")
_HARMLESS = ("slow-start", "slow-storage")  # neither slows a training step


class Doubt(NamedTuple):
    """A reason why the check cannot pass, although it is no proven fault."""

    stage: str
    text: str
    suspects: set[str] = set()  # noqa: RUF012


def is_fault(stage: Stage, finding: Finding) -> bool:
    """Whether a finding proves a fault of the cluster, and not of the measurement."""
    if finding.level == "warning" and finding.code in _LOW:  # low bandwidth fails a cluster too
        return bool(
            stage.table("verdicts", ["verdict"]).isin(["degraded", "broken"]).any(axis=None)
        )
    # On CPUs any other process can slow a rank, so only node_health can confirm a slow one.
    needs_retest = stage.on_cpu and finding.code == "slow-rank"
    is_rule = finding.code.startswith("expectation-")  # only the check's own rules count
    is_doubtful = finding.code in _DOUBTFUL_PROBLEMS
    return finding.level == "problem" and not (needs_retest or is_rule or is_doubtful)


def _is_doubt(stage: Stage, finding: Finding, bad: set[str]) -> bool:
    code, nodes = finding.code, stage.nodes_in(finding)
    # Transfers between CPUs are always noisy, and ranks on one machine compete for its cores.
    is_noise = stage.on_cpu and (len(stage.hosts) == 1 or (code == "inconclusive" and not nodes))
    if finding.level == "info" or is_noise or is_fault(stage, finding):
        return False
    if code in _HARMLESS or (code, stage.notebook) == ("all-slow", "node_health"):  # host copies
        return False
    is_unconfirmed = code.startswith(("slow-", "below-", "all-slow")) and not nodes & bad
    return is_unconfirmed or code in ("inconclusive", "incomplete", *_DOUBTFUL_PROBLEMS)


def node_shares(stages: Stages) -> pd.DataFrame:
    """The speed of each node's slowest GPU and of its link, as shares of the expected speed."""
    devices = stages.table("node_health", "devices", ["host", "gemm_ratio", "memory_ratio"])
    slowest = devices.groupby("host").min().astype(float)
    pairs = stages.table("node_pairs", "pairs", ["node_a", "node_b", "share"])
    ends = pairs.melt("share", value_name="node").fillna({"share": 0})
    columns = {
        "compute_share": slowest["gemm_ratio"],
        "memory_share": slowest["memory_ratio"],
        # A healthy node is slow with a faulty partner, so its best pair shows its own link.
        "network_share": ends.groupby("node")["share"].max().astype(float),
    }
    return pd.DataFrame(columns).reindex(pd.Index(stages.nodes, name="node", dtype=object))


def bandwidth_share(stage: Stage) -> float:
    """The lowest bandwidth that a stage found, as a share of the expected one."""
    if len(pairs := stage.table("pairs")):
        return float(pairs.loc[pairs["verdict"] == "slow", "share"].min())
    if len(verdicts := stage.table("verdicts")):
        low = verdicts[verdicts["verdict"].isin(["degraded", "broken"])]
        return float((low["busbw_gb_s"] / low["expected_low_gb_s"]).min())
    return math.nan


def unchecked_nodes(stages: Stages, notebook: str) -> set[str]:
    """The nodes that no run of a notebook covered."""
    runs = stages.of(notebook)
    if notebook != "node_health" and len(stages.nodes) > 1:  # one node alone uses no network
        runs = [stage for stage in runs if len(stage.hosts) != 1]
    # Logs of collectives do not list every node, so only their number can be compared.
    logs = (it.table("verdicts", ["nodes"]) for it in runs if not it.hosts)
    if any((rows["nodes"] >= len(stages.nodes)).any() for rows in logs):
        return set()
    return set(stages.nodes).difference(*(stage.hosts for stage in runs))


def doubts(stages: Stages, bad: set[str]) -> Iterator[Doubt]:
    for notebook in STAGES:
        left_out = sorted(unchecked_nodes(stages, notebook) - bad, key=natural)
        if not any(stage.notebook == notebook for stage in stages.all):
            yield Doubt(notebook, f"{notebook} was not run.")
        elif left_out and stages.of(notebook):
            yield Doubt(notebook, f"{notebook} did not cover {listing(left_out)}.")
    for stage in stages.all:
        yield from _of_stage(stage, stages, bad)
    for rule in stages.rules:
        if rule.code == "expectation-unmatched":
            yield Doubt("rules", rule.text)


def _of_stage(stage: Stage, stages: Stages, bad: set[str]) -> Iterator[Doubt]:
    result, name = stage.result, stage.notebook
    if not stage.has_passed:
        blamed = failures.blamed(result)
        if not (stage.hosts & bad and stages.of(name)):  # a faulty node explains the failure
            text = (
                f"{name} did not finish ({result.status}): {result.error or 'no cause is known.'}"
            )
            yield Doubt(name, text, blamed if len(stage.hosts) > 1 else set())
        return
    for finding in result.findings:
        if _is_doubt(stage, finding, bad):
            yield Doubt(name, f"{name}: {finding.text}", stage.nodes_in(finding))
    if name == "node_health" and stage.is_imported:
        yield Doubt(name, "node_health read saved files, so no speed was measured.")
    if name == "training" and stage.is_imported:
        yield Doubt(name, "training only made a forecast, so no step was measured.")
    if name == "collectives" and not stage.on_cpu and not stage.hosts & bad:
        verdicts = stage.table("verdicts", ["verdict", "reason", "nodes"])
        sizes = verdicts["nodes"].fillna(0)
        verdicts = verdicts[sizes == sizes.max()]  # a healthy node says nothing about the network
        if not (verdicts["verdict"] != "cannot tell").any():
            why = listing(verdicts["reason"].unique()) or "the run is from an older rackbook"
            text = f"It is unknown whether the collectives are normal, because {why}."
            yield Doubt(name, f"{text} Measure with `--preset full`, and set `link_gbit_s`.")
