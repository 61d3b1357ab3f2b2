"""The job's collectives, held against what a benchmark gets from the same fabric."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.nccl_conventions import COLLECTIVES, bus_factor
from rackbook.inputs.paths import Paths, find_files
from rackbook.nsight.activity import exposed_end
from rackbook.nsight.profile import Profile
from rackbook.prose import count
from rackbook.record import earlier
from rackbook.record.folder import RunFolder
from rackbook.record.result import load
from rackbook.record.tables import typed

SAME, ASSUMED, NEAR = "same", "same ranks, nodes unknown", "same links, other size"

COLUMNS = {
    "collective": "string",
    "group_size": "int64",
    "nodes": "Int64",  # empty where members are missing, or their hosts unknown
    "bytes": "int64",  # as nccl-tests counts them
    "calls": "int64",
    "complete": "bool",  # else the transfer may hold waiting, and the bandwidth is a floor
    "transfer_us": "float64",
    "busbw_gb_s": "float64",
    "busbw_low_gb_s": "float64",  # the 10th and 90th percentile of the calls
    "busbw_high_gb_s": "float64",
    "baseline": "string",  # how well its layout fits the job's, or why there is no figure
    "baseline_ranks": "Int64",
    "baseline_nodes": "Int64",
    "baseline_busbw_gb_s": "float64",
    "percent_of_baseline": "float64",
    # Seconds a step, as the mean over all ranks, so that rows add up.
    "transfer_s": "float64",
    "wait_s": "float64",
    "excess_s": "float64",  # transfer beyond the baseline's
    "exposed_cost_s": "float64",  # the part of that which no compute hid
}
_MOST_SIZES = 48  # of one collective. More, as in a mixture of experts, are put in bins.
_ROUNDING = 1.02  # a benchmark rounds sizes down to fit its ranks


def read_baseline(
    paths: Paths | None, read_logs: Callable[[Any], pd.DataFrame]
) -> pd.DataFrame | None:
    """The median time at each size and layout, from collectives' run folders and from logs.

    `read_logs` is `rackbook.collectives.read_logs`.
    """
    if not paths:
        return None
    found = find_files(paths)
    folders, others = earlier.among(found)
    runs = [turn for turns in folders.values() for turn in turns]
    # What else lies in a run's folder is no log.
    roots = {folder.parent for folder in folders if RunFolder(folder.parent).plan.exists()}
    logs = [path for path in others if roots.isdisjoint(path.resolve().parents)]
    parts = [rows for run in runs if (rows := _measured_in(run)) is not None]
    if runs and not parts:
        raise UsageError(f"baseline: {runs[0]} is not a result of the collectives notebook.")
    if logs:
        parts.append(_of_one_group(read_logs(logs)).assign(on_cpu=False))
    rows = pd.concat(parts)
    rows = rows[(rows["bytes"] > 0) & (rows["wrong"].fillna(0) == 0) & rows["ranks"].notna()]
    # Some logs print the host's time, or none, and all print too few digits of a small bandwidth.
    rows["time_us"] = rows["time_us"].fillna(rows["bytes"] / rows["algbw_gb_s"] / 1e3)
    rows = rows[np.isfinite(rows["time_us"]) & (rows["time_us"] > 0)]
    if rows.empty:
        raise UsageError(
            f"baseline: {found[0]} has no correct figures from a known number of ranks. Give a "
            "whole log, with its list of devices."
        )
    keys = ["collective", "on_cpu", "ranks", "nodes", "bytes"]
    return rows.fillna({"nodes": 0}).groupby(keys)["time_us"].median().reset_index()


def _of_one_group(rows: pd.DataFrame) -> pd.DataFrame:
    """Without the runs whose ranks were split into groups, which their bus factor gives away."""
    factors = list(map(bus_factor, rows["collective"], rows["ranks"].astype(float)))
    apart = (rows["busbw_gb_s"] - rows["algbw_gb_s"] * factors).abs()
    odd = (apart > 0.02 + 0.002 * rows["busbw_gb_s"]) & rows["collective"].isin(COLLECTIVES)
    split = odd.groupby([rows["source"], rows["section"]]).transform("any")
    if len(rows) and split.all():
        raise UsageError(
            f"baseline: {rows['source'].iloc[0]} is not of all its ranks in one group. Run "
            "`rackbook run collectives -p logs=...` on it, and give that run's folder."
        )
    return rows[~split]


def _measured_in(folder: Path) -> pd.DataFrame | None:
    tables = load(folder).tables
    if "launches" not in tables:
        return None
    if not {"group_size", "algbw_gb_s", "gpu"} <= set(rows := tables["launches"]):
        return None
    size = rows["group_size"].fillna(rows["ranks"])
    # A log of several groups does not say how many of its nodes each lay on.
    nodes = rows["nodes"].where((size == rows["ranks"]) | (rows["nodes"] == 1))
    return rows.assign(ranks=size, nodes=nodes, on_cpu=rows["gpu"].isin(["CPU"]))


def by_size(profile: Profile) -> pd.DataFrame:
    """The launches whose bus bandwidth can be known, each with the `size` that it counts under."""
    rows = profile.matched.launches
    rows = rows[(rows["bytes"] > 0) & (rows["group_size"] > 1) & (rows["transfer_ns"] > 0)]
    rows = rows[rows["operation"].isin(COLLECTIVES)]
    many = rows.groupby("operation", observed=True)["bytes"].transform("nunique") > _MOST_SIZES
    step = 2 ** (np.floor(np.log2(rows["bytes"])) - 2).clip(lower=0)
    # Calls at the edge of a capture lack members, and lie on the same nodes as the rest.
    seen = rows["nodes"].where(rows["complete"] & (rows["nodes"] > 0))
    return rows.assign(
        size=rows["bytes"].mask(many, (rows["bytes"] / step).round() * step),
        layout=seen.groupby(rows["communicator"], observed=True).transform("max").fillna(0),
    )


def against_baseline(profile: Profile, baseline: pd.DataFrame | None) -> pd.DataFrame:
    """One row for each collective, layout and size: the job's bus bandwidth and the baseline's."""
    rows = []
    keys = ["operation", "group_size", "layout", "size"]
    for (collective, ranks, nodes, size), own in by_size(profile).groupby(keys, observed=True):
        sure = own[own["complete"]] if own["complete"].any() else own
        calls = sure.drop_duplicates("call")
        rates = calls["bytes"] / calls["transfer_ns"] * bus_factor(collective, ranks)
        # One median would hide a slow group among quick ones.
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
        # A call that lacks members counts as the usual one, since its own time holds waiting.
        unsure = ~own.index.isin(sure.index)
        transfer = own["transfer_ns"].mask(
            unsure, own["transfer_ns"].clip(upper=int(calls["transfer_ns"].median()))
        )
        row["transfer_s"] = profile.per_step(own, transfer) / 1e9
        row["wait_s"] = profile.per_step(own, own["kernel_ns"] - transfer) / 1e9
        if baseline is not None:
            row |= _held_against(baseline, row, own.assign(transfer_ns=transfer), profile)
        rows.append(row)
    table = typed(rows, COLUMNS)
    order = ["exposed_cost_s", "transfer_s"]
    return table.sort_values(order, ascending=False, ignore_index=True)


def _held_against(
    baseline: pd.DataFrame, row: dict[str, Any], own: pd.DataFrame, profile: Profile
) -> dict[str, Any]:
    curves = baseline[baseline["collective"] == row["collective"]]
    if curves.empty:
        return {"baseline": f"has no {row['collective']}"}
    if (curves := curves[curves["on_cpu"] == profile.on_cpu]).empty:
        return {"baseline": f"is not from {'CPU' if profile.on_cpu else 'GPU'}s"}
    seen = int(own["nodes"].max())
    fits = {
        (ranks, nodes): _fit(row["group_size"], row["nodes"], seen, ranks, nodes)
        for ranks, nodes in curves.groupby(["ranks", "nodes"]).groups
    }
    order = [SAME, ASSUMED, NEAR, None]
    ranks, nodes = min(fits, key=lambda at: (order.index(fits[at]), abs(at[0] - row["group_size"])))
    curve = curves[(curves["ranks"] == ranks) & (curves["nodes"] == nodes)]
    found = {"baseline_ranks": ranks, "baseline_nodes": nodes or None}
    if not curve["bytes"].min() / _ROUNDING <= row["bytes"] <= curve["bytes"].max() * _ROUNDING:
        return found | {"baseline": "lacks this size"}

    def reaches(size: Any) -> Any:
        rates = curve["bytes"] / curve["time_us"] / 1e3 * bus_factor(row["collective"], ranks)
        return np.exp(np.interp(np.log(size), np.log(curve["bytes"]), np.log(rates)))

    if ranks < 2:
        return found | {"baseline": "has one rank, and so no link"}
    found["baseline_busbw_gb_s"] = reaches(row["bytes"])
    if not (fit := fits[ranks, nodes]):
        return found | {"baseline": f"is of other links: {layout(ranks, nodes)}"}
    ideal = own["bytes"] * bus_factor(row["collective"], row["group_size"]) / reaches(own["bytes"])
    over = own["transfer_ns"] - ideal
    # Calls that beat the baseline count against those that miss it, or scatter alone would cost.
    excess = over.clip(lower=0) * max(0, over.sum()) / max(1, over.clip(lower=0).sum())
    return found | {
        "baseline": fit,
        "percent_of_baseline": 100 * row["busbw_gb_s"] / found["baseline_busbw_gb_s"],
        "excess_s": profile.per_step(own, excess) / 1e9,
        "exposed_cost_s": profile.per_step(own, exposed_end(own, excess)) / 1e9,
    }


def _fit(
    ranks: int, nodes: int | None, seen: int, their_ranks: int, their_nodes: int
) -> str | None:
    """Whether two layouts use the same links. `seen` nodes are known to take part."""
    if not nodes or not their_nodes:
        return ASSUMED if ranks == their_ranks and seen <= (their_nodes or seen) else None
    if (ranks, nodes) == (their_ranks, their_nodes):
        return SAME
    # Between nodes, bus bandwidth goes with the NICs in use on each, and hardly with the nodes.
    alike = min(nodes, their_nodes) > 2 and ranks * their_nodes == their_ranks * nodes
    return NEAR if alike else None


def layout(ranks: int, nodes: Any) -> str:
    known = pd.notna(nodes) and nodes
    return count(int(ranks), "rank") + (f" on {count(int(nodes), 'node')}" if known else "")


def commands(rates: pd.DataFrame, *, on_cpu: bool) -> Iterator[tuple[str, str]]:
    """For each layout of ranks, the command that measures exactly the job's sizes."""
    for (ranks, nodes), own in rates.groupby(["group_size", "nodes"], dropna=False, sort=False):
        sizes = sorted(set(own["bytes"]))
        values = {"collectives": ",".join(own["collective"].unique())}
        values["sizes"] = ",".join(map(str, sizes))
        if any(size % 4 for size in sizes):  # they would be rounded down to whole floats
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
