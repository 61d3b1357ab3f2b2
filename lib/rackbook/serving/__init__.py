"""Throughput and latency of LLM servers that have an OpenAI-compatible API."""

from typing import TYPE_CHECKING

from rackbook.lazy import exports

if TYPE_CHECKING:
    from rackbook.serving.analysis.metrics import metrics
    from rackbook.serving.analysis.summary import summarize
    from rackbook.serving.compat import failures, highlights, plot_load, plot_pareto, workload
    from rackbook.serving.findings.conclusions import answer, explain
    from rackbook.serving.measuring.measurement import measure
    from rackbook.serving.plots import label_loads
    from rackbook.serving.spec import Sweep

__all__, __getattr__, __dir__ = exports(__name__)
