"""The JSON report of guidellm."""

from typing import Any

from rackbook.serving.analysis.points import STATISTICS
from rackbook.serving.readers.fields import Point, at, number


def parse(report: dict[str, Any]) -> list[Point]:
    benchmarks = report.get("benchmarks")
    return [
        _point(benchmark, report)
        for benchmark in (benchmarks if isinstance(benchmarks, list) else ())
        if at(benchmark, "metrics.output_tokens_per_second")
    ]


def _point(benchmark: dict[str, Any], report: dict[str, Any]) -> Point:
    metrics = benchmark["metrics"]
    strategy = at(benchmark, "config.strategy", "args.strategy", "scheduler.strategy")
    totals = at(benchmark, "metrics.request_totals", "request_totals")
    kind = at(strategy, "type_", "kind")
    done, failed = number(totals, "successful"), number(totals, "errored")
    cut_off = number(totals, "incomplete") or 0
    cut_off_share = cut_off and cut_off / (cut_off + (done or 0) + (failed or 0))

    def mean(name: str) -> float | None:
        return number(metrics, f"{name}.successful.mean")

    point = {
        "tool": "guidellm",
        "model": at(benchmark, "config.backend.model", "worker.backend_model")
        or at(report, "args.model", "args.backend_kwargs.model"),
        "server": at(benchmark, "config.backend.target", "worker.backend_target"),
        "concurrency": 1 if kind == "synchronous" else number(strategy, "streams"),
        "rate": number(strategy, "rate"),
        # Requests that its time limit cut off count as neither successful nor failed.
        "requests": None if done is None else done + (failed or 0),
        "errors": failed,
        "cut_off_share": cut_off_share,
        "complete": cut_off_share <= 0.5,
        "output_tokens_per_s": mean("output_tokens_per_second"),
        "requests_per_s": mean("requests_per_second"),
        "input_tokens": mean("prompt_token_count"),
        "output_tokens": mean("output_token_count"),
        "asked_input_tokens": number(report, "config.spec.data.0.prompt_tokens"),
        "asked_output_tokens": number(report, "config.spec.data.0.output_tokens"),
        "in_flight": mean("request_concurrency"),
    }
    # Its `time_per_output_token_ms` includes the prefill, so it is not used.
    times = {
        "ttft_ms": ("time_to_first_token_ms", 1),
        "itl_ms": ("inter_token_latency_ms", 1),
        "latency_ms": ("request_latency", 1000),
    }
    for ours, (theirs, scale) in times.items():
        spread = at(metrics, f"{theirs}.successful")
        for name in STATISTICS:
            keys = (name.replace("p50", "median"), f"percentiles.{name}")
            point[f"{ours}_{name}"] = number(spread, *keys, scale=scale) or None
    return point
