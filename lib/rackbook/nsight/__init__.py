"""Where does the GPU time go, and which rank is late? From nsys captures and PyTorch traces."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.nsight.analysis.profile import read
    from rackbook.nsight.compat import show
    from rackbook.nsight.job import Analysis, answer, explain
    from rackbook.nsight.measuring import capture
    from rackbook.nsight.plots import plot_timeline, plot_utilisation
    from rackbook.nsight.readers.baseline import read_baseline
    from rackbook.nsight.spec import Study
    from rackbook.nsight.wrapper.marks import mark_steps

__all__, __getattr__, __dir__ = exports(__name__)
