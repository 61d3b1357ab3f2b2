"""What the faults cost a training job."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from rackbook.check.analysis.faults import Diagnosis, Fault
from rackbook.check.readers import Stage
from rackbook.prose import count

Predict = Callable[..., Mapping[str, Any]]

# A job cannot use a node with one of these faults at all.
_UNUSABLE = ("down", "gpu", "wrong")


class Step(NamedTuple):
    """The step time on some nodes. `basis` is "measured" or "forecast"."""

    nodes: int
    step_ms: float
    basis: str


class Cost(NamedTuple):
    lost_hours_per_day: float = math.nan
    kept: Step | None = None  # with only this fault; None if the job cannot run with it
    excluded: Step | None = None  # without the faulty node

    @property
    def gain_of_excluding(self) -> float:
        """The throughput without the node, divided by that with it."""
        if not (self.kept and self.excluded):
            return math.nan
        return self.excluded.nodes / self.excluded.step_ms * self.kept.step_ms / self.kept.nodes


@dataclass
class Costs:
    """The job and its steps. `faults` is ordered with the most costly first."""

    faults: dict[Fault, Cost]
    job: str = ""
    unit: str = "GPU"
    ranks_per_node: int = 0
    tokens_per_rank: int = 0
    steps: dict[str, Step] = field(default_factory=dict)
    lost_hours_per_day: float = math.nan
    hours_per_day: int = 0  # of all ranks


class _Training:
    """A run of the training notebook, from which other cases are forecast."""

    def __init__(self, stage: Stage, predict: Predict, parallelism: str | None = None) -> None:
        self.stage, self._predict, self._tables = stage, predict, dict(stage.result.tables)
        self.setup = self._tables["workload"].iloc[0]
        summary = self._tables["summary"].sort_values("step_ms").set_index("parallelism")
        self.parallelism = parallelism or summary.index[0]
        self.compute_ms, measured_ms = summary.loc[self.parallelism, ["compute_ms", "step_ms"]]
        nodes, self._correction = int(self.setup["nodes"]), 1.0
        self.step = self.forecast(nodes)
        if pd.notna(measured_ms):  # a forecast starts from the measured step, to cancel its bias
            self._correction = measured_ms / self.step.step_ms
            self.step = Step(nodes, measured_ms, "measured")

    def forecast(self, nodes: int, bandwidth: float = 1, compute: float = 1) -> Step:
        if math.isnan(bandwidth * compute):
            return Step(nodes, math.nan, "forecast")
        predicted = self._predict(self._tables, self.parallelism, nodes, bandwidth, compute)
        return Step(nodes, predicted["step_ms"] * self._correction, "forecast")

    def is_slowed_by(self, fault: Fault) -> bool:
        """Whether this run's step includes the effect of a fault."""
        if self.stage.hosts:
            return not fault.node or fault.node in self.stage.hosts
        # A forecast assumes healthy GPUs. Its logs have a slow link only if their collectives do.
        stages = {symptom.stage.notebook for symptom in fault.symptoms if symptom.stage}
        return fault.cause == "network" and "collectives" in stages

    def slowdown(self, hosts: set[str]) -> float:
        """How much longer these nodes' slowest rank computes than a typical rank."""
        ranks = self._tables["ranks"]
        return max([1, *ranks.loc[ranks["host"].isin(hosts), "slowdown"]])


def price(diagnosis: Diagnosis, predict: Predict) -> Costs:
    """Work out what each fault costs the job that the training stage ran.

    predict: `rackbook.training.predict_step`.

    The result has `steps` (now, repaired, and without the bad nodes), `lost_hours_per_day`, and
    `faults`, which maps each fault to its cost, the most costly first.
    """
    runs, faults, bad = diagnosis.stages.of("training"), diagnosis.faults, set(diagnosis.bad)
    if not runs:
        return Costs(dict.fromkeys(faults, Cost()))
    whole = _Training(runs[0], predict)
    # A run on one node shows nothing of the network.
    healthy = (it for it in runs if len(it.hosts) > 1 and not it.hosts & bad)
    healthy = (it for it in healthy if it is not whole.stage and _is_alike(it, whole))
    base = next((_Training(it, predict, whole.parallelism) for it in healthy), whole)
    nodes = whole.step.nodes + len(bad - whole.stage.hosts if whole.stage.hosts else ())
    slowing = [fault for fault in faults if (fault.bandwidth_share, fault.compute_share) != (1, 1)]

    in_base, in_whole = (list(filter(run.is_slowed_by, slowing)) for run in (base, whole))

    # The scales that turn the run `base` into a cluster with no fault.
    bandwidth = 1 / _worst([fault.bandwidth_share for fault in in_base])
    slow_hosts = {fault.node for fault in in_whole if fault.node and fault.compute_share != 1}
    compute = base.compute_ms / whole.compute_ms * whole.slowdown(slow_hosts)
    compute /= _worst([fault.compute_share for fault in in_whole if not fault.node])

    def step_with(present: list[Fault], nodes: int) -> Step:
        """The step with only these faults. It is the measured one, if a run had exactly them."""
        for run, its_faults in [(whole, in_whole), (base, in_base)]:
            if (present, nodes) == (its_faults, run.step.nodes):
                return run.step
        return base.forecast(
            nodes,
            bandwidth * _worst([fault.bandwidth_share for fault in present]),
            compute * _worst([fault.compute_share for fault in present]),
        )

    repaired, per_node = step_with([], nodes), int(whole.setup["ranks_per_node"])
    # The training run may have been on other nodes, or may be only a forecast.
    unseen = [it for it in slowing if it not in in_whole and it.cause not in _UNUSABLE]
    added = {it.node for it in unseen if it.node and whole.stage.hosts}
    now = step_with(in_whole + unseen, whole.step.nodes + len(added))

    def cost(fault: Fault) -> Cost:
        excluded = step_with([], nodes - 1) if fault.node and nodes > 1 else None
        kept = step_with([fault] if fault in slowing else [], nodes)
        if fault in in_whole:  # one fault cannot cost more than all of them were measured to
            kept = kept._replace(step_ms=min(kept.step_ms, whole.step.step_ms))
        hours = _lost_hours(kept, repaired, per_node)
        if fault.node and fault.cause in _UNUSABLE:
            return Cost(max(24 * per_node, _or_zero(hours)), None, excluded)
        return Cost(hours, kept, excluded) if fault in slowing else Cost()

    costs = {fault: cost(fault) for fault in faults}
    steps = {"now": now} | ({"repaired": repaired} if faults else {})
    if bad and not base.stage.hosts & bad and base is not whole:
        steps["without the bad nodes"] = base.step
    setup = whole.setup
    return Costs(
        dict(sorted(costs.items(), key=lambda item: -_or_zero(item[1].lost_hours_per_day))),
        f"the {setup['model']} model ({setup['parameters']:,} parameters) under "
        f"{whole.parallelism}, with {count(setup['tokens_per_rank'], 'token')} per rank and step",
        "rank" if setup["device"] == "cpu" else "GPU",
        per_node,
        int(setup["tokens_per_rank"]),
        steps,
        max(
            [
                _lost_hours(now, repaired, per_node),
                *(it.lost_hours_per_day for it in costs.values()),
            ]
        ),
        24 * per_node * nodes,
    )


def _is_alike(stage: Stage, other: _Training) -> bool:
    """Whether a run trained the same job."""
    names = ["parameters", "tokens_per_rank", "ranks_per_node", "dtype", "checkpointing"]
    is_same = stage.table("workload").iloc[0][names].equals(other.setup[names])
    return bool(is_same) and other.parallelism in set(stage.table("summary")["parallelism"])


def _worst(shares: list[float]) -> float:
    """The lowest share, which is NaN if any is unknown."""
    return math.nan if any(map(math.isnan, shares)) else min(shares, default=1)


def _lost_hours(slow: Step, repaired: Step, per_node: int) -> float:
    """The hours per day for which all repaired ranks could idle and still do as much work."""
    share = slow.nodes / slow.step_ms * repaired.step_ms / repaired.nodes
    return share if math.isnan(share) else 24 * per_node * repaired.nodes * max(0, 1 - share)


def _or_zero(hours: float) -> float:
    return 0 if math.isnan(hours) else hours
