"""Turning the ranks' samples into tables."""

from collections.abc import Mapping
from statistics import median_low
from typing import Any

import pandas as pd

from rackbook.record.tables import typed

COLLECTIVE_COLUMNS = {
    "collective": "string",
    **dict.fromkeys(["ranks", "nodes", "bytes"], "int64"),
    "time_us": "float64",
}
LATENCY_BYTES = 4096  # the size of the message that shows the latency
PHASES = ["forward_ms", "backward_ms", "optimizer_ms"]
_SAMPLES = ["kind", "parallelism", "launch", "rank", "host", "complete", "step", "step_ms", "loss"]
_SAMPLES += ["peak_memory_bytes", "checksum", *PHASES, "compute_ms", "own_ms"]
_METRICS = {
    "step_ms": ("ms", "lower"),
    "compute_ms": ("ms", "lower"),
    "tokens_per_s_per_rank": ("tokens/s", "higher"),
    "mfu": ("", "higher"),
}

# The smallest slowdown that names a rank. CPUs share caches and memory, so they vary much more.
_SLOW_MARGINS = {"cuda": 0.05, "cpu": 0.4}


def of_kind(samples: pd.DataFrame, kind: str) -> pd.DataFrame:
    """The samples of one kind, with all columns even if a launch ended early."""
    rows = samples.reindex(columns=_SAMPLES)
    return rows[rows["kind"] == kind]


def collective_table(samples: pd.DataFrame) -> pd.DataFrame:
    """The median time of each collective, layout and size. A call ends with its slowest rank."""
    case = ["collective", "ranks", "nodes", "bytes"]
    if "time_us" not in samples:
        return typed([], COLLECTIVE_COLUMNS)
    slowest = samples.groupby([*case, "launch", "repeat"])["time_us"].max()
    medians, shortest = slowest.groupby(case).median(), slowest.groupby(case).min()
    # The forecast multiplies the latency by the number of ranks, and would also multiply its noise.
    times = medians.where(medians.index.get_level_values("bytes") != LATENCY_BYTES, shortest)
    return typed(times.reset_index(), COLLECTIVE_COLUMNS)


def step_table(samples: pd.DataFrame) -> pd.DataFrame:
    """One row per step, with the mean time and loss of the ranks. Warm-up steps are negative."""
    steps = of_kind(samples, "step").astype({"step": "int64", "loss": "float64"})
    groups = steps.groupby(["parallelism", "launch", "step"], sort=False)
    table = groups.agg(step_ms=("step_ms", "mean"), complete=("complete", "all"))
    return table.assign(loss=groups["loss"].sum(skipna=False) / groups.size()).reset_index()


def launch_table(samples: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """One row per parallelism and launch. Its compute is that of the slowest rank in each step."""
    keys = ["parallelism", "launch"]
    timed = steps[steps["step"] >= 0].groupby(keys, sort=False)
    table = timed.agg(step_ms=("step_ms", "median"), complete=("complete", "all"))
    slowest = of_kind(samples, "compute").sort_values("compute_ms").groupby([*keys, "step"]).tail(1)
    # Medians of the phases would not add up to the median of their sum.
    shares = slowest.groupby(keys)[PHASES].sum()
    shares = shares.div(shares.sum(axis="columns"), axis="index")
    table["compute_ms"] = slowest.groupby(keys)["compute_ms"].median()
    table[PHASES] = shares.reindex(table.index).mul(table["compute_ms"], axis="index")
    table["peak_memory_bytes"] = of_kind(samples, "state").groupby(keys)["peak_memory_bytes"].max()
    return table.reset_index()


def summary_table(launches: pd.DataFrame, setup: Mapping[str, Any]) -> pd.DataFrame:
    """One row per parallelism, with the medians over the launches."""
    groups = launches.groupby("parallelism", sort=False)
    table = groups[["step_ms", "compute_ms", *PHASES, "peak_memory_bytes"]].median()
    table.insert(0, "nodes", setup["nodes"])
    table.insert(1, "ranks", setup["nodes"] * setup["ranks_per_node"])
    table["exposed_ms"] = (table["step_ms"] - table["compute_ms"]).clip(lower=0)
    return with_rates(table, setup).assign(complete=groups["complete"].all()).reset_index()


def with_rates(table: pd.DataFrame, setup: Mapping[str, Any]) -> pd.DataFrame:
    per_rank = setup["tokens_per_rank"] / table["step_ms"] * 1e3
    return table.assign(
        tokens_per_s=per_rank * setup["nodes"] * setup["ranks_per_node"],
        tokens_per_s_per_rank=per_rank,
        mfu=per_rank * setup["flops_per_token"] / (setup["peak_tflop_s"] * 1e12),
    )


def metric_table(launches: pd.DataFrame, setup: Mapping[str, Any]) -> pd.DataFrame:
    """The `metrics` of the measured steps. A forecast is not a measurement, so it has none."""
    rows = with_rates(launches[launches["step_ms"].notna()], setup)
    rows = rows.rename(columns={"parallelism": "case"})
    rows = rows.melt(["case", "launch", "complete"], list(_METRICS), "metric").dropna()
    units = pd.DataFrame(_METRICS.values(), index=list(_METRICS), columns=["unit", "better"])
    return rows.join(units, on="metric")


def rank_table(samples: pd.DataFrame, device: str) -> pd.DataFrame:
    """One row per parallelism and rank, with its compute time and whether the rank is slow.

    A rank is slow if three quarters of all its timings exceed the typical rank's time by the
    device's margin, and by three times the variation between timings and between ranks.
    """
    rows = of_kind(samples, "compute")
    case = ["parallelism", "launch"]
    medians = rows.groupby([*case, "rank"])["own_ms"].median()
    typical = medians.groupby(case).agg(median_low).rename("typical_ms")
    ratios = (rows["own_ms"] / rows.join(typical, on=case)["typical_ms"]).groupby(rows["rank"])
    slowdown, fast = ratios.median(), ratios.quantile(0.25)
    within = (1 - fast / slowdown).median()
    between = (slowdown - 1).abs().quantile(0.5, interpolation="lower")
    is_slow = fast > 1 + max(_SLOW_MARGINS[device], 3 * within, 3 * between)
    table = rows.groupby(["parallelism", "rank", "host"], sort=False, as_index=False)
    table = table.agg(compute_ms=("own_ms", "median"))
    return table.assign(slowdown=table["rank"].map(slowdown), is_slow=table["rank"].map(is_slow))
