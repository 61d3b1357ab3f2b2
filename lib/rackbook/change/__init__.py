"""Comparing two runs. This reads only `metrics` and `result.json`, so it serves every notebook."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.change.analysis import compare_runs
    from rackbook.change.compat import plot_curves
    from rackbook.change.findings import answer, explain
    from rackbook.change.plots import plot_ratios
    from rackbook.change.spec import Sides
    from rackbook.change.tables import difference_table, save_markdown, verdict_table
    from rackbook.record.tables import x_label

__all__, __getattr__, __dir__ = exports(__name__)
