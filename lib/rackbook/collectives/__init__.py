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

__all__ = [
    "Sweep",
    "explain",
    "highlights",
    "measure",
    "metrics",
    "nccl_tests_table",
    "plot_bandwidth",
    "plot_latency",
    "plot_spread",
    "read_logs",
    "read_runs",
]
__getattr__ = exports(
    __name__,
    Sweep="spec",
    explain="findings",
    highlights="curves",
    measure="measuring",
    metrics="curves",
    nccl_tests_table="listing",
    plot_bandwidth="plots",
    plot_latency="plots",
    plot_spread="plots",
    read_logs="imported",
    read_runs="imported",
)
