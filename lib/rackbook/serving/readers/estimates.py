"""Estimates, from another tool's totals, of what the sanity checks need.

Our own client computes these columns from single requests. Other tools save only statistics.
"""

import math

from rackbook.serving.analysis.points import MIN_BUFFERED_TOKENS, TIMES, load_label
from rackbook.serving.readers.fields import Point
from rackbook.serving.worker.stream import BURST_S

_COUNTS = ("concurrency", "requests", "errors")
_BURST_MS = 1e3 * BURST_S
_SUSPECT_ITL_MS = 1  # possible, but not if decoding is also under this share of the TTFT:
_SUSPECT_DECODE_SHARE = 0.05
_LONGEST_RESPONSE = 3  # times the mean, if the file does not show the tail


def with_estimates(stated: Point) -> Point:
    itl_ms = _mean_itl_ms(stated)
    # The tools write 0 for a time that they did not measure.
    point = {name: it for name, it in stated.items() if it or not name.startswith(TIMES)}
    point |= {name: round(point[name]) for name in _COUNTS if name in point}  # may be averages
    if itl_ms:
        point["itl_ms_mean"] = itl_ms
    if "itl_ms_p50" not in point and point.get("chunk_gap_ms_p50"):  # older SGLang has no TPOT
        point["itl_ms_p50"] = point["chunk_gap_ms_p50"]

    decode_ms = (itl_ms or math.nan) * (point.get("output_tokens", math.nan) - 1)
    latency_ms = point.get("latency_ms_mean", point.get("ttft_ms_mean", math.nan) + decode_ms)
    in_flight = point.get("requests_per_s", math.nan) * latency_ms / 1e3  # Little's law
    estimates = _buffering(stated, itl_ms) | {
        "in_flight": in_flight,
        "queueing": _queueing(point, decode_ms),
        "complete": True,
    }
    point = {name: it for name, it in estimates.items() if not math.isnan(it)} | point
    label = load_label(point.get("concurrency"), point.get("rate"), point.get("in_flight"))
    return {"load": label} | point


def _mean_itl_ms(point: Point) -> float | None:
    """The stated mean, or else the one that the mean latency and TTFT imply, or else the median."""
    if "itl_ms_mean" in point:
        return float(point["itl_ms_mean"])
    if (
        point.get("ttft_ms_mean")
        and point.get("latency_ms_mean")
        and point.get("output_tokens", 0) > 1
    ):
        decode_ms = max(0, point["latency_ms_mean"] - point["ttft_ms_mean"])
        return float(decode_ms / (point["output_tokens"] - 1))
    return point.get("itl_ms_p50", point.get("chunk_gap_ms_mean", point.get("chunk_gap_ms_p50")))


def _buffering(point: Point, itl_ms: float | None) -> Point:
    tokens, ttft_ms = point.get("output_tokens", math.inf), point.get("ttft_ms_p50")
    ttft_ms = ttft_ms or point.get("ttft_ms_mean", 0)
    if itl_ms is None or tokens < MIN_BUFFERED_TOKENS or not (itl_ms or ttft_ms):
        return {}
    usual_ms = min(itl_ms, point.get("itl_ms_p50", itl_ms))
    is_brief = usual_ms < _SUSPECT_ITL_MS and usual_ms * tokens < _SUSPECT_DECODE_SHARE * ttft_ms
    if usual_ms < _BURST_MS or is_brief:  # whole responses arrived at once
        return {"buffered_share": 1, "bursts": 1}
    mean, std = point.get("chunk_gap_ms_mean"), point.get("chunk_gap_ms_std", math.nan)
    if not 0 < point.get("chunk_gap_ms_p50", 0) < _BURST_MS:
        return {}
    # Most chunks came together with the one before. If each gap is either zero or a full pause,
    # the mean and the deviation give the share of gaps that are pauses.
    pauses = itl_ms * tokens * mean / (mean**2 + std**2) if mean else math.nan
    return {"buffered_share": 1, "bursts": 1 + pauses}


def _queueing(point: Point, decode_ms: float) -> float:
    """By how much an open loop outlasted its arrivals and last response, per second of arrivals."""
    if not all(map(point.get, ("rate", "requests", "requests_per_s"))):
        return math.nan
    arrivals_s = point["requests"] / point["rate"]
    run_s = (point["requests"] - point.get("errors", 0)) / point["requests_per_s"]
    longest_ms = point.get("latency_ms_p99", math.nan) - point.get("ttft_ms_p99", math.nan)
    if math.isnan(longest_ms):
        longest_ms = _LONGEST_RESPONSE * decode_ms
    ttft_ms: float = point.get("ttft_ms_p50") or point.get("ttft_ms_mean", math.nan)
    last_ms = ttft_ms + max(longest_ms, decode_ms)
    if math.isnan(last_ms):  # the responses were not streamed
        last_ms = point.get("latency_ms_p99", math.nan)
    excess = (run_s - last_ms / 1e3) / arrivals_s - 1
    noise = 2 / math.sqrt(point["requests"])  # of the time that Poisson arrivals take
    return 0.0 if excess <= noise else float(excess)
