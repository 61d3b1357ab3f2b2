"""Read a baseline: the times that a benchmark measured for each collective and size."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.nccl_conventions import COLLECTIVES, bus_factor
from rackbook.inputs.paths import Paths, find_files
from rackbook.record import earlier
from rackbook.record.folder import RunFolder
from rackbook.record.result import load


def read_baseline(
    paths: Paths | None, read_logs: Callable[[Any], pd.DataFrame]
) -> pd.DataFrame | None:
    """Read the bandwidth that the network can reach, to pass to `Analysis` as `baseline`.

    paths: run folders of the collectives notebook, or nccl-tests logs. None returns None.

    read_logs: the function `rackbook.collectives.read_logs`.

    Returns one row per `collective`, `on_cpu`, `ranks`, `nodes` (0 if unknown) and `bytes`, with
    the median `time_us`.
    """
    if not paths:
        return None
    found = find_files(paths)
    folders, others = earlier.among(found)
    runs = [turn for turns in folders.values() for turn in turns]
    # Other files in a run folder are not logs.
    roots = {folder.parent for folder in folders if RunFolder(folder.parent).plan.exists()}
    logs = [path for path in others if roots.isdisjoint(path.resolve().parents)]
    parts = [rows for run in runs if (rows := _read_run(run)) is not None]
    if runs and not parts:
        raise UsageError(f"baseline: {runs[0]} is not a result of the collectives notebook.")
    if logs:
        parts.append(_without_split_runs(read_logs(logs)).assign(on_cpu=False))
    rows = pd.concat(parts)
    rows = rows[(rows["bytes"] > 0) & (rows["wrong"].fillna(0) == 0) & rows["ranks"].notna()]
    # Some logs print the host's time or no time. Prefer the time if there is one, because a small
    # bandwidth is printed with too few digits.
    rows["time_us"] = rows["time_us"].fillna(rows["bytes"] / rows["algbw_gb_s"] / 1e3)
    rows = rows[np.isfinite(rows["time_us"]) & (rows["time_us"] > 0)]
    if rows.empty:
        raise UsageError(
            f"baseline: {found[0]} has no valid results with a known number of ranks. Use a "
            "complete log that includes the list of devices."
        )
    keys = ["collective", "on_cpu", "ranks", "nodes", "bytes"]
    return rows.fillna({"nodes": 0}).groupby(keys)["time_us"].median().reset_index()


def _without_split_runs(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the runs whose ranks were split into groups. Their bus factor reveals them."""
    factors = list(map(bus_factor, rows["collective"], rows["ranks"].astype(float)))
    apart = (rows["busbw_gb_s"] - rows["algbw_gb_s"] * factors).abs()
    odd = (apart > 0.02 + 0.002 * rows["busbw_gb_s"]) & rows["collective"].isin(COLLECTIVES)
    split = odd.groupby([rows["source"], rows["section"]]).transform("any")
    if len(rows) and split.all():
        raise UsageError(
            f"baseline: {rows['source'].iloc[0]} has its ranks split into groups. Run "
            "`rackbook run collectives -p logs=...` on it, and use that run folder instead."
        )
    return rows[~split]


def _read_run(folder: Path) -> pd.DataFrame | None:
    tables = load(folder).tables
    if "launches" not in tables:
        return None
    if not {"group_size", "algbw_gb_s", "gpu"} <= set(rows := tables["launches"]):
        return None
    size = rows["group_size"].fillna(rows["ranks"])
    # A log of several groups does not say how many nodes each group used.
    nodes = rows["nodes"].where((size == rows["ranks"]) | (rows["nodes"] == 1))
    return rows.assign(ranks=size, nodes=nodes, on_cpu=rows["gpu"].isin(["CPU"]))
