"""Tidy tables for the notebook's plots. They are not saved."""

import pandas as pd

from rackbook.inputs.nccl_conventions import bus_factor
from rackbook.inputs.units import format_size
from rackbook.nsight.analysis import tables
from rackbook.nsight.analysis.activity import LABELS
from rackbook.nsight.analysis.bandwidth import layout
from rackbook.nsight.analysis.profile import Profile
from rackbook.record.tables import typed

_CURVE_MARGIN = 64  # a baseline is drawn up to this factor beyond the job's sizes
_LONG_HOST = r"^(.{10}).{2,}(.{11})$"  # its middle is cut out
_POINTS = {
    "case": "str",
    "series": "str",
    "bytes": "int64",
    "busbw_gb_s": "float64",
    "busbw_low_gb_s": "float64",
    "busbw_high_gb_s": "float64",
    "target_gb_s": "float64",  # the comparable baseline, where the job is slower
}


def rank_labels(profile: Profile) -> pd.Series:
    """A label per rank, such as `node2  rank 5 (late)`. A single host is left out."""
    ranks = profile.ranks.set_index("rank", drop=False)
    labels = "rank " + ranks["rank"].astype(str)
    if ranks["host"].nunique() > 1:
        hosts = ranks["host"].fillna("").str.replace(_LONG_HOST, r"\1…\2", regex=True)
        labels = hosts + "  " + labels
    return labels.mask(labels.index.isin(profile.late_ranks), labels + " (late)").astype(str)


def time_per_rank(profile: Profile) -> pd.DataFrame:
    ranks, calls = profile.ranks.set_index("rank"), profile.matched.launches
    is_matched = calls["wait_ns"].notna()
    in_collectives = {
        "transfer_ns": calls["transfer_ns"].where(is_matched, 0),
        "waiting_ns": calls["wait_ns"],
        "unmatched_ns": calls["kernel_ns"].mask(is_matched, 0),
    }
    sums = pd.DataFrame(in_collectives).groupby(calls["rank"]).sum()
    parts = {f"{label.replace(' ', '_')}_ns": ranks[f"{name}_ns"] for name, label in LABELS.items()}
    table = ranks[["host", "total_ns"]].assign(
        label=rank_labels(profile), is_late=ranks.index.isin(profile.late_ranks), **parts
    )
    return table.join(sums.reindex(ranks.index, fill_value=0)).query("total_ns > 0").reset_index()


def durations(profile: Profile) -> pd.DataFrame:
    calls = profile.matched.launches.query("kernel_ns > 0")
    size = calls["recorded_bytes"].map(format_size, na_action="ignore").astype("str")
    arrival = calls["wait_ns"].gt(0).map({True: "waited", False: "arrived last"})
    return calls[["rank", "kernel_ns"]].assign(
        case=calls["operation"].astype("str") + ", " + size.fillna("size unknown"),
        arrival=arrival.mask(calls["wait_ns"].isna(), "unmatched"),
    )


def bandwidth(profile: Profile, rates: pd.DataFrame, baseline: pd.DataFrame | None) -> pd.DataFrame:
    parts = [typed([], _POINTS)]
    keys = ["collective", "group_size", "nodes"]
    for (collective, ranks, nodes), own in rates.groupby(keys, dropna=False, sort=False):
        case = f"{collective}, {layout(ranks, nodes)}"
        series = own["complete"].map({True: "job", False: "job (lower bound)"})
        target = own["baseline_busbw_gb_s"].where(own["percent_of_baseline"] < 100)
        parts.append(typed(own.assign(case=case, series=series, target_gb_s=target), _POINTS))
        if baseline is not None and own["baseline_ranks"].notna().any():
            curve = _curve(own, baseline[baseline["on_cpu"] == profile.on_cpu])
            parts.append(typed(curve.assign(case=case), _POINTS))
    return pd.concat(parts, ignore_index=True)


def _curve(rates: pd.DataFrame, baseline: pd.DataFrame) -> pd.DataFrame:
    """The baseline that one collective and layout of the job was compared with."""
    row = rates.fillna({"baseline_nodes": 0}).dropna(subset="baseline_ranks").iloc[0]
    chosen = list(row[["collective", "baseline_ranks", "baseline_nodes"]])
    curve = baseline[(baseline[["collective", "ranks", "nodes"]] == chosen).all(axis=1)]
    low, high = rates["bytes"].min() / _CURVE_MARGIN, rates["bytes"].max() * _CURVE_MARGIN
    near = curve[curve["bytes"].between(low, high)]
    curve = near if len(near) else curve
    factor = bus_factor(row["collective"], row["baseline_ranks"])
    is_compared = rates["percent_of_baseline"].notna().any()
    return curve.assign(
        series="baseline" if is_compared else "baseline (not comparable)",
        busbw_gb_s=curve["bytes"] / curve["time_us"] / 1e3 * factor,
    )


def cost(rates: pd.DataFrame) -> pd.DataFrame:
    rows = rates[rates["excess_s"].notna() & (rates["transfer_s"] > 0)]
    labels = [
        f"{row.collective}, {format_size(row.bytes)}, {layout(row.group_size, row.nodes)}"
        for row in rows.itertuples()
    ]
    return rows[["complete"]].assign(
        label=labels,
        baseline_transfer_s=rows["transfer_s"] - rows["excess_s"],
        exposed_excess_s=rows["exposed_cost_s"],
        overlapped_excess_s=rows["excess_s"] - rows["exposed_cost_s"],
        waiting_s=rows["wait_s"],
    )


def gpu_samples(profile: Profile) -> pd.DataFrame:
    """The sampled metrics that are percentages and not always zero, as the mean over the GPUs."""
    if (rows := tables.sampled(profile, "gpu_metrics")).empty:
        return pd.DataFrame(columns=["metric", "time_ns", "percent"])
    other_unit = rows["metric"].str.contains(r"\[[^%]*\]$")  # newer nsys names each one's unit
    rows = rows[~other_unit & rows.groupby("metric")["peak"].transform("max").between(1, 100)]
    interval = rows.groupby(["host", "gpu"])["time_ns"].rank(method="dense")
    rows["time_ns"] = rows.groupby(interval)["time_ns"].transform("max")
    sums = rows.groupby(["metric", "time_ns"])[["total", "samples"]].sum()
    return (sums["total"] / sums["samples"]).reset_index(name="percent")
