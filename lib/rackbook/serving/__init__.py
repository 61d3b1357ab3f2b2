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

__all__ = [
    "Sweep",
    "explain",
    "failures",
    "highlights",
    "measure",
    "metrics",
    "plot_load",
    "plot_pareto",
    "summarize",
    "workload",
]
__getattr__ = exports(
    __name__,
    Sweep="spec",
    explain="findings",
    failures="overview",
    highlights="overview",
    measure="measuring",
    metrics="overview",
    plot_load="plots",
    plot_pareto="plots",
    summarize="points",
    workload="overview",
)
