"""What the stages measured on each node, and what they could not settle."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from rackbook.check.readers import Stage, Stages
from rackbook.check.spec import STAGES
from rackbook.prose import listing
from rackbook.record import failures
from rackbook.record.findings import Finding

# These problems are with the input, or may be with software, so they do not fail a cluster.
DOUBTFUL_PROBLEMS = ("launch-failed", "unreadable-run", "separate-copies")


class Doubt(NamedTuple):
    """A reason why the check cannot pass, although it is no proven fault."""

    stage: str
    text: str
    suspects: set[str] = set()  # noqa: RUF012


def needs_retest(stage: Stage, finding: Finding) -> bool:
    """On CPUs any other process can slow a rank, so only node_health can confirm a slow one."""
    return stage.on_cpu and finding.code == "slow-rank"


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


def unchecked_nodes(stages: Stages) -> dict[str, set[str]]:
    """The nodes that each of the two stages which judge single nodes did not cover."""
    return {
        notebook: set(stages.nodes).difference(*(stage.hosts for stage in stages.of(notebook)))
        for notebook in ("node_health", "node_pairs")
    }


def doubts(stages: Stages, bad: set[str]) -> Iterator[Doubt]:
    for notebook in STAGES:
        if not any(stage.notebook == notebook for stage in stages.all):
            yield Doubt(notebook, f"{notebook} was not run.")
    for notebook, nodes in unchecked_nodes(stages).items():
        if (left_out := [it for it in stages.nodes if it in nodes - bad]) and stages.of(notebook):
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
        nodes = stage.nodes_in(finding)
        is_slow = finding.code.startswith(("slow-", "all-slow")) and not nodes & bad
        is_unconfirmed = is_slow and (finding.level == "warning" or needs_retest(stage, finding))
        is_unsure = finding.code in ("inconclusive", "incomplete", *DOUBTFUL_PROBLEMS)
        # Transfers between CPUs are always noisy, and ranks on one machine compete for its cores.
        is_noise = len(stage.hosts) == 1 or (finding.code == "inconclusive" and not nodes)
        if (is_unconfirmed or is_unsure) and not (stage.on_cpu and is_noise):
            yield Doubt(name, f"{name}: {finding.text}", nodes)
    if name == "node_health" and stage.is_imported:
        yield Doubt(name, "node_health read saved files, so no speed was measured.")
    if name == "training" and stage.is_imported:
        yield Doubt(name, "training only made a forecast, so no step was measured.")
    if name == "collectives" and not stage.on_cpu and not stage.hosts & bad:
        verdicts = stage.table("verdicts").reindex(columns=["verdict", "reason"])
        if not (verdicts["verdict"] != "cannot tell").any():
            why = listing(verdicts["reason"].unique()) or "the run is from an older rackbook"
            text = f"It is unknown whether the collectives are normal, because {why}."
            yield Doubt(name, f"{text} Measure with `--preset full`, and set `link_gbit_s`.")
