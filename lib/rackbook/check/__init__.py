"""Is this cluster ready, and what do its faults cost? One verdict from four notebooks."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.check.analysis.costs import price
    from rackbook.check.analysis.faults import diagnose
    from rackbook.check.analysis.tables import tables_of
    from rackbook.check.findings import answer, explain
    from rackbook.check.page import save_files, show_faults
    from rackbook.check.plots import plot_nodes
    from rackbook.check.readers import read_stages
    from rackbook.check.spec import Acceptance

__all__, __getattr__, __dir__ = exports(__name__)
