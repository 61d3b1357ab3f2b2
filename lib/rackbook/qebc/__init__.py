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

__all__, __getattr__, __dir__ = exports(__name__)
