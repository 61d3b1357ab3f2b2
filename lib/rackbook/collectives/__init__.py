"""How fast are the collectives? Measured with torch.distributed, or read from nccl-tests logs."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.collectives.analysis.listing import nccl_tests_table
    from rackbook.collectives.analysis.summaries import curve_summary, metrics
    from rackbook.collectives.analysis.verdicts import verdicts
    from rackbook.collectives.compat import highlights, plot_bandwidth, plot_latency, plot_spread
    from rackbook.collectives.findings.answer import answer
    from rackbook.collectives.findings.curves import explain
    from rackbook.collectives.measuring.measurement import measure
    from rackbook.collectives.plots import curve_points, describe
    from rackbook.collectives.readers.logs import read_logs, read_runs
    from rackbook.collectives.spec import Sweep

__all__, __getattr__, __dir__ = exports(__name__)
