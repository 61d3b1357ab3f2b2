"""Which node or link is slow? Measured pair by pair, or read from two-node nccl-tests logs."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.node_pairs.compat import plot_distribution, suspect_table
    from rackbook.node_pairs.findings.overview import explain
    from rackbook.node_pairs.findings.summary import answer
    from rackbook.node_pairs.measuring import measure
    from rackbook.node_pairs.plots import plot_map
    from rackbook.node_pairs.readers import from_logs
    from rackbook.node_pairs.spec import Survey
    from rackbook.node_pairs.tables import link_table, metrics, pair_table, save_exclude

__all__, __getattr__, __dir__ = exports(__name__)
