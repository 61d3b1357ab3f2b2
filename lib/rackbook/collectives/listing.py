"""The figures in the layout that nccl-tests prints."""

from typing import Any

import pandas as pd

from rackbook.collectives.measurement import middle_launches
from rackbook.report.display import Listings

_LEFT, _HALF = "{:>12} {:>12} {:>9} {:>6} {:>5}", "  {:>10} {:>7} {:>7} {:>6}"
_HEADER = [
    f"#{'out-of-place':>73}{'in-place':>33}",
    "#" + _LEFT.format("size", "count", "type", "redop", "root")[1:]
    + _HALF.format("time", "algbw", "busbw", "#wrong") * 2,
    "#" + _LEFT.format("(B)", "(elements)", "", "", "")[1:]
    + _HALF.format("(us)", "(GB/s)", "(GB/s)", "") * 2,
]  # fmt: skip


def nccl_tests_table(launches: pd.DataFrame) -> Listings:
    """One table a curve, with each size as its middle launch had it."""
    curves: dict[str, dict[int, dict[bool, Any]]] = {}
    for row in middle_launches(launches).itertuples():
        sizes = curves.setdefault(f"{row.collective} · {row.series}", {})
        sizes.setdefault(row.bytes, {})[row.in_place] = row
    return Listings(
        {
            title: "\n".join([*_HEADER, *(_line(sizes[size]) for size in sorted(sizes))])
            for title, sizes in curves.items()
        }
    )


def _line(halves: dict[bool, Any]) -> str:
    row = next(iter(halves.values()))
    line = _LEFT.format(row.bytes, row.count, row.dtype, row.reduction, row.root)
    line += "".join(_half(halves.get(in_place)) for in_place in (False, True))
    line += "  launch-bound" * any(half.launch_bound for half in halves.values())
    return line + "  incomplete" * (not row.complete)


def _half(row: Any) -> str:
    if row is None:
        return _HALF.format(*"----")
    rates = (f"{rate:.{2 if rate >= 1 else 3}f}" for rate in (row.algbw_gb_s, row.busbw_gb_s))
    return _HALF.format(f"{row.time_us:.1f}", *rates, "N/A" if pd.isna(row.wrong) else row.wrong)
