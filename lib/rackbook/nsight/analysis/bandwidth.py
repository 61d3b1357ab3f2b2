"""The bus bandwidth of the job's collectives, compared with a benchmark on the same network."""

import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rackbook.inputs.nccl_conventions import COLLECTIVES, bus_factor
from rackbook.nsight.analysis.activity import exposed_end
from rackbook.nsight.analysis.profile import Profile
from rackbook.prose import count
from rackbook.record.tables import typed

SAME, ASSUMED, NEAR = "same", "same ranks, nodes unknown", "same links, other size"
_OUT_OF_RANGE = "lacks this size"
_NOTES = {
    SAME: "",
    ASSUMED: "The baseline is assumed to have the same number of nodes.",
    NEAR: "The baseline has the same ranks per node, but a different number of nodes.",
    _OUT_OF_RANGE: "Some message sizes are outside the range of the baseline.",
}

COLUMNS = {
    "collective": "string",
    "group_size": "int64",
    "nodes": "Int64",  # empty if ranks are missing, or their hosts are unknown
    "bytes": "int64",  # as nccl-tests counts them
    "calls": "int64",
    # if false, the transfer may include waiting: the bandwidth is a lower bound
    "complete": "bool",
    "transfer_us": "float64",
    "busbw_gb_s": "float64",
    "busbw_low_gb_s": "float64",  # the 10th and 90th percentile of the calls
    "busbw_high_gb_s": "float64",
    "baseline": "string",  # how well its layout matches the job's, or why there is no value
    "baseline_ranks": "Int64",
    "baseline_nodes": "Int64",
    "baseline_busbw_gb_s": "float64",
    "percent_of_baseline": "float64",
    # Seconds per step, as the mean over all ranks, so that the rows add up.
    "transfer_s": "float64",
    "wait_s": "float64",
    "excess_s": "float64",  # transfer beyond the baseline's
    "exposed_cost_s": "float64",  # the part of the excess that compute does not overlap
    "note": "string",  # `baseline` as a sentence, or empty if the layouts are the same
}
_MAX_SIZES = 48  # per collective. More sizes, as in a mixture of experts, are put into bins.
_ROUNDING = 1.02  # a benchmark rounds sizes down to fit its ranks


def by_size(profile: Profile) -> pd.DataFrame:
    """The collective kernels whose bus bandwidth can be computed, each with its binned `size`."""
    rows = profile.matched.launches
    rows = rows[(rows["bytes"] > 0) & (rows["group_size"] > 1) & (rows["transfer_ns"] > 0)]
    rows = rows[rows["operation"].isin(COLLECTIVES)]
    many = rows.groupby("operation", observed=True)["bytes"].transform("nunique") > _MAX_SIZES
    step = 2 ** (np.floor(np.log2(rows["bytes"])) - 2).clip(lower=0)
    # Calls at the edge of a capture lack some ranks, but ran on the same nodes as the others.
    seen = rows["nodes"].where(rows["complete"] & (rows["nodes"] > 0))
    return rows.assign(
        size=rows["bytes"].mask(many, (rows["bytes"] / step).round() * step),
        layout=seen.groupby(rows["communicator"], observed=True).transform("max").fillna(0),
    )


def compare_with_baseline(profile: Profile, baseline: pd.DataFrame | None) -> pd.DataFrame:
    """One row per collective, layout and size, with the job's and the baseline's bus bandwidth."""
    rows = []
    keys = ["operation", "group_size", "layout", "size"]
    for (collective, ranks, nodes, size), own in by_size(profile).groupby(keys, observed=True):
        reliable = own[own["complete"]] if own["complete"].any() else own
        calls = reliable.drop_duplicates("call")
        rates = calls["bytes"] / calls["transfer_ns"] * bus_factor(collective, ranks)
        # A single median would hide one slow communicator among fast ones.
        groups = calls.assign(rate=rates).groupby("communicator", observed=True)
        usual, usual_ns = (groups[name].transform("median") for name in ("rate", "transfer_ns"))
        row = {
            "collective": collective,
            "group_size": ranks,
            "nodes": nodes or None,
            "bytes": size,
            "calls": len(calls),
            "complete": own["complete"].any(),
            "transfer_us": usual_ns.mean() / 1e3,
            "busbw_gb_s": 1 / (1 / usual).mean(),
            "busbw_low_gb_s": rates.quantile(0.1),
            "busbw_high_gb_s": rates.quantile(0.9),
        }
        # A call that lacks some ranks counts as a median call, because its time includes waiting.
        is_partial = ~own.index.isin(reliable.index)
        transfer = own["transfer_ns"].mask(
            is_partial, own["transfer_ns"].clip(upper=int(calls["transfer_ns"].median()))
        )
        row["transfer_s"] = profile.per_step(own, transfer) / 1e9
        row["wait_s"] = profile.per_step(own, own["kernel_ns"] - transfer) / 1e9
        if baseline is not None:
            row |= _compare_size(baseline, row, own.assign(transfer_ns=transfer), profile)
        rows.append(row | {"note": _note(row.get("baseline", SAME))})
    table = typed(rows, COLUMNS)
    order = ["exposed_cost_s", "transfer_s"]
    return table.sort_values(order, ascending=False, ignore_index=True)


def _note(match: str) -> str:
    reason = match.replace("is of other links:", "has a different layout:")
    return _NOTES.get(match, f"The baseline {reason}.")


def _compare_size(
    baseline: pd.DataFrame, row: dict[str, Any], own: pd.DataFrame, profile: Profile
) -> dict[str, Any]:
    curves = baseline[baseline["collective"] == row["collective"]]
    if curves.empty:
        return {"baseline": f"has no {row['collective']}"}
    if (curves := curves[curves["on_cpu"] == profile.on_cpu]).empty:
        return {"baseline": f"is not from {'CPU' if profile.on_cpu else 'GPU'}s"}
    seen = int(own["nodes"].max())
    fits = {
        (ranks, nodes): _layout_match(row["group_size"], row["nodes"], seen, ranks, nodes)
        for ranks, nodes in curves.groupby(["ranks", "nodes"]).groups
    }
    order = [SAME, ASSUMED, NEAR, None]
    ranks, nodes = min(fits, key=lambda at: (order.index(fits[at]), abs(at[0] - row["group_size"])))
    curve = curves[(curves["ranks"] == ranks) & (curves["nodes"] == nodes)]
    found = {"baseline_ranks": ranks, "baseline_nodes": nodes or None}
    if not curve["bytes"].min() / _ROUNDING <= row["bytes"] <= curve["bytes"].max() * _ROUNDING:
        return found | {"baseline": _OUT_OF_RANGE}

    def baseline_busbw(size: Any) -> Any:
        rates = curve["bytes"] / curve["time_us"] / 1e3 * bus_factor(row["collective"], ranks)
        return np.exp(np.interp(np.log(size), np.log(curve["bytes"]), np.log(rates)))

    if ranks < 2:
        return found | {"baseline": "has one rank, and so no link"}
    found["baseline_busbw_gb_s"] = baseline_busbw(row["bytes"])
    if not (fit := fits[ranks, nodes]):
        return found | {"baseline": f"is of other links: {layout(ranks, nodes)}"}
    ideal = (
        own["bytes"]
        * bus_factor(row["collective"], row["group_size"])
        / baseline_busbw(own["bytes"])
    )
    over = own["transfer_ns"] - ideal
    # Faster calls offset slower ones. Otherwise, random variation alone would count as a cost.
    excess = over.clip(lower=0) * max(0, over.sum()) / max(1, over.clip(lower=0).sum())
    return found | {
        "baseline": fit,
        "percent_of_baseline": 100 * row["busbw_gb_s"] / found["baseline_busbw_gb_s"],
        "excess_s": profile.per_step(own, excess) / 1e9,
        "exposed_cost_s": profile.per_step(own, exposed_end(own, excess)) / 1e9,
    }


def _layout_match(
    ranks: int, nodes: int | None, seen: int, their_ranks: int, their_nodes: int
) -> str | None:
    """Whether two layouts use the same links. The job is known to use at least `seen` nodes."""
    if not nodes or not their_nodes:
        return ASSUMED if ranks == their_ranks and seen <= (their_nodes or seen) else None
    if (ranks, nodes) == (their_ranks, their_nodes):
        return SAME
    # Across nodes, bus bandwidth depends on the NICs used per node, and hardly on the node count.
    alike = min(nodes, their_nodes) > 2 and ranks * their_nodes == their_ranks * nodes
    return NEAR if alike else None


def layout(ranks: int, nodes: Any) -> str:
    known = pd.notna(nodes) and nodes
    return count(int(ranks), "rank") + (f" on {count(int(nodes), 'node')}" if known else "")


def commands(rates: pd.DataFrame, *, on_cpu: bool) -> Iterator[tuple[str, str]]:
    """For each layout of ranks, the command that measures a baseline at exactly the job's sizes."""
    for (ranks, nodes), own in rates.groupby(["group_size", "nodes"], dropna=False, sort=False):
        sizes = sorted(set(own["bytes"]))
        values = {"collectives": ",".join(own["collective"].unique())}
        values["sizes"] = ",".join(map(str, sizes))
        if any(size % 4 for size in sizes):  # float32 would round these sizes down
            values["dtype"] = "uint8" if any(size % 2 for size in sizes) else "bfloat16"
        values |= {"device": "cpu"} if on_cpu else {}
        batch = []
        if pd.notna(nodes) and ranks % nodes == 0:
            values["ranks_per_node"] = ranks // nodes
            batch = ["--slurm", f"--nodes={nodes}"] if nodes > 1 else []
            batch += [f"--gpus-per-node={ranks // nodes}"] if batch and not on_cpu else []
        options = [word for name, value in values.items() for word in ("-p", f"{name}={value}")]
        command = shlex.join(["rackbook", "run", "collectives", *options, *batch])
        yield layout(ranks, nodes), command
