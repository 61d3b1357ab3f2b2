"""Where does the GPU time go, and which rank is late? From nsys captures and PyTorch traces."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.nsight.analysis import Analysis
    from rackbook.nsight.baseline import read_baseline
    from rackbook.nsight.marks import mark_steps
    from rackbook.nsight.measuring import capture
    from rackbook.nsight.parts import show
    from rackbook.nsight.profile import read
    from rackbook.nsight.spec import Study

__all__, __getattr__, __dir__ = exports(__name__)
