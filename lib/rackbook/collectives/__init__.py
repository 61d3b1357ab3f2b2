"""How fast are the collectives? Measured with torch.distributed, or read from nccl-tests."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.collectives.curves import highlights, metrics
    from rackbook.collectives.findings import explain
    from rackbook.collectives.imported import read_logs, read_runs
    from rackbook.collectives.listing import nccl_tests_table
    from rackbook.collectives.measuring import measure
    from rackbook.collectives.plots import plot_bandwidth, plot_latency, plot_spread
    from rackbook.collectives.spec import Sweep

__all__, __getattr__, __dir__ = exports(__name__)
