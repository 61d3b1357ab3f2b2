"""How fast is quantized embedding lookup, and how fast could it be?"""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.qebc.accelerated import accelerate
    from rackbook.qebc.findings import explain
    from rackbook.qebc.measuring import measure, metrics
    from rackbook.qebc.plots import (
        latency_table,
        plot_bounds,
        plot_latency,
        plot_scaling,
        plot_speedup,
        variant_table,
    )
    from rackbook.qebc.spec import Lookups, ranks_for

__all__ = [
    "Lookups",
    "accelerate",
    "explain",
    "latency_table",
    "measure",
    "metrics",
    "plot_bounds",
    "plot_latency",
    "plot_scaling",
    "plot_speedup",
    "ranks_for",
    "variant_table",
]
__getattr__ = exports(
    __name__,
    Lookups="spec",
    accelerate="accelerated",
    explain="findings",
    latency_table="plots",
    measure="measuring",
    metrics="measuring",
    plot_bounds="plots",
    plot_latency="plots",
    plot_scaling="plots",
    plot_speedup="plots",
    ranks_for="spec",
    variant_table="plots",
)
