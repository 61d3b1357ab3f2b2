"""How fast is quantized embedding lookup, and how fast could it be?

Describe the benchmark with `Lookups`, run it with `measure`, and interpret the result with
`recommend`, `explain` and `answer`. `accelerate` speeds up a TorchRec module in your own server.
"""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.qebc.accelerated import accelerate
    from rackbook.qebc.analysis import metrics, recommend
    from rackbook.qebc.compat import (
        latency_table,
        plot_bounds,
        plot_latency,
        plot_scaling,
        plot_speedup,
        variant_table,
    )
    from rackbook.qebc.findings.conclusions import answer, explain
    from rackbook.qebc.measuring import measure
    from rackbook.qebc.spec import Lookups, ranks_for

__all__, __getattr__, __dir__ = exports(__name__)
