"""The data and the title of the plots. The notebook draws them with seaborn."""

import pandas as pd

from rackbook.collectives.analysis.curves import curve_name
from rackbook.collectives.analysis.tables import as_launches
from rackbook.inputs.units import format_size
from rackbook.prose import count, listing
from rackbook.report.plots import shorten

_MAX_LINES = 8  # per collective
_SLOWEST_LINES = 3  # that are kept if there are more
_OTHERS = "all other runs"
_FIRST = (_OTHERS, "out of place")  # these get the first colour of the palette


def curve_points(launches: pd.DataFrame) -> pd.DataFrame:
    """Prepare a `launches`, `summary` or `read_logs` table for plots and pivot tables.

    Rows of 0 bytes are dropped. If there are several series (logs), each curve keeps one
    placement: out of place if it was measured. These columns are added or changed:

    line: a legend entry. It is the placement, or the series if there are several. If a collective
        has more than 8 series, all but the 3 slowest share the entry "all other runs".
    curve: a label for the collective, series and placement.
    message_size: a label such as "64 MiB", ordered by size.
    bandwidth_spread: the range of the bandwidth between repeats, as a fraction of its median.
    launch_bound: whether the CPU's launch overhead limited any launch at this size.
    """
    rows = as_launches(launches).query("bytes > 0")
    placements = rows.groupby(["series", "collective"])["in_place"]
    if rows["series"].nunique() > 1:
        rows = rows[~rows["in_place"] | placements.transform("all")]
        line = _series_lines(rows)
        curve = pd.Series(map(curve_name, rows["collective"], rows["series"]), rows.index)
    else:
        line = rows["in_place"].map({False: "out of place", True: "in place"}).astype("string")
        curve = rows["collective"] + (", " + line).where(placements.transform("nunique") > 1, "")
    cases = rows.groupby(["series", "collective", "in_place", "bytes"])
    low, middle, high = map(cases["algbw_gb_s"].transform, ("min", "median", "max"))
    sizes = rows["bytes"].map(_size_label)
    return rows.assign(
        collective=_short_labels(rows["collective"], 30).astype(str),
        line=_short_labels(line, 70),
        curve=_short_labels(curve, 50),
        message_size=pd.Categorical(sizes, sizes.iloc[rows["bytes"].argsort()].unique(), True),
        bandwidth_spread=((high - low) / middle).where(cases["launch"].transform("size") > 1),
        launch_bound=cases["launch_bound"].transform("any"),
    )


def _series_lines(rows: pd.DataFrame) -> pd.Series:
    curves = rows.sort_values("bytes").groupby(["collective", "series"])
    ends = curves["busbw_gb_s"].last().groupby("collective")
    named = (ends.transform("size") <= _MAX_LINES) | (ends.rank("first") <= _SLOWEST_LINES)
    is_named = rows.join(named.rename("named"), on=["collective", "series"])["named"]
    return rows["series"].where(is_named, _OTHERS)


def _short_labels(names: pd.Series, length: int) -> pd.Categorical:
    """Shorten long names, and number those that would become equal."""
    labels: dict[str, str] = {}
    for number, name in enumerate(sorted(names.unique(), key=_FIRST.__contains__, reverse=True), 1):
        label = shorten(name, length)
        labels[name] = f"{label} ({number})" if label in labels.values() else label
    return pd.Categorical(names.map(labels), list(labels.values()))


def _size_label(size: int) -> str:
    """A size that was rounded down to fit the ranks gets the label of its power of two."""
    power = 1 << size.bit_length()
    return format_size(power if size > 0.98 * power else size)


def describe(launches: pd.DataFrame) -> str:
    """Describe a table for the title of a plot, such as "Gloo on CPU, 2 ranks, 3 launches"."""
    rows = as_launches(launches)
    names, gpus = rows["series"].unique(), rows["gpu"].unique()
    sizes = rows["group_size"].dropna().unique()
    source = shorten(names[0], 80) if len(names) == 1 else count(len(names), "run")
    parts = [
        source,
        listing((shorten(gpu, 40) for gpu in gpus if gpu not in source), 3),
        count(sizes[0], "rank") if len(sizes) == 1 and rows["group_size"].notna().all() else "",
        count(n, "launch") if len(names) == 1 and (n := rows["launch"].nunique()) > 1 else "",
    ]
    return ", ".join(filter(None, parts)) + ("" if rows["complete"].all() else " (some incomplete)")
