"""The JSON results of `vllm bench serve`, and of its forks in SGLang and TensorRT-LLM."""

import re
from typing import Any

from rackbook.serving.analysis.points import STATISTICS
from rackbook.serving.readers.fields import Point, at, number, ramp

# The offline benchmarks of these projects also write `output_throughput`, but no such latency.
_LATENCY = re.compile(r"(mean|median)_(ttft|tpot|itl|e2el|e2e_latency)(_ms)?")
_SGLANG = {"total_output_tokens_retokenized", "total_output_retokenized", "mean_e2e_latency_ms"}
_SGLANG_SERVER = ("tp_size", "dp_size", "pp_size", "ep_size", "quantization", "version")
_SGLANG_WORKLOAD = ("random_input_len", "random_output_len", "random_range_ratio")
# `tpot` is what the other tools call inter-token latency. `itl` is the gap between chunks.
_TIMES = {
    "ttft_ms": ["ttft"],
    "itl_ms": ["tpot"],
    "latency_ms": ["e2el", "e2e_latency"],
    "chunk_gap_ms": ["itl"],
}


def parse(result: dict[str, Any]) -> list[Point]:
    is_result = result.keys() & {"output_throughput", "output_token_throughput"} and (
        "completed" in result and any(map(_LATENCY.fullmatch, result))
    )
    if not is_result or result.get("run_number") == -1:  # the warm-up of `vllm bench sweep`
        return []
    point = _counts(result) | _load(result)
    for ours, theirs in _TIMES.items():
        for name in (*STATISTICS, "std"):
            word = name.replace("p50", "median")
            keys = [f"{name}_{time}_ms" for time in theirs]
            keys += [f"{word}_{time}{unit}" for time in theirs for unit in ("_ms", "")]
            point[f"{ours}_{name}"] = number(result, *keys)
    if result.keys() & _SGLANG:
        return [point | _sglang(result, point)]
    settings = {
        "tool": "trtllm bench" if "user_throughput" in result else "vllm bench",
        "model": at(result, "model_id"),
        "server": at(result, "label"),
        "launch": number(result, "run_number"),
    }
    return [point | settings]


def _counts(result: dict[str, Any]) -> Point:
    done, failed = number(result, "completed"), number(result, "failed")
    sent = number(result, "num_prompts") or len(at(result, "output_lens") or ())
    if failed is None and done is not None and sent:
        failed = max(0, sent - done)
    seconds = number(result, "duration", "benchmark_duration")

    def per_request(*totals: str) -> float | None:
        return number(result, *totals, scale=1 / done) if done else None

    return {
        "requests": None if done is None else done + (failed or 0),
        "errors": failed,
        "output_tokens_per_s": number(result, "output_throughput", "output_token_throughput"),
        "requests_per_s": number(result, "request_throughput")
        or (done / seconds if done and seconds else None),
        "input_tokens": per_request("total_input_tokens", "total_input"),
        "output_tokens": per_request("total_output_tokens", "total_output"),
        "text_tokens": per_request("total_output_tokens_retokenized", "total_output_retokenized"),
        "cached_tokens": per_request("cache_report.total_cached_tokens"),
    }


def _load(result: dict[str, Any]) -> Point:
    cap, rate = number(result, "max_concurrency"), number(result, "request_rate")
    if at(result, "ramp_up_strategy"):
        return ramp([number(result, f"ramp_up_{end}_rps") for end in ("start", "end")], cap)
    if result.get("request_rate") == "trace":  # SGLang replayed the times of a trace
        return {}
    if cap or rate or "request_rate" not in result:
        return {"concurrency": cap, "rate": rate}
    # With neither, it sends all prompts at once, unless vLLM replayed a trace. Only the peak
    # shows that.
    prompts, peak = number(result, "num_prompts"), number(result, "max_concurrent_requests")
    done = number(result, "completed") or 0
    return {"concurrency": prompts} if peak is None or peak >= 0.9 * done else {}


def _sglang(result: dict[str, Any], point: Point) -> Point:
    server = at(result, "server_info.decode.0", "server_info")
    dataset = at(result, "dataset_name")
    is_random = str(dataset).startswith("random")
    found = {
        "tool": "sglang bench",
        "model": at(server, "served_model_name", "model_path"),
        "server": at(result, "tag"),
        "setup": [at(result, "backend"), dataset]
        + [number(result, name) for name in _SGLANG_WORKLOAD if is_random]
        + [at(server, name) for name in _SGLANG_SERVER],
        "in_flight": number(result, "concurrency"),  # measured, and not a setting
        # It records no failures. If nothing completed, every request failed.
        "complete": bool(point["requests"]),
    }
    # Lengths are uniform from this share of the maximum. A wide range has no exact mean to check.
    ratio = number(result, "random_range_ratio") if "random_range_ratio" in result else 1
    if is_random and ratio and ratio >= 0.8:
        for kind in ("input", "output"):
            longest = f"random_{kind}_len"
            found[f"asked_{kind}_tokens"] = number(result, longest, scale=(1 + ratio) / 2)
    return found
