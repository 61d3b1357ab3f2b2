"""Tables for reading: few rows, short names and times with their units."""

import html
from collections.abc import Callable
from typing import Any

import pandas as pd

from rackbook.inputs.units import format_number, format_size
from rackbook.nsight import names, tables
from rackbook.nsight.baseline import commands, layout
from rackbook.nsight.causes import duration
from rackbook.nsight.profile import Profile
from rackbook.report.display import Listings, Note, Table
from rackbook.report.figures import shorten

SUMMARIES = {
    "kernels": "Kernels, under short names.",
    "kernel_pace": "Their pace: the time from one launch of a kernel to its next.",
    "graphs": "CUDA graphs that were traced as a whole.",
    "cuda_api": "The host's calls of the CUDA API.",
    "sync": "Those among them that block it until the GPU is done.",
    "ranges": "The job's own ranges, in the host's time.",
    "memory_time": "Memory copies, by their time.",
    "memory_size": "Memory copies, by their size.",
}


class Commands(Listings):
    """Each stays one line to copy, which the page wraps."""

    def _repr_html_(self) -> str:
        escaped = (map(html.escape, block) for block in self.blocks.items())
        return "".join(f"<p>{title}<br><code>{line}</code></p>" for title, line in escaped)


def _filled(columns: dict[str, list[str]]) -> pd.DataFrame:
    return pd.DataFrame({name: cells for name, cells in columns.items() if any(cells)})


def _each(column: pd.Series, form: Callable[[Any], str]) -> list[str]:
    return ["" if pd.isna(value) else form(value) for value in column]


def summary(profile: Profile, kind: str, most: int) -> Table | None:
    """The top of one of the job's summaries."""
    rows = profile.synchronising() if kind == "sync" else profile.summary(kind)
    if rows.empty:
        return None
    unit, form = ("bytes", format_size) if kind == "memory_size" else ("ns", duration)
    figures = ["total", "mean", "median", "min", "max"]
    if kind == "kernel_pace":  # of the kernels that take the most time
        order = profile.summary("kernels")[["name"]]
        rows, figures = order.merge(rows, on="name"), figures[1:]
    if kind == "ranges" and (folded := rows["name"].map(names.without_serial)).duplicated().any():
        how = {"count": "sum", "total_ns": "sum", "min_ns": "min", "max_ns": "max"}
        rows = rows.groupby(folded).agg(how).nlargest(most, "total_ns").reset_index()
        rows["mean_ns"] = rows["total_ns"] / rows["count"]
        figures.remove("median")
    rows = rows.head(most)
    label = names.short if "kernel" in kind else lambda name: shorten(name, 64)
    table = {"name": _each(rows["name"], label)}
    if kind not in ("kernel_pace", "ranges"):  # ranges nest, so their shares would mislead
        table["share"] = _each(rows["percent"], "{:.1f}%".format)
    table["intervals" if kind == "kernel_pace" else "count"] = _each(rows["count"], "{:,}".format)
    table |= {name: _each(rows[f"{name}_{unit}"], form) for name in figures}
    return Table(pd.DataFrame(table), SUMMARIES[kind])


def nic_metrics(profile: Profile, most: int) -> Table | None:
    """The busiest ports."""
    if (rows := tables.sampled(profile, "nic_metrics")).empty:
        return None
    rows = rows.nlargest(most, "mean_gb_s").rename(columns=lambda n: n.replace("_gb_s", " GB/s"))
    return Table(rows, "The busiest NICs, with all their traffic, the job's or not.")


def nccl(profile: Profile) -> Table | Note:
    """Each collective's calls, with the host's time and the GPU's."""
    if (rows := tables.nccl_summary(profile)).empty:
        return Note("The captures hold no calls of collectives.")
    rows = rows.sort_values("kernel_ns", ascending=False)
    table = {
        "collective": list(rows["collective"]),
        "calls": _each(rows["count"], "{:,}".format),
        "bytes": _each(rows["bytes"], format_size),
        "enqueueing": _each(rows["host_ns"].mask(rows["host_ns"] == 0), duration),
        "in kernels": _each(rows["kernel_ns"].mask(rows["kernel_ns"] == 0), duration),
    }
    return Table(_filled(table))


def lateness(profile: Profile, most: int) -> Table | Note | None:
    """The ranks that are furthest behind the others, and the verdict on each."""
    if profile.matched.launches["wait_ns"].isna().all():
        return None  # as the figure of waiting says
    if profile.late.empty:
        return Note("No collective was matched on all of its ranks, so there is no verdict on any.")
    rows = profile.late.head(most)
    table = rows[["rank", "host", "communicator", "verdict"]].assign(
        **{
            "long waits that it caused": [
                f"{row.late_in:,} of {row.long_waits:,}" for row in rows.itertuples()
            ],
            "behind by": _each(rows["behind_ns"], duration),
            f"cost {profile.per}": _each(rows["cost_ns"], duration),
        }
    )
    return Table(table)


def baseline(profile: Profile, rates: pd.DataFrame) -> Table | None:
    """The figures of `against_baseline`, the dearest first."""
    if rates.empty:
        return None
    floor, ceiling = (rates["complete"].map({True: "", False: sign}) for sign in "≥≤")

    def bounded(signs: pd.Series, cells: list[str]) -> list[str]:
        return [cell and sign + cell for sign, cell in zip(signs, cells, strict=True)]

    table = {
        "collective": list(rates["collective"]),
        "group": list(map(layout, rates["group_size"], rates["nodes"])),
        "size": _each(rates["bytes"], format_size),
        "calls": _each(rates["calls"], "{:,}".format),
        "transfer": bounded(ceiling, _each(rates["transfer_us"] * 1e3, duration)),
        "job GB/s": bounded(floor, _each(rates["busbw_gb_s"], format_number)),
        "baseline GB/s": _each(rates["baseline_busbw_gb_s"], format_number),
        "reached": bounded(floor, _each(rates["percent_of_baseline"], "{:.0f}%".format)),
        f"cost {profile.per}": bounded(ceiling, _each(rates["exposed_cost_s"] * 1e9, duration)),
        "the baseline": _each(rates["baseline"], lambda fit: "" if fit == "same" else fit),
    }
    return Table(_filled(table))


def baseline_commands(profile: Profile, rates: pd.DataFrame) -> Commands | None:
    """The commands that measure a baseline at exactly the job's sizes."""
    found = commands(rates, on_cpu=profile.on_cpu)
    lines = {f"To measure exactly these sizes on {where}:": line for where, line in found}
    return Commands(lines) if lines else None
