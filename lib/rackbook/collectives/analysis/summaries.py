"""The main results of each curve, as tables."""

from collections.abc import Callable, Iterator
from statistics import median

import pandas as pd

from rackbook.collectives.analysis.curves import Curve, curves_of
from rackbook.collectives.analysis.expectations import RINGS
from rackbook.collectives.analysis.tables import as_launches
from rackbook.record.tables import typed

_SUMMARY = {
    "series": "string",
    "collective": "string",
    "ranks": "Int64",
    "busbw_gb_s": "float64",
    "trend": "string",
    "link_rate_share": "float64",
    "latency_us": "float64",
    "half_plateau_bytes": "Int64",
    "spread": "float64",
}


def curve_summary(launches: pd.DataFrame) -> pd.DataFrame:
    """Summarize a `launches`, `summary` or `read_logs` table in one row per curve.

    A curve is one collective of one `series` (a measurement or a log). Besides those two columns
    and `ranks`, there are the following. A value that cannot be determined is missing.

    busbw_gb_s: the plateau of the bus bandwidth, or else its value at the largest size.
    trend: "plateau", "rising" or "falling" at the largest sizes. It is "unknown" if there are too
        few sizes, or if the curve rises and then falls.
    link_rate_share: `busbw_gb_s` as a fraction of the link rate.
    latency_us: the shortest time of a call at sizes up to 64 KiB.
    half_plateau_bytes: the smallest size that reaches half of the plateau.
    spread: the range of `busbw_gb_s` between launches and cycles, as a fraction of its median.
    """
    rows = [
        {
            "series": curve.setup.series,
            "collective": curve.setup.collective,
            "ranks": curve.setup.group_size or None,
            "busbw_gb_s": curve.end.busbw_gb_s,
            "trend": curve.end.trend,
            "link_rate_share": _link_rate_share(curve),
            "latency_us": curve.latency_us,
            "half_plateau_bytes": curve.half_bytes,
            "spread": curve.spread,
        }
        for curve in curves_of(launches)
    ]
    return typed(rows, _SUMMARY)


def _link_rate_share(curve: Curve) -> float | None:
    setup = curve.setup
    # A ring sends all of its data over each link. Others do so only with one rank per node.
    is_ring = setup.collective in RINGS or setup.group_size == setup.nodes
    return curve.end.busbw_gb_s * 8 / setup.link_gbit_s if is_ring and setup.link_gbit_s else None


def metrics(launches: pd.DataFrame) -> pd.DataFrame:
    """Build the `metrics` table, which comparisons, sweeps and expectations read.

    Each launch has `busbw_gb_s` and `time_us` at each size `x`, and `peak_busbw_gb_s`,
    `plateau_gb_s` and `latency_us` per collective. A launch with several cycles also has
    `worst_busbw_gb_s`. The columns are `case`, `x`, `subject`, `metric`,
    `unit`, `better`, `launch`, `value` and `complete`.
    """
    launches = as_launches(launches)
    several = launches["series"].nunique() > 1
    points = (
        launches[launches["bytes"] > 0]
        .groupby(["series", "collective", "in_place", "launch", "bytes"], sort=False)
        .agg({"busbw_gb_s": "median", "time_us": "median", "complete": "all"})
        .reset_index()
    )
    placement = points["in_place"].map({True: " in place", False: " out of place"}).astype("string")
    points = points.assign(case=points["collective"] + placement, x=points["bytes"])
    parts = [points.assign(metric=name, value=points[name]) for name in ("busbw_gb_s", "time_us")]
    of_curves = [row for curve in curves_of(launches) for row in _curve_metrics(curve)]
    columns = ["case", "series", "metric", "launch", "value", "complete"]
    parts += [pd.DataFrame(of_curves, columns=columns)] if of_curves else []
    rows = pd.concat(parts, ignore_index=True).dropna(subset="value")
    timed = rows["metric"].astype("string").str.endswith("_us")
    return rows.assign(
        subject=rows["series"] if several else None,
        unit=timed.map({True: "µs", False: "GB/s"}),
        better=timed.map({True: "lower", False: "higher"}),
    )[["case", "x", "subject", "metric", "unit", "better", "launch", "value", "complete"]]


def _curve_metrics(curve: Curve) -> Iterator[tuple[str, str, str, int, float, bool]]:
    sources: dict[str, tuple[Callable[[list[float]], float], str, list[int]]]
    sources = {"peak_busbw_gb_s": (median, "busbw_gb_s", [curve.peak_bytes])}
    if curve.end.trend == "plateau":
        sources["plateau_gb_s"] = (median, "busbw_gb_s", curve.end.sizes)
    if curve.latency_bytes:
        sources["latency_us"] = (median, "time_us", [curve.latency_bytes])
    if max(curve.launches.values()) > 1:
        sources["worst_busbw_gb_s"] = (min, "busbw_gb_s", curve.end.sizes[-1:])
    for name, (statistic, column, sizes) in sources.items():
        for launch, samples in curve.per_launch(sizes).items():
            value = statistic([getattr(sample, column) for sample in samples])
            is_complete = all(sample.complete for sample in samples)
            yield curve.setup.collective, curve.setup.series, name, launch, value, is_complete
