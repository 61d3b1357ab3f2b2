"""Formatting for the tables and plots of a notebook, and the HTML pages made from them."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.report.display import Table, has_rows
    from rackbook.report.plots import log_axis, set_title, size_axis
    from rackbook.report.theme import set_theme

__all__, __getattr__, __dir__ = exports(__name__)
