"""What throughput, at what speed per user? Measured on any OpenAI-compatible endpoint."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.serving.findings import explain
    from rackbook.serving.measuring import measure
    from rackbook.serving.overview import failures, highlights, metrics, workload
    from rackbook.serving.plots import plot_load, plot_pareto
    from rackbook.serving.points import summarize
    from rackbook.serving.spec import Sweep

__all__, __getattr__, __dir__ = exports(__name__)
