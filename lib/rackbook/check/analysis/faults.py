"""Merging the findings of all stages into faults, each with one cause."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rackbook.check.analysis import coverage
from rackbook.check.analysis.causes import CAUSES, cause_of
from rackbook.check.analysis.coverage import Doubt
from rackbook.check.readers import Stage, Stages
from rackbook.inputs.paths import natural
from rackbook.record import failures
from rackbook.record.exclusion import read_exclude
from rackbook.record.findings import Finding


class Symptom(NamedTuple):
    stage: Stage | None  # None for a rule of the site
    finding: Finding

    @property
    def cause(self) -> str:
        return cause_of(self.finding.code)

    @property
    def nodes(self) -> set[str]:
        return self.stage.nodes_in(self.finding) if self.stage else set()


@dataclass(eq=False)
class Fault:
    """A cause, and its symptoms. It belongs to one `node`, or else to the cluster."""

    cause: str  # a key of CAUSES
    symptoms: list[Symptom]
    node: str | None = None
    # What it leaves of the speed, as a share of healthy. NaN if that is not known.
    compute_share: float = 1
    bandwidth_share: float = 1

    @property
    def title(self) -> str:
        words = CAUSES[self.cause]
        return f"{self.node} {words.of_node}" if self.node else words.of_cluster


@dataclass
class Diagnosis:
    stages: Stages
    faults: list[Fault]
    doubts: list[Doubt] = field(default_factory=list)

    @property
    def bad(self) -> list[str]:
        return sorted({fault.node for fault in self.faults if fault.node}, key=natural)

    @property
    def verdict(self) -> str:
        return "fail" if self.faults else "inconclusive" if self.doubts else "pass"


def diagnose(stages: Stages) -> Diagnosis:
    """Merge the stages' findings under their causes, and list what prevents a pass.

    The result has `verdict` (pass, fail or inconclusive), `faults`, `doubts` and the `bad` nodes.
    """
    broken = failures.broken([stage.result for stage in stages.all])
    symptoms = [Symptom(stage, it) for stage in stages.all for it in _problems(stage, broken)]
    bad = broken.union(*(read_exclude(stage.result.folder.path) for stage in stages.all))
    bad |= {node for it in symptoms if it.finding.code == "slow-rank" for node in it.nodes}
    faults = [
        _of_node(node, own)
        for node in sorted(bad, key=natural)
        if (own := [symptom for symptom in symptoms if _names(symptom, node, bad)])
    ]
    explained = [symptom for fault in faults for symptom in fault.symptoms]
    shared: dict[str, Fault] = {}
    for symptom in (symptom for symptom in symptoms if symptom not in explained):
        if causes := _explaining(symptom, faults, symptoms, stages):
            for fault in causes:
                fault.symptoms.append(symptom)
        else:
            shared.setdefault(symptom.cause, Fault(symptom.cause, [])).symptoms.append(symptom)
    missed = [Symptom(None, rule) for rule in stages.rules if rule.level == "problem"]
    if missed:
        shared.setdefault("rule", Fault("rule", [])).symptoms.extend(missed)
    faults += shared.values()
    shares = coverage.node_shares(stages)
    for fault in faults:
        _measure(fault, shares.to_dict("index").get(fault.node, {}) if fault.node else {})
    return Diagnosis(stages, faults, list(coverage.doubts(stages, bad)))


def _problems(stage: Stage, broken: set[str]) -> Iterator[Finding]:
    """A stage's findings that are faults of the cluster, and not of the measurement."""
    result = stage.result
    if down := sorted(failures.blamed(result) & broken):
        yield Finding("problem", "launch-failed", str(result.error), down)
    is_degraded = stage.table("verdicts").reindex(columns=["verdict"]).isin(["degraded", "broken"])
    for finding in result.findings:
        # Bandwidth below its expected range fails a cluster, even where it is only a warning.
        is_low = finding.code.startswith(("below-", "slow-")) and is_degraded.any(axis=None)
        is_fault = finding.level == "problem" or (finding.level == "warning" and is_low)
        is_doubtful = finding.code in coverage.DOUBTFUL_PROBLEMS
        is_rule = finding.code.startswith("expectation-")  # only the check's own rules count
        if is_fault and not (is_doubtful or is_rule or coverage.needs_retest(stage, finding)):
            yield finding


def _names(symptom: Symptom, node: str, bad: set[str]) -> bool:
    """Whether a symptom is about this node. One that also names healthy nodes may be about them."""
    is_pair = symptom.finding.code.endswith("-pair") and len(symptom.nodes - bad) == 1
    return node in symptom.nodes and (symptom.nodes <= bad or is_pair)


def _of_node(node: str, symptoms: list[Symptom]) -> Fault:
    """A node is one fault. Its cause is the symptom that would explain the others."""
    order = list(CAUSES)
    symptoms = sorted(symptoms, key=lambda symptom: order.index(symptom.cause))
    return Fault(symptoms[0].cause, symptoms, node)


def _explaining(
    symptom: Symptom, faults: list[Fault], symptoms: list[Symptom], stages: Stages
) -> list[Fault]:
    """The faulty nodes that explain a symptom of a whole job, such as a slow all_reduce."""
    stage = symptom.stage
    if not stage or stage.notebook not in ("collectives", "training"):
        return []
    # Imported logs may not name their nodes.
    present = [fault for fault in faults if fault.node in stage.hosts or not stage.hosts]
    bad = {fault.node for fault in faults}
    without = [it for it in stages.of(stage.notebook) if it.hosts and not it.hosts & bad]
    if any(it.stage in without and it.cause == symptom.cause for it in symptoms):
        return []  # the healthy nodes show it too
    alike = [it for it in present if symptom.cause in {own.cause for own in it.symptoms}]
    return alike or (present if without else [])


def _measure(fault: Fault, of_node: dict[str, float]) -> None:
    """Find out how much speed a fault leaves."""
    causes = {symptom.cause for symptom in fault.symptoms}
    stages = list({symptom.stage: None for symptom in fault.symptoms if symptom.stage})
    if "compute" in causes:
        ranks = [it.table("ranks") for it in stages if it.notebook == "training"]
        slowdowns = [it.loc[it["host"] == fault.node, "slowdown"].max() for it in ranks]
        devices = (it.table("devices").get("gemm_ratio") for it in stages if not fault.node)
        shares = [of_node.get("compute_share", math.nan), *(1 / it for it in slowdowns)]
        fault.compute_share = _lowest([*shares, *(it.min() for it in devices if it is not None)])
    if "network" in causes and not (fault.node and fault.cause == "compute"):
        measured = [coverage.bandwidth_share(stage) for stage in stages if not fault.node]
        fault.bandwidth_share = _lowest([of_node.get("network_share", math.nan), *measured])


def _lowest(shares: list[float]) -> float:
    return min((min(1, share) for share in shares if share > 0), default=math.nan)
