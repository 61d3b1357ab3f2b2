"""The table of results. It has the same columns for torch, the nccl-tests binaries and logs."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import as_text
from rackbook.prose import listing
from rackbook.record.tables import typed

UNKNOWN = "unknown"  # the collective of a run that could not be identified
COLUMNS = {  # docs/collectives.md describes them
    "source": "string",
    "section": "int64",
    "collective": "string",
    "ranks": "Int64",
    "nodes": "Int64",
    "bytes": "int64",
    "in_place": "bool",
    "time_us": "float64",
    "algbw_gb_s": "float64",
    "busbw_gb_s": "float64",
    "wrong": "Int64",
    "complete": "bool",
    "mean_time_us": "float64",
    "launch_bound": "bool",
    "count": "int64",
    "dtype": "string",
    "reduction": "string",
    "root": "string",
    "series": "string",
    "launch": "int64",
    "group_size": "Int64",
    "hosts": "string",
    "gpu": "string",
    "link_gbit_s": "float64",
    "node_set": "int64",
    "mixed": "bool",
    "failed": "bool",
    "link_detected": "bool",
    "nics": "Int64",
    "nvlink_domains": "Int64",
    "algorithm": "string",
    "cluster": "string",
}
REQUIRED = list(COLUMNS)[:12]  # every saved `summary` has at least these
SUMMARY = [name for name in COLUMNS if name not in ("series", "launch")]
_SAME_SERIES = 0.7  # the slowest run of a series reaches at least this share of the fastest


def make_table(rows: Any) -> pd.DataFrame:
    flags = dict.fromkeys(["launch_bound", "mixed", "failed", "link_detected"], False)
    table = typed(rows, COLUMNS, launch=0, count=0, node_set=1, **flags)
    texts = ["dtype", "reduction", "root", "hosts", "gpu", "algorithm", "cluster"]
    return table.fillna(dict.fromkeys(texts, ""))


def as_launches(table: pd.DataFrame) -> pd.DataFrame:
    """Convert a `launches`, `summary` or `read_logs` table to one that has all COLUMNS."""
    if missing := [name for name in REQUIRED if name not in getattr(table, "columns", ())]:
        raise UsageError(
            "expected a table from `read_logs`, or the `launches` or `summary` of a measurement. "
            f"These columns are missing: {listing(missing)}."
        )
    rows = make_table(table)
    if "series" in table:
        return rows
    if "gpu" not in table:  # a `summary` with only the required columns
        rows["group_size"] = rows["ranks"]
        rows.loc[rows["source"].str.startswith("Gloo on CPU"), "gpu"] = "CPU"
    sources = list(rows["source"].unique())
    labels = dict(zip(sources, file_labels(list(map(Path, sources))), strict=True))
    return split_into_series(rows.assign(series=rows["source"].map(labels).astype("string")))


def file_labels(paths: Sequence[Path]) -> list[str]:
    """Label each file with its name. Files with the same name also get their folders."""
    uses = Counter(path.name for path in paths)
    common = os.path.commonpath([path.absolute().parent for path in paths]) if paths else ""
    names = (os.path.relpath(path, common) if uses[path.name] > 1 else path.name for path in paths)
    return list(map(as_text, names))


def split_into_series(rows: pd.DataFrame) -> pd.DataFrame:
    """Number the identical runs of a file as launches. Other runs get their own `series`."""
    # The rows of interleaved runs cannot be attributed to a run, so they form no curve.
    rows = rows[~rows["mixed"]].reset_index(drop=True)
    curve = ["source", "collective"]
    settings = ["dtype", "reduction", "root", "ranks", "hosts", "node_set", "algorithm"]
    repeats = rows.groupby([*curve, *settings, "bytes", "in_place"], dropna=False)["section"]
    rows["launch"] = repeats.rank(method="dense").astype("int64") - 1
    # Runs with very different results are probably from before and after a change.
    same = rows.groupby([*curve, *settings], dropna=False).ngroup()
    last = rows["algbw_gb_s"].where(rows["bytes"] == rows["bytes"].groupby(same).transform("max"))
    ends = last.groupby([same, rows["launch"]]).transform("max").groupby(same)
    separate = ends.transform("min") < _SAME_SERIES * ends.transform("max")
    separate |= (rows["collective"] == UNKNOWN) | (rows["dtype"] == "")
    rows["run"] = (rows["launch"] + 1).where(separate, 1)
    rows.loc[separate, "launch"] = 0
    curves = rows.groupby(curve)
    for name in (*settings, "run"):
        varies = curves[name].transform("nunique") > 1
        text = rows.loc[varies, name].astype("string").fillna("unknown")
        rows.loc[varies, "series"] += f", {name.replace('_', ' ')} " + text
    return rows[list(COLUMNS)]


def median_launches(launches: pd.DataFrame) -> pd.DataFrame:
    """Keep the median launch of each case, so that the values in a row agree with each other.

    Of two middle launches, the slower one is kept. `wrong` is the total of all launches.
    """
    cases = launches.groupby(["series", "collective", "bytes", "in_place"], sort=False)
    position = cases["time_us"].rank(method="first", na_option="bottom") - 1
    rows = launches.assign(
        wrong=cases["wrong"].transform("sum", min_count=1),
        complete=launches.groupby(["series", "collective"])["complete"].transform("all"),
        order=cases.ngroup(),
    )
    medians = rows[position == cases["time_us"].transform("size") // 2]
    return medians.sort_values("order").drop(columns="order").reset_index(drop=True)
