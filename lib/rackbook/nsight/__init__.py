"""Where does the GPU time go, and which rank is late? From nsys captures and PyTorch traces."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.nsight.baseline import against_baseline, read_baseline
    from rackbook.nsight.call_plots import plot_baseline, plot_cost, plot_durations, plot_waiting
    from rackbook.nsight.change import since
    from rackbook.nsight.findings import explain, explain_change
    from rackbook.nsight.marks import mark_steps
    from rackbook.nsight.measuring import capture, earlier
    from rackbook.nsight.plots import (
        plot_change,
        plot_gpu_metrics,
        plot_pace,
        plot_split,
        plot_timeline,
        plot_utilisation,
    )
    from rackbook.nsight.profile import read
    from rackbook.nsight.spec import Study
    from rackbook.nsight.tables import metrics, tables_of
    from rackbook.nsight.views import (
        show_baseline,
        show_commands,
        show_lateness,
        show_nccl,
        show_summary,
    )

__all__ = [
    "Study",
    "against_baseline",
    "capture",
    "earlier",
    "explain",
    "explain_change",
    "mark_steps",
    "metrics",
    "plot_baseline",
    "plot_change",
    "plot_cost",
    "plot_durations",
    "plot_gpu_metrics",
    "plot_pace",
    "plot_split",
    "plot_timeline",
    "plot_utilisation",
    "plot_waiting",
    "read",
    "read_baseline",
    "show_baseline",
    "show_commands",
    "show_lateness",
    "show_nccl",
    "show_summary",
    "since",
    "tables_of",
]
__getattr__ = exports(
    __name__,
    Study="spec",
    against_baseline="baseline",
    capture="measuring",
    earlier="measuring",
    explain="findings",
    explain_change="findings",
    mark_steps="marks",
    metrics="tables",
    plot_baseline="call_plots",
    plot_change="plots",
    plot_cost="call_plots",
    plot_durations="call_plots",
    plot_gpu_metrics="plots",
    plot_pace="plots",
    plot_split="plots",
    plot_timeline="plots",
    plot_utilisation="plots",
    plot_waiting="call_plots",
    read="profile",
    read_baseline="baseline",
    show_baseline="views",
    show_commands="views",
    show_lateness="views",
    show_nccl="views",
    show_summary="views",
    since="change",
    tables_of="tables",
)
