"""Figures and tables of a measurement."""

from collections.abc import Callable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from rackbook.inputs.units import format_number, format_size, format_time
from rackbook.prose import count
from rackbook.qebc.findings import percent
from rackbook.qebc.measuring import CASE, Measurement, by_launch, like_the_first
from rackbook.qebc.spec import UNSHARDED
from rackbook.report import figures
from rackbook.report.display import Note, Table
from rackbook.report.figures import Figure, Legend

_MOST_PANELS = 12
_MOST_BARS = 8


def _title(measured: Measurement, text: str) -> str:
    unfinished = "" if measured.summary["complete"].all() else "; some incomplete"
    return f"{text} ({measured.node['hardware']}{unfinished})"


def _legend(figure: Figure, measured: Measurement, shown: pd.Series) -> dict[str, Any]:
    """Each variant's style, which is the same in every figure."""
    every, legend = Legend(figure), Legend(figure)
    styles = {name: every.style(name) for name in measured.summary["variant"].unique()}
    for name in shown.unique():
        legend.style(name, **styles[name])
    legend.draw()
    return styles


def _usual(rows: pd.DataFrame) -> pd.DataFrame:
    return like_the_first(rows, "threads", "replicas")


def _launches(measured: Measurement) -> pd.DataFrame:
    return by_launch(measured.launches).merge(measured.summary[CASE])


def _count_axis(axes: Axes, counts: pd.Series, label: str = "batch size") -> None:
    ticks = sorted(counts.unique())
    ticks = ticks[:: 1 + len(ticks) // 8]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel(label)


def _curves(
    measured: Measurement, rows: pd.DataFrame, title: str, draw: Callable[..., None]
) -> Figure:
    """A panel for each dtype and pooling factor, in which `draw` adds each variant's curve."""
    groups = list(rows.groupby(["pooling", "dtype"], sort=False))
    if groups[_MOST_PANELS:]:
        groups, title = groups[:_MOST_PANELS], f"{title}; {_MOST_PANELS} of {len(groups)} panels"
    with figures.panels(len(groups), _title(measured, title), sharey=True) as (figure, panels):
        styles = _legend(figure, measured, rows["variant"])
        for axes, ((pooling, dtype), own) in zip(panels, groups, strict=True):
            for variant, line in own.groupby("variant", sort=False):
                draw(axes, line, styles[variant])
            _count_axis(axes, rows["batch"])
            axes.set_title(f"{dtype}, pooling {pooling:.4g}")
    return figure


def plot_latency(measured: Measurement) -> Figure:
    """p50 and p99 against the batch size."""

    def draw(axes: Axes, line: pd.DataFrame, style: dict[str, Any]) -> None:
        figures.band(axes, line, "batch", "p50_us", **style)
        if line["variant"].iloc[0] in UNSHARDED:
            tail = line.groupby("batch")["p99_us"].median()
            axes.plot(tail, color=style["color"], linestyle=":", linewidth=1)

    title = "Latency of a call: p50 with its range over launches, and p99 dotted"
    figure = _curves(measured, _usual(_launches(measured)), title, draw)
    figures.log_y(figure.axes, format_time)
    return figure


def plot_speedup(measured: Measurement) -> Figure | Note:
    """The speed-up over eager, with its interval."""

    def draw(axes: Axes, line: pd.DataFrame, style: dict[str, Any]) -> None:
        reach = [
            (line[end] - line["speedup"]).abs().fillna(0) for end in ("speedup_low", "speedup_high")
        ]
        axes.errorbar(line["batch"], line["speedup"], reach, elinewidth=0.7, capsize=2, **style)
        axes.axhline(1, color="0.3", linewidth=0.8, zorder=1)

    rows = _usual(measured.summary).query("variant != 'eager'")
    if rows.empty:
        return Note("Only eager was timed.")
    title = "Speed-up over eager with the same dtype, and its 95% interval"
    figure = _curves(measured, rows, title, draw)
    shared = figure.axes[0]
    shared.set_yscale("log", base=2)
    shared.set_ylim(min(1, rows["speedup"].min()) / 2, max(1, rows["speedup"].max()) * 2)
    shared.yaxis.set_major_locator(LogLocator(2, numticks=12))
    shared.yaxis.set_major_formatter(lambda value, _: f"{value:.3g} ×")
    return figure


def plot_bounds(measured: Measurement) -> Figure | Note:
    """Where a call's time goes, and its bytes a second against the memory limit."""
    rows = like_the_first(_usual(measured.summary), "dtype", "pooling")
    split = rows.dropna(subset="python_share").sort_values("batch", kind="stable")
    if split.empty:
        return Note("This is measured with the first dtype, which has no figures.")
    batches = split["batch"].unique()
    split = split[split["batch"].isin(batches[:: -1 - (2 * len(batches) - 1) // _MOST_BARS])]
    first = rows.iloc[0]
    title = _title(measured, f"What bounds it: {first['dtype']}, pooling {first['pooling']:.4g}")
    with figures.panels(2, title) as (figure, (left, right)):
        figure.set_figheight(4)
        labels = [f"{row.variant}, batch {row.batch:,}" for row in split.itertuples()]
        arithmetic = 1 - split["python_share"] - split["memory_share"]
        start = 0 * arithmetic
        for name, share, colour in [
            ("Python", split["python_share"], "0.8"),
            ("arithmetic", arithmetic, "0.55"),
            ("waiting for rows", split["memory_share"], "0.25"),
        ]:
            left.barh(labels, 100 * share, left=100 * start, color=colour, label=name)
            start = start + share
        left.bar_label(left.containers[-1], list(map(format_time, split["p50_us"])), padding=3)  # type: ignore[arg-type]
        left.set(xlim=(0, 122), xticks=range(0, 101, 25), xlabel="share of a call, %")
        left.legend(ncols=3, loc="lower right", bbox_to_anchor=(1, 0.97), frameon=False)
        left.invert_yaxis()
        left.grid(False)

        rows = like_the_first(_usual(_launches(measured)), "dtype", "pooling")
        rows = rows[rows["variant"].isin(UNSHARDED)]
        styles, limit = _legend(figure, measured, rows["variant"]), rows["limit_gb_s"].median()
        for variant, line in rows.groupby("variant", sort=False):
            figures.band(right, line, "batch", "gb_s", **styles[variant])
        right.axhline(limit, color="0.3", linestyle="--", linewidth=1)
        right.annotate(
            f"memory read in order: {format_number(limit)} GB/s",
            (0.01, limit),
            (0, -12),
            xycoords=right.get_yaxis_transform(),
            textcoords="offset points",
        )
        _count_axis(right, rows["batch"])
        right.set(ylabel="ids, rows and output, GB/s", ylim=(0, None))
    return figure


def plot_scaling(measured: Measurement) -> Figure | Note:
    """Throughput against threads and replicas where they were varied, and against p99."""
    rows = like_the_first(_launches(measured), "dtype", "pooling")
    rows = rows[rows["variant"].isin(UNSHARDED)].assign(rate=lambda it: it["lookups_per_s"] / 1e6)
    largest, first = rows[rows["batch"] == rows["batch"].max()], rows.iloc[0]
    varied = [
        (what, held, lines)
        for what, held in [("threads", "replicas"), ("replicas", "threads")]
        if (lines := like_the_first(largest, held))[what].nunique() > 1
    ]
    has_p99 = bool(rows["p99_us"].notna().any())
    if not varied and not has_p99:
        return Note("This takes several values of threads or replicas, or enough calls for a p99.")
    title = _title(
        measured, f"A node's throughput: {first['dtype']}, pooling {first['pooling']:.4g}"
    )
    with figures.panels(len(varied) + has_p99, title, sharey=True) as (figure, panels):
        styles = _legend(figure, measured, rows["variant"])
        for axes, (what, held, lines) in zip(panels, varied, strict=False):
            for variant, line in lines.groupby("variant", sort=False):
                figures.band(axes, line, what, "rate", **styles[variant])
            _count_axis(axes, lines[what], what)
            fixed = count(first[held], held.removesuffix("s"))
            axes.set_title(f"Batch {lines['batch'].iloc[0]:,}, {fixed}")
        for axes in panels[len(varied) :]:
            cases = rows.groupby(CASE, sort=False, as_index=False)[["p99_us", "rate"]].median()
            for variant, dots in cases.groupby("variant", sort=False):
                axes.plot(dots["p99_us"], dots["rate"], linestyle="", **styles[variant])
            axes.axvline(measured.spec.p99_limit_ms * 1e3, color="0.3", linestyle="--")
            axes.set(xscale="log", xlabel="p99 (dashed: the limit)", title="Every batch and load")
            axes.xaxis.set_major_formatter(lambda value, _: format_time(value))
            axes.minorticks_off()
        panels[0].set(ylabel="million lookups a second", ylim=(0, None))
    return figure


def _speedup(row: Any) -> str:
    if row.variant == "eager":
        return ""
    interval = f" ({row.speedup_low:.2f} to {row.speedup_high:.2f})" if row.launches > 1 else ""
    return f"{row.speedup:.2f}{interval}"


def latency_table(measured: Measurement) -> Table:
    """The cases with the usual threads and replicas, to be read."""
    return Table(
        pd.DataFrame(
            {
                "dtype": row.dtype,
                "batch × pooling": f"{row.batch:,} × {row.pooling:.4g}",
                "variant": row.variant + ("" if row.complete else " (incomplete)"),
                "p50, µs": row.p50_us,
                "p99, µs": row.p99_us,
                "million lookups/s": row.lookups_per_s / 1e6,
                "GB/s": row.gb_s,
                "speed-up over eager": _speedup(row),
            }
            for row in _usual(measured.summary).itertuples()
        )
    )


def variant_table(measured: Measurement) -> Table:
    """What each variant costs, or why it was not timed."""

    def note(row: Any) -> str:
        if row.status == "ok" and isinstance(row.engine, str):
            return f"engine {row.engine}, {row.huge_pages:.0%} on huge pages"
        return row.reason if isinstance(row.reason, str) else ""

    def shown(how: Any, value: float) -> str:
        return "" if pd.isna(value) else how(max(0, value))

    return Table(
        pd.DataFrame(
            {
                "dtype": row.dtype,
                "variant": row.variant,
                "status": row.status,
                "tables": format_size(row.model_bytes),
                "memory added": shown(format_size, row.added_bytes),
                "build, s": row.build_s,
                "error": shown(percent, row.error),
                "note": note(row),
            }
            for row in measured.variants.itertuples()
        )
    )
