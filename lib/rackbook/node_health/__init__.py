"""Is every GPU and node healthy? Measured under load, or read from saved nvidia-smi output."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.node_health.analysis import device_table, metrics
    from rackbook.node_health.findings import answer, explain, save_exclude
    from rackbook.node_health.measuring import measure
    from rackbook.node_health.plots import plot_map
    from rackbook.node_health.readers import read_files
    from rackbook.node_health.spec import HealthCheck

__all__, __getattr__, __dir__ = exports(__name__)
