"""The results in the text layout of nccl-tests."""

import pandas as pd

from rackbook.collectives.analysis.tables import as_launches, median_launches
from rackbook.report.display import Listings, Note

_CASE = {  # the heading and the unit of each column
    "bytes": ("size", "(B)"),
    "count": ("count", "(elements)"),
    "dtype": ("type", ""),
    "reduction": ("redop", ""),
    "root": ("root", ""),
}


def nccl_tests_table(launches: pd.DataFrame) -> Listings | Note:
    """Show a `launches`, `summary` or `read_logs` table as nccl-tests prints it.

    There is one block of text per curve. Each size shows its median launch.
    """
    rows = median_launches(as_launches(launches))
    if rows.empty:
        return Note("No size has a result, so there is nothing to list.")
    titles = rows["collective"] + " · " + rows["series"]
    rows = rows.set_index(
        [pd.CategoricalIndex(titles, titles.unique()), rows["bytes"]]
    ).sort_index()
    sizes = rows.groupby(level=[0, 1])
    case = sizes[list(_CASE)].first()
    case["count"] = case["count"].astype(str).where(case["dtype"] != "")
    results = pd.DataFrame(
        {
            ("time", "(us)"): rows["time_us"].map("{:.1f}".format),
            ("algbw", "(GB/s)"): rows["algbw_gb_s"].map(_rate),
            ("busbw", "(GB/s)"): rows["busbw_gb_s"].map(_rate),
            ("#wrong", ""): rows["wrong"].astype("string").fillna("N/A"),
        }
    )
    notes = sizes["launch_bound"].any().map({True: "launch-bound ", False: ""})
    notes += sizes["complete"].all().map({True: "", False: "incomplete"})
    parts = {
        "": case.set_axis(pd.MultiIndex.from_tuples(_CASE.values()), axis="columns"),
        "out-of-place": results[~rows["in_place"]],
        "in-place": results[rows["in_place"]],
        " ": notes.to_frame(("", "")),
    }
    text = pd.concat(parts, axis="columns").fillna("-").to_string(index=False, col_space=7)
    placements, names, units, *lines = map(str.rstrip, text.splitlines())
    blocks = (" " + pd.Series(lines, case.index)).groupby(level=0).agg("\n".join)
    return Listings((f"#{placements}\n#{names}\n#{units}\n" + blocks).to_dict())


def _rate(gb_s: float) -> str:
    return f"{gb_s:.{2 if gb_s >= 1 else 3}f}"
