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
_UNMEASURED_MARGIN = 0.25  # a stated efficiency is a guess: 40% stands for about 32 to 53%
_SIZE_RATIO = 2  # how far a message may be outside the measured sizes without a warning

_MESSAGE_COLUMNS = {
    **dict.fromkeys(["phase", "collective", "group"], "string"),
    **dict.fromkeys(["ranks", "nodes", "bytes", "calls"], "int64"),
    **dict.fromkeys(["total_ms", "low_ms", "high_ms"], "float64"),
    "basis": "string",
}
# What the time of a message rests on, from the best evidence to the worst.
_BASES = (
    "same layout",
    "other layout",
    "network only",
    "other collective",
    "other sizes",
    "link rate",
)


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

    def rails(self, message: Message) -> float:
        """The rails of a node run at once, and together load its links like one larger group."""
        return self.ranks / self.nodes if message.group == "rail" and self.nodes > 1 else 1

    def basis(self, message: Message) -> str:
        if (message.nodes > 1) != (self.nodes > 1):
            return "link rate" if message.nodes > 1 else "network only"
        size = message.bytes * self.rails(message)
        if not self.sizes[0] / _SIZE_RATIO <= size <= self.sizes[-1] * _SIZE_RATIO:
            return "other sizes"
        if self.collective != message.collective:
            return "other collective"
        is_same = (self.ranks, self.nodes) == (message.ranks, message.nodes)
        return "same layout" if is_same else "other layout"


def setup_of(tables: Tables) -> dict[str, Any]:
    """The single row of the `workload` table."""
    if not isinstance(tables, Mapping) or "workload" not in tables:
        raise UsageError(
            "this needs all tables of a training run. Pass `measure(...).tables` or "
            "`rackbook.load(folder).tables`."
        )
    (setup,) = tables["workload"].to_dict("records")
    return dict(setup)


class _Predictor:
    def __init__(self, tables: Tables) -> None:
        self.setup = setup_of(tables)
        self.work = Workload.from_row(self.setup)
        self.compute = tables["summary"].dropna(subset="compute_ms").set_index("parallelism")
        rows = tables["collectives"].sort_values("bytes")
        self.curves = []
        for (collective, ranks, nodes), own in rows.groupby(["collective", "ranks", "nodes"]):
            sizes, times_ms = own["bytes"].to_numpy(float), own["time_us"].to_numpy(float) / 1e3
            self.curves.append(_Curve(collective, ranks, nodes, sizes, times_ms))

    def _range(self, curve: _Curve, message: Message) -> tuple[np.ndarray, np.ndarray]:
        """The latency and the transfer time of a message, each as (lowest, likely, highest)."""
        collective, factor = message.collective, bus_factor(curve.collective, curve.ranks)
        rails = curve.rails(message)
        size, ranks = message.bytes * rails, message.ranks * rails
        transfer = np.array(
            [curve.transfer_ms(it) for it in (size, size, max(size, curve.sizes[0]))]
        )
        transfer *= bus_factor(collective, message.ranks) / factor
        measured = curve.latency_ms * bus_factor(collective, curve.ranks) / factor
        ring = likely = measured * (ranks - 1) / (curve.ranks - 1)
        if collective == "all_reduce" and self.work.device != "cpu":
            # NCCL can use a tree. It has less latency, and on few nodes also less traffic per link.
            likely = measured * math.log(ranks) / math.log(curve.ranks)
            if message.group == "all" and message.nodes > curve.nodes > 1:
                traffic = bus_factor(collective, message.nodes) / bus_factor(
                    collective, curve.nodes
                )
                transfer[2] *= traffic
        return np.array([min(measured, ring, likely), likely, max(ring, likely)]), transfer

    def _time(self, message: Message, bandwidth_scale: float) -> tuple[np.ndarray, str]:
        """The lowest, likely and highest time of a message, and the basis of these."""
        curve = min(self.curves, key=lambda curve: curve.distance(message), default=None)
        latency, transfer = self._range(curve, message) if curve else (np.zeros(3), np.zeros(3))
        basis = curve.basis(message) if curve else "link rate"
        if basis == "link rate":
            sharing = self.work.ranks_per_node if message.group == "rail" else 1
            sent = message.bytes * sharing * bus_factor(message.collective, message.ranks)
            at_link_rate = sent * 8 / self.setup["link_gbit_s"] / 1e6
            # A network that was never measured may be far below its link rate.
            transfer = np.maximum(transfer, at_link_rate * np.array([1, 1, 2]))
        return latency + transfer / bandwidth_scale, basis

    def messages(self, parallelism: str, nodes: int, scale: float) -> list[dict[str, Any]]:
        rows = []
        for message, calls in Counter(self.work.messages(parallelism, nodes)).items():
            times, basis = self._time(message, scale if message.nodes > 1 or nodes == 1 else 1)
            totals = dict(zip(["low_ms", "total_ms", "high_ms"], times * calls, strict=True))
            rows.append(message._asdict() | totals | {"calls": calls, "basis": basis})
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
        margin = MARGIN if self.setup["measured"] else _UNMEASURED_MARGIN
        basis = max((it["basis"] for it in messages), key=_BASES.index, default=_BASES[0])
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
            "extrapolated": is_changed or basis != _BASES[0] or not self.setup["measured"],
            "basis": basis,
        }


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
    return pd.DataFrame(predictor.parts(name, n, scale, compute_scale) for name, n, scale in cases)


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
