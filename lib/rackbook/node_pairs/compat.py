"""Released functions that the notebook no longer uses."""

import pandas as pd
import seaborn as sns

from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.plots import COLORS
from rackbook.node_pairs.tables import link_table, pair_table
from rackbook.report.display import Note, Table
from rackbook.report.plots import set_title, standalone


@standalone
def plot_distribution(verdicts: Verdicts | pd.DataFrame) -> sns.FacetGrid | Note:
    """Draw the bandwidth and latency of each pair as points. It takes what `plot_map` takes."""
    labels = {"busbw_gb_s": "bandwidth (GB/s)", "latency_us": "latency (µs)"}
    pairs = pair_table(verdicts).dropna(subset="busbw_gb_s").rename(columns=labels)
    if len(pairs) < 3:
        return Note("A distribution needs at least three pairs.")
    values = pairs.melt("verdict", list(labels.values())).dropna()
    layout = {"col": "variable", "sharex": False, "height": 2.5, "aspect": 2.1}
    grid = sns.catplot(values, x="value", y="verdict", hue="verdict", palette=COLORS, **layout)
    grid.set_titles("{col_name}").set(xlim=(0, None), xlabel="")
    set_title(grid, f"One point per pair: {pairs['source'].iloc[0]}")
    return grid


def suspect_table(verdicts: Verdicts | pd.DataFrame) -> Table:
    """Show every measurement of the slow and failed links. `link_table` describes the columns."""
    links = link_table(verdicts).dropna(subset="suspect").set_index("suspect").sort_index()
    rows = links.loc[:, "round":"latency_us"].assign(share=links["share"], error=links["error"])
    return Table(rows.dropna(axis="columns", how="all"), if_empty="No link is slow or has failed.")
