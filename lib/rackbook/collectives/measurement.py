"""The tables that every source gives: our own ranks, nccl-tests' binaries, and logs."""

from typing import Any, NamedTuple

import pandas as pd

from rackbook.record.findings import Finding
from rackbook.record.tables import typed

COLUMNS = {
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
    "mean_time_us": "float64",  # over ranks, where `time_us` is the slowest rank's
    "launch_bound": "bool",
    "count": "int64",  # the elements that one call names
    "dtype": "string",
    "reduction": "string",
    "root": "string",
    "series": "string",  # with `collective`, the curve that a row lies on
    "launch": "int64",
    "group_size": "Int64",  # the ranks of one communicator
    "hosts": "string",
    "gpu": "string",  # `CPU` for Gloo
    "link_gbit_s": "float64",  # what a ring through these ranks can carry, where that is known
}
SUMMARY = list(COLUMNS)[:12]


class Measurement(NamedTuple):
    summary: pd.DataFrame  # one row a size and placement
    launches: pd.DataFrame  # the same for each launch, with all of COLUMNS
    findings: list[Finding]  # about how the figures came about


def table(rows: Any) -> pd.DataFrame:
    return typed(rows, COLUMNS, launch=0, section=0, launch_bound=False)


def middle_launches(launches: pd.DataFrame) -> pd.DataFrame:
    """Each case as its middle launch had it, so that a row's figures agree with each other.

    Of two middle ones it is the slower. Wrong values are those of all launches together.
    """
    cases = launches.groupby(["series", "collective", "bytes", "in_place"], sort=False)
    place = cases["time_us"].rank(method="first", na_option="bottom") - 1
    rows = launches.assign(
        wrong=cases["wrong"].transform("sum", min_count=1),
        complete=launches.groupby(["series", "collective"])["complete"].transform("all"),
        order=cases.ngroup(),
    )
    middle = rows[place == cases["time_us"].transform("size") // 2]
    return middle.sort_values("order").drop(columns="order").reset_index(drop=True)
