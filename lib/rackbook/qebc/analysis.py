"""The tables of a measurement, and the statistics on them."""

from typing import Any, NamedTuple

import pandas as pd

from rackbook.errors import UsageError
from rackbook.prose import listing
from rackbook.qebc.spec import Lookups
from rackbook.qebc.workload import UNSHARDED
from rackbook.record.findings import Finding
from rackbook.stats.comparison import Comparison, compare
from rackbook.stats.variation import spread

CASE = ["variant", "dtype", "batch", "pooling", "threads", "replicas"]
VALUES = ["p50_us", "p99_us", "lookups_per_s", "gb_s", "limit_gb_s"]
VALUES += ["python_share", "memory_share", "preempted"]

_VARIANT_COLUMNS = ["variant", "dtype", "status", "reason", "error", "difference", "model_bytes"]
_VARIANT_COLUMNS += ["added_bytes", "build_s", "engine", "huge_pages", "host"]


class Measurement(NamedTuple):
    """The result of `measure`, which describes the tables."""

    spec: Lookups
    summary: pd.DataFrame
    launches: pd.DataFrame
    variants: pd.DataFrame
    node: dict[str, Any]  # what the ranks reported about their nodes and their ids
    findings: list[Finding]  # made while measuring

    @property
    def per_launch(self) -> pd.DataFrame:
        """One row per valid case and launch, with the median over nodes."""
        return _median_over_nodes(self.launches)


def as_measurement(data: Measurement | pd.DataFrame, spec: Lookups | None = None) -> Measurement:
    """Accept a measurement, or only its `summary`, `launches` or `per_launch` table."""
    if isinstance(data, Measurement):
        return data._replace(spec=spec or data.spec)
    needed = [*CASE, *VALUES, "complete", "model_bytes", "error"]
    if missing := [name for name in needed if name not in getattr(data, "columns", ())]:
        raise UsageError(
            f"the table has no column {listing(missing)}. Pass the result of `measure`, or its "
            "`summary` table."
        )
    defaults = {"launch": 0, "host": "", "valid": True, "hardware": "hardware unknown"}
    launches = data.assign(**{name: it for name, it in defaults.items() if name not in data})
    if not launches["valid"].any():
        raise UsageError("the table has no valid results. Select more rows.")
    summary = data.reset_index(drop=True) if "speedup" in data else summarize(launches)
    if summary.duplicated(CASE).any():
        raise UsageError("the table has a case twice. Pass the results of one run at a time.")
    node = {"hardware": listing(launches["hardware"].unique())}
    if "hardware" in data and not node["hardware"].startswith("CPU"):
        node["device"] = "cuda"
    return Measurement(spec or Lookups(), summary, launches, pd.DataFrame(), node, [])


def worst_status(samples: pd.DataFrame) -> pd.DataFrame:
    """For each variant and dtype, the worst status of any launch or rank, and its hosts."""
    rows, keys = samples.reindex(columns=_VARIANT_COLUMNS), ["variant", "dtype"]
    rows["reason"] = rows["reason"].astype(object).where(rows["reason"] != "")
    rows["severity"] = rows["status"].map({"ok": 0, "refused": 2, "wrong": 4})
    rows["severity"] += rows["reason"].notna()
    rows = rows[rows["severity"] == rows.groupby(keys)["severity"].transform("max")]
    how: dict[str, Any] = dict.fromkeys(_VARIANT_COLUMNS[2:], "first")
    how |= dict.fromkeys(["error", "difference", "build_s"], "max")  # later builds are cached
    how |= {"huge_pages": "min", "added_bytes": "median", "host": lambda it: " ".join(it.unique())}
    rows = rows.groupby(keys, sort=False).agg(how).reset_index()
    return rows.rename(columns={"host": "hosts"})


def hosts_of(variants: pd.DataFrame) -> list[str]:
    return list(dict.fromkeys(" ".join(variants["hosts"]).split()))


def combine_replicas(
    timings: pd.DataFrame, limits: pd.DataFrame, variants: pd.DataFrame
) -> pd.DataFrame:
    """One row per launch, node and case. Rates are summed over replicas, and p99 is the highest.

    A row is `valid` if its variant and eager gave the correct output in every launch.
    """
    rows = timings.reindex(columns=[*{*timings, *VALUES}]).astype({"p99_us": float})
    rows["lookups_per_s"] = rows["lookups"] / rows["mean_us"] * 1e6
    rows["gb_s"] = rows["bytes"] / rows["mean_us"] / 1e3
    rows = rows.groupby(["launch", "host", *CASE], sort=False, as_index=False).agg(
        p50_us=("p50_us", "median"),
        p99_us=("p99_us", "max"),
        lookups_per_s=("lookups_per_s", "sum"),
        gb_s=("gb_s", "sum"),
        python_share=("python_share", "median"),
        memory_share=("memory_share", "median"),
        preempted=("preempted", "max"),
        complete=("complete", "all"),
        reported=("rank", "size"),
    )
    keys = ["launch", "host", "threads", "replicas"]
    rows = rows.merge(limits.groupby(keys)["limit_gb_s"].sum(), how="left", on=keys)
    rows = rows[rows["reported"] == rows["replicas"]]  # a launch can end before all have reported
    rows = rows[["launch", "host", *CASE, *VALUES, "complete"]]
    correct = variants[variants["status"] == "ok"]
    eager = correct.loc[correct["variant"] == "eager", ["dtype", "model_bytes", "error"]]
    rows = rows.merge(correct[["variant", "dtype"]].merge(eager), how="left")
    rows["valid"] = rows["model_bytes"].notna()
    return rows.astype(dict.fromkeys(["batch", "threads", "replicas"], "int64"))


def _median_over_nodes(launches: pd.DataFrame) -> pd.DataFrame:
    how = dict.fromkeys([*VALUES, "model_bytes", "error"], "median") | {"complete": "all"}
    valid = launches[launches["valid"]]
    return valid.groupby([*CASE, "launch"], sort=False, as_index=False).agg(how)


def like_first_row(rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The rows that match the first row in these columns. The base case is measured first."""
    return rows[(rows[list(columns)] == rows[list(columns)].iloc[0]).all(axis=1)]


def _paired_ratio(numerator: pd.Series, denominator: pd.Series) -> Comparison:
    """The geometric mean of the ratios within each launch, with its interval and verdict."""
    ratios = (numerator / denominator).dropna()
    return compare([1.0] * len(ratios), ratios, "higher")


def compare_cases(measured: Measurement, row: Any, base: Any, column: str = "p50_us") -> Comparison:
    """Divide a column of one summary row by that of another.

    The ratio is the ratio of the two medians, because plots and tables show medians. One slow
    launch can move the geometric mean far away from it. The verdict and interval use all launches.
    """

    def by_launch(case: Any) -> pd.Series:
        matches = (measured.launches[CASE] == [getattr(case, name) for name in CASE]).all(axis=1)
        return measured.launches[matches].groupby("launch")[column].median()

    paired = _paired_ratio(by_launch(row), by_launch(base))
    return Comparison(paired.verdict, getattr(row, column) / getattr(base, column), paired.interval)


def summarize(launches: pd.DataFrame) -> pd.DataFrame:
    """One row per valid case: the medians over launches, and the speedup over eager."""
    grouped = _median_over_nodes(launches).groupby(CASE, sort=False, as_index=False)
    p50 = {case: rows.set_index("launch")["p50_us"] for case, rows in grouped}
    if any(("eager", *case[1:]) not in p50 for case in p50):
        raise UsageError("a speedup needs the rows of the variant eager. Keep them in the table.")
    speedups = [_paired_ratio(p50[("eager", *case[1:])], times) for case, times in p50.items()]
    rows = (
        grouped[VALUES]
        .median()
        .assign(
            speedup=[speedup.ratio for speedup in speedups],
            speedup_low=[speedup.interval[0] for speedup in speedups],
            speedup_high=[speedup.interval[1] for speedup in speedups],
            verdict=[speedup.verdict for speedup in speedups],
            spread=[spread(list(times)) for times in p50.values()],
            launches=[len(times) for times in p50.values()],
        )
    )
    rows.loc[rows["launches"] < 2, ["speedup_low", "speedup_high"]] = float("nan")
    return rows.merge(grouped.agg({"complete": "all", "model_bytes": "first", "error": "first"}))


def candidates(measured: Measurement) -> pd.DataFrame:
    """The unsharded cases within `max_error`. If there are none, those with the smallest error."""
    summary = measured.summary
    if not (summary["variant"] == "eager").groupby([summary[it] for it in CASE[1:]]).any().all():
        raise UsageError("every case is compared with the variant eager. Keep its rows.")
    rows = summary[summary["variant"].isin(UNSHARDED)]
    return rows[rows["error"] <= max(measured.spec.max_error, rows["error"].min())]


def recommend(measured: Measurement | pd.DataFrame, spec: Lookups | None = None) -> pd.DataFrame:
    """Choose a variant and dtype for each batch size and pooling factor.

    The choice is the fastest unsharded variant, or eager if that is equally fast. It has the first
    dtype within `max_error`, unless a smaller one within `max_error` is clearly faster. The
    arguments are those of `explain`. The result is the chosen rows of the `summary` table.
    """
    measured, chosen = as_measurement(measured, spec), []
    rows = like_first_row(candidates(measured), "threads", "replicas")
    for _, cases in rows.groupby(["pooling", "batch"], sort=False):
        first_dtype = like_first_row(cases, "dtype")
        no_larger = cases[cases["model_bytes"] <= first_dtype["model_bytes"].max()]
        best, other = (
            next(it.nsmallest(1, "p50_us").itertuples()) for it in (first_dtype, no_larger)
        )
        if compare_cases(measured, best, other).verdict == "better":
            best = other
        if best.verdict == "same":
            best = next(cases.query("variant == 'eager' and dtype == @best.dtype").itertuples())
        chosen.append(best.Index)
    return rows.loc[chosen].reset_index(drop=True)


def metrics(measured: Measurement | pd.DataFrame) -> pd.DataFrame:
    """Build the standard `metrics` table, which `rackbook compare` and `--expect` read.

    Each launch has `p50_us`, `p99_us` and `lookups_per_s`, with the batch size as `x`. The base
    case also has `smallest_batch_p50_us` and `largest_batch_p50_us`. `measured` is as for
    `explain`.
    """
    rows = as_measurement(measured).launches.query("valid")
    load = rows["threads"].map(", {} threads".format).where(rows["threads"] > 1, "")
    load += rows["replicas"].map(", {} replicas".format).where(rows["replicas"] > 1, "")
    pooling = rows["pooling"].map(" × {:.4g}".format).astype(str)
    rows = rows.assign(
        case=rows["variant"] + " " + rows["dtype"] + pooling + load.astype(str),
        x=rows["batch"].astype(float),
        subject=rows["host"] if rows["host"].nunique() > 1 else None,
    )
    base = like_first_row(rows, "dtype", "threads", "replicas").assign(x=float("nan"))
    parts = [
        (rows, "p50_us", "p50_us", "µs"),
        (rows, "p99_us", "p99_us", "µs"),
        (rows, "lookups_per_s", "lookups_per_s", "1/s"),
        (base[base["batch"] == base["batch"].min()], "p50_us", "smallest_batch_p50_us", "µs"),
        (base[base["batch"] == base["batch"].max()], "p50_us", "largest_batch_p50_us", "µs"),
    ]
    table = pd.concat(
        part.assign(
            metric=metric,
            unit=unit,
            better="lower" if unit == "µs" else "higher",
            value=part[column],
        )
        for part, column, metric, unit in parts
    )
    return table.dropna(subset="value").reset_index(drop=True)
