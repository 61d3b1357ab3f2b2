"""Predicting a step from its compute time and the times of its collectives."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.nccl_conventions import bus_factor
from rackbook.prose import suggest
from rackbook.record.tables import typed
from rackbook.training.workload import Message, Workload

Tables = Mapping[str, pd.DataFrame]

# Published predictors that start from measured inputs are wrong by about this much.
MARGIN = 0.1
# A stated efficiency is a guess: 40% stands for about 32 to 53%.
UNMEASURED_MARGIN = 0.25
_MAX_SIZE_RATIO = 2  # a message may be this much larger than the largest measured one

_MESSAGE_COLUMNS = {
    **dict.fromkeys(["phase", "collective", "group"], "string"),
    **dict.fromkeys(["ranks", "nodes", "bytes", "calls"], "int64"),
    **dict.fromkeys(["total_ms", "low_ms", "high_ms"], "float64"),
    "basis": "string",
}
# What the time of a message rests on, from the best evidence to the worst.
BASES = ("same layout", "other layout", "other collective", "smaller messages", "link rate")


@dataclass(frozen=True)
class _Curve:
    """The measured time of one collective on one layout of ranks, by message size."""

    collective: str
    ranks: int
    nodes: int
    sizes: np.ndarray
    times_ms: np.ndarray

    @property
    def latency_ms(self) -> float:
        """The time of the smallest message, less its transfer at the rate of the largest."""
        transfer = self.sizes[0] * self.times_ms[-1] / self.sizes[-1]
        return float(np.clip(self.times_ms[0] - transfer, 0, self.times_ms.min()))

    def transfer_ms(self, size: float) -> float:
        transfers = self.times_ms - self.latency_ms
        within = np.interp(size, [0, *self.sizes], [0, *transfers])
        return float(within * max(1, size / self.sizes[-1]))

    def distance(self, message: Message) -> tuple[bool, bool, bool, float]:
        """A sort key. The kind of link matters most, and then the collective."""
        return (
            (self.nodes > 1) != (message.nodes > 1),
            self.collective != message.collective,
            self.ranks * message.nodes != message.ranks * self.nodes,
            abs(math.log(self.ranks / message.ranks)),
        )


class _Predictor:
    def __init__(self, tables: Tables) -> None:
        (self.setup,) = tables["workload"].to_dict("records")
        self.work = Workload.from_row(self.setup)
        self.compute = tables["summary"].dropna(subset="compute_ms").set_index("parallelism")
        rows = tables["collectives"].sort_values("bytes")
        self.curves = [
            _Curve(*layout, own["bytes"].to_numpy(float), own["time_us"].to_numpy(float) / 1e3)
            for layout, own in rows.groupby(["collective", "ranks", "nodes"])
        ]

    def _scaled(self, curve: _Curve, message: Message) -> tuple[float, float, float, float]:
        """The usual and the worst latency and transfer time of a message, from a similar one."""
        collective, ranks = message.collective, message.ranks
        factor = bus_factor(curve.collective, curve.ranks)
        # The rails of a node run at once, and together load its links like one larger group.
        rails = curve.ranks / curve.nodes if message.group == "rail" and curve.nodes > 1 else 1
        transfer = curve.transfer_ms(message.bytes * rails) * bus_factor(collective, ranks) / factor
        latency = curve.latency_ms * bus_factor(collective, curve.ranks) / factor
        if rails > 1:
            ranks = round(ranks * rails)
        ring = latency * (ranks - 1) / (curve.ranks - 1)
        if collective != "all_reduce" or self.work.device == "cpu":
            return ring, ring, transfer, transfer
        # NCCL can use a tree. That has less latency, and on few nodes also less traffic per link.
        tree = latency * math.log(ranks) / math.log(curve.ranks)
        traffic = 1.0
        if min(curve.nodes, message.nodes) > 1 and message.group == "all":
            traffic = bus_factor(collective, message.nodes) / bus_factor(collective, curve.nodes)
        return tree, max(tree, ring), transfer, transfer * max(1, traffic)

    def _time(self, message: Message, bandwidth_scale: float) -> dict[str, Any]:
        latency = worst_latency = transfer = worst_transfer = best_latency = 0.0
        basis = "link rate"
        curve = min(self.curves, key=lambda curve: curve.distance(message), default=None)
        if curve:
            latency, worst_latency, transfer, worst_transfer = self._scaled(curve, message)
            best_latency = min(latency, curve.latency_ms)
            basis = _basis(curve, message)
        if basis == "link rate":
            sharing = self.work.ranks_per_node if message.group == "rail" else 1
            sent = message.bytes * sharing * bus_factor(message.collective, message.ranks)
            transfer = max(transfer, sent * 8 / self.setup["link_gbit_s"] / 1e6)
            worst_transfer = 2 * transfer  # a network that was never measured may be much slower
        return {
            "total_ms": latency + transfer / bandwidth_scale,
            "low_ms": best_latency + transfer / bandwidth_scale,
            "high_ms": worst_latency + worst_transfer / bandwidth_scale,
            "basis": basis,
        }

    def messages(self, parallelism: str, nodes: int, scale: float) -> list[dict[str, Any]]:
        rows = []
        for message, calls in Counter(self.work.messages(parallelism, nodes)).items():
            is_scaled = message.nodes > 1 or nodes == 1
            one = self._time(message, scale if is_scaled else 1)
            totals = {name: one[name] * calls for name in ("total_ms", "low_ms", "high_ms")}
            rows.append(message._asdict() | {"calls": calls} | one | totals)
        return rows

    def parts(
        self, parallelism: str, nodes: int, bandwidth_scale: float, compute_scale: float
    ) -> dict[str, Any]:
        if parallelism not in self.compute.index:
            hint = suggest(parallelism, self.compute.index)
            raise UsageError(f"this run has no compute time for {parallelism!r}. {hint}")
        if nodes < 1 or nodes % 1 or not (bandwidth_scale > 0 and compute_scale > 0):
            raise UsageError("nodes must be a whole number from 1, and each scale above 0.")
        work, own = self.work, self.compute.loc[parallelism]
        shard_ratio = work.shards(parallelism, own["nodes"]) / work.shards(parallelism, nodes)
        compute = {
            "forward_ms": own["forward_ms"] / compute_scale,
            "backward_ms": own["backward_ms"] / compute_scale,
            "optimizer_ms": own["optimizer_ms"] * shard_ratio / compute_scale,
        }
        compute_ms = sum(compute.values())
        messages = self.messages(parallelism, nodes, bandwidth_scale)
        communication = {
            f"{phase}_comm_ms": math.fsum(it["total_ms"] for it in messages if it["phase"] == phase)
            for phase in ("forward", "backward", "serial")
        }
        comm_ms = sum(communication.values())
        serial = sum(it["low_ms"] for it in messages if it["phase"] == "serial")
        hidden = sum(it["low_ms"] for it in messages) - serial
        margin = MARGIN if self.setup["measured"] else UNMEASURED_MARGIN
        basis = max((it["basis"] for it in messages), key=BASES.index, default=BASES[0])
        is_changed = (nodes, bandwidth_scale, compute_scale) != (own["nodes"], 1, 1)
        return {
            "parallelism": parallelism,
            "nodes": nodes,
            "ranks": nodes * work.ranks_per_node,
            "bandwidth_scale": float(bandwidth_scale),
            **compute,
            **communication,
            "compute_ms": compute_ms,
            "comm_ms": comm_ms,
            "low_ms": (max(compute_ms, hidden) + serial) * (1 - margin),
            "high_ms": (compute_ms + sum(it["high_ms"] for it in messages)) * (1 + margin),
            "limit": "network" if comm_ms > compute_ms else "compute",
            "fits": work.memory_bytes(parallelism, nodes) <= self.setup["memory_bytes"],
            "extrapolated": is_changed or basis != BASES[0] or not self.setup["measured"],
            "basis": basis,
        }


def _basis(curve: _Curve, message: Message) -> str:
    if message.nodes > 1 and curve.nodes == 1:
        return "link rate"
    if message.bytes > _MAX_SIZE_RATIO * curve.sizes[-1]:
        return "smaller messages"
    if curve.collective != message.collective:
        return "other collective"
    is_same = (curve.ranks, curve.nodes) == (message.ranks, message.nodes)
    return "same layout" if is_same else "other layout"


def message_times(tables: Tables, parallelism: str, nodes: int) -> pd.DataFrame:
    """List the collectives of one step on `nodes` nodes, with their predicted times.

    There is one row per `phase`, `collective`, `group` and size in `bytes`, with the number of
    `calls`, their `total_ms`, and the `basis` of that time. `tables` is as for `predict_step`.
    """
    return typed(_Predictor(tables).messages(parallelism, nodes, 1), _MESSAGE_COLUMNS)


def step_parts(
    tables: Tables,
    nodes: Iterable[int],
    bandwidth_scales: Iterable[float] = (1,),
    compute_scale: float = 1,
) -> pd.DataFrame:
    """Predict the parts of a step, with one row per parallelism, node count and bandwidth scale.

    The arguments are as for `predict_step`. The columns are:

    forward_ms, backward_ms, optimizer_ms: the slowest rank's local work. `compute_ms` is the sum.
    forward_comm_ms, backward_comm_ms: the collectives that can overlap with each pass.
    serial_comm_ms: the collectives that cannot overlap. `comm_ms` is the sum of all three.
    low_ms, high_ms: the range of the step, from full overlap to none.
    limit: `compute` or `network`, whichever takes longer.
    fits: whether the model fits in memory.
    extrapolated, basis: whether this case differs from the measured one, and on what it rests.
    """
    predictor = _Predictor(tables)
    cases = product(predictor.compute.index, sorted(set(nodes)), bandwidth_scales)
    return pd.DataFrame(predictor.parts(*case, compute_scale) for case in cases)


def predict_step(
    tables: Tables,
    parallelism: str,
    nodes: int,
    bandwidth_scale: float = 1,
    compute_scale: float = 1,
) -> dict[str, Any]:
    """Predict a training step on `nodes` nodes, with the same batch per rank.

    tables: those of a training run, such as `rackbook.load(folder).tables`. The measured step time
        is not used.
    bandwidth_scale: multiplies the bandwidth between nodes, or inside the node if there is one.
    compute_scale: multiplies the speed of the slowest rank. 0.5 doubles the compute time.

    Returns `step_ms`, its range `low_ms` to `high_ms`, and the other columns of `step_parts`.
    """
    parts = _Predictor(tables).parts(parallelism, nodes, bandwidth_scale, compute_scale)
    forward = max(parts["forward_ms"], parts["forward_comm_ms"])
    backward = max(parts["backward_ms"], parts["backward_comm_ms"])
    return {"step_ms": forward + backward + parts["serial_comm_ms"] + parts["optimizer_ms"]} | parts
