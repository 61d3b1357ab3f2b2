"""Which plan spreads attention evenly? Counted from the mask, then run with flex_attention."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.context_parallel.counting import count
    from rackbook.context_parallel.findings import explain
    from rackbook.context_parallel.masks import Mask
    from rackbook.context_parallel.measuring import measure
    from rackbook.context_parallel.plans import plan
    from rackbook.context_parallel.plots import (
        plot_masks,
        plot_scaling,
        plot_timing,
        plot_trade_off,
        plot_work,
    )
    from rackbook.context_parallel.spec import Study
    from rackbook.context_parallel.tables import highlights, metrics

__all__, __getattr__, __dir__ = exports(__name__)
