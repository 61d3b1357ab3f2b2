import matplotlib as mpl
import matplotlib.pyplot as plt
import pandas as pd
import pytest
import seaborn as sns

from rackbook.report import log_axis, set_title, size_axis
from rackbook.report.plots import as_image, standalone

NO_FORMULA = "$x^$"  # matplotlib raises an error if it reads this as mathematics
CURVE = pd.DataFrame({"bytes": [2**power for power in range(10, 27)], "name": NO_FORMULA})


@standalone
def plot(rows, ax=None):
    ax = sns.lineplot(rows, x="bytes", y="bytes", hue="name", ax=ax or plt.subplots()[1])
    size_axis(ax)
    log_axis(ax)
    set_title(ax, f"{NO_FORMULA} " * 60)
    return ax


def test_text_with_dollars_stays_text_and_a_long_title_wraps():
    png, description, width = as_image(plot(CURVE))
    assert png and description.startswith(NO_FORMULA)
    assert width <= 1000  # the column of a report


def test_a_size_axis_has_binary_ticks_that_end_at_the_largest_size():
    labels = [label.get_text() for label in plot(CURVE).axes[0].get_xticklabels()]
    assert {"1 KiB", "64 MiB"} <= set(labels)


@pytest.mark.parametrize("values", [[], [0], [4096], [0, 3, 4]])
def test_log_axes_accept_one_point_and_values_that_are_not_positive(values):
    assert as_image(plot(pd.DataFrame({"bytes": values, "name": "a"})))[0]


def test_a_library_plot_changes_no_setting_and_leaves_only_the_callers_figure_open():
    plt.close("all")
    figure, ax = plt.subplots()
    settings = dict(mpl.rcParams)
    plot(CURVE)
    assert plot(CURVE, ax=ax) is figure
    assert (plt.get_fignums(), dict(mpl.rcParams)) == ([figure.number], settings)
    plt.close(figure)
