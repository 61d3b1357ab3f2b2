"""Context-parallel load balance: which sharding plan spreads attention evenly over the ranks?"""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.context_parallel.analysis.counting import count
    from rackbook.context_parallel.analysis.metrics import metrics
    from rackbook.context_parallel.compat import (
        highlights,
        plot_scaling,
        plot_timing,
        plot_trade_off,
        plot_work,
    )
    from rackbook.context_parallel.findings import answer, explain
    from rackbook.context_parallel.measuring import measure
    from rackbook.context_parallel.planning.masks import Mask
    from rackbook.context_parallel.planning.plans import plan
    from rackbook.context_parallel.plots import plot_masks
    from rackbook.context_parallel.spec import Study

__all__, __getattr__, __dir__ = exports(__name__)
