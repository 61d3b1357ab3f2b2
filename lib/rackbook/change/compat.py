"""Released names that the notebook no longer uses."""

import seaborn as sns

from rackbook.change.analysis import Change
from rackbook.record.tables import x_label
from rackbook.report.display import Note
from rackbook.report.plots import log_axis, set_title, size_axis, standalone


@standalone
def plot_curves(change: Change) -> sns.FacetGrid | Note:
    """Plot both runs for up to nine curves, starting with those that changed.

    To change the plot, start from `change.curves`, as the notebook does.
    """
    curves = change.curves
    if curves.empty:
        return Note("The runs have no curve in common.")
    shown = curves[curves["curve"].isin(curves["curve"].unique()[:9])]
    grid = sns.FacetGrid(
        shown, col="curve", col_wrap=3, height=2.7, aspect=1.3, sharex=False, sharey=False
    )
    grid.map_dataframe(
        sns.lineplot, x="x", y="value", hue="side", estimator="median", errorbar=("pi", 100)
    )
    grid.set_titles("{col_name}").set_axis_labels("size or load", "").add_legend()
    size_axis(grid, label=x_label)
    log_axis(grid)
    set_title(grid, f"Median and range of the launches. {change.hardware}")
    return grid
