"""The JSON and CSV exports of aiperf and of its predecessor genai-perf."""

import csv
import re
from pathlib import Path
from typing import Any

from rackbook.serving.analysis.points import STATISTICS
from rackbook.serving.readers.fields import Point, at, number, ramp

_TO_MS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "seconds": 1e3}
_TIMES = {
    "ttft_ms": "time_to_first_token",
    "itl_ms": "inter_token_latency",
    "latency_ms": "request_latency",
    "chunk_gap_ms": "inter_chunk_latency",
}


def parse(document: dict[str, Any]) -> list[Point]:
    metrics = document.get("records") or document
    return [_metrics(metrics) | _settings(document)] if _is_export(metrics) else []


def _is_export(metrics: Any) -> bool:
    """If every request failed, aiperf exports only their number."""
    all_failed = number(metrics, "error_request_count.avg") and not number(
        metrics, "request_count.avg"
    )
    return bool(all_failed or at(metrics, "output_token_throughput.avg") is not None)


def _metrics(metrics: dict[str, Any]) -> Point:
    def mean(*names: str) -> float | None:
        return number(metrics, *(f"{name}.avg" for name in names))

    is_aiperf = bool(
        metrics.keys() & {"aiperf_version", "benchmark_duration", "error_request_count"}
    )
    done, failed = mean("request_count"), mean("error_request_count")
    point = {
        "tool": "aiperf" if is_aiperf else "genai-perf",
        "requests": (done or 0) + failed if failed else done,
        "errors": failed or (0 if is_aiperf else None),  # only aiperf counts them
        "output_tokens_per_s": 0 if failed and not done else mean("output_token_throughput"),
        "requests_per_s": mean("request_throughput"),
        "input_tokens": mean("usage_prompt_tokens", "input_sequence_length", "num_input_token"),
        "output_tokens": mean("output_sequence_length", "num_output_token"),
        "cached_tokens": mean("usage_prompt_cache_read_tokens"),
    }
    for ours, theirs in _TIMES.items():
        if not metrics.get(theirs):
            continue
        if (unit := at(metrics, f"{theirs}.unit")) not in _TO_MS:
            raise ValueError(f"{theirs} has the unknown unit {unit!r}")
        for name in (*STATISTICS, "std"):
            key = f"{theirs}.{name.replace('mean', 'avg')}"
            point[f"{ours}_{name}"] = number(metrics, key, scale=_TO_MS[unit])
    return point


def _settings(document: dict[str, Any]) -> Point:
    config = at(document, "input_config") or {}
    synthetic = ["datasets.0.prompts.isl.mean", "input.prompt.input_tokens.mean"]
    synthetic += ["input.synthetic_tokens.mean", "synthetic_input_tokens_mean"]
    # With any of these, the export still holds the default length of a synthetic prompt.
    dataset = at(
        config,
        *(
            "input.file",
            "input_file",
            "input_dataset",
            "input.payload_file",
            "input.public_dataset",
        ),
        *("input.prompt.sequence_distribution", "datasets.0.prompts.sequence_distribution"),
        *("datasets.0.path", "datasets.0.dataset"),
    )
    return _load(config) | {
        "model": at(config, "models.items.0.name", "endpoint.model_names.0", "model_names.0")
        or at(config, "model.0"),
        "server": at(config, "endpoint.urls", "endpoint.url", "u"),
        "setup": dataset,
        "asked_input_tokens": None if dataset else number(config, *synthetic),
        "asked_output_tokens": number(
            config,
            *("input.extra.max_tokens", "extra_inputs.max_tokens", "endpoint.extra.max_tokens"),
            *("datasets.0.prompts.osl.mean", "input.prompt.output_tokens.mean"),
            *("input.output_tokens.mean", "output_tokens_mean"),
        ),
        "complete": not document.get("was_cancelled") and document.get("is_complete") is not False,
    }


def _load(config: dict[str, Any]) -> Point:
    measured = [
        phase
        for phase in config.get("phases") or ()
        if "warmup" not in (at(phase, "kind"), at(phase, "name"))
        and not at(phase, "exclude_from_results")
    ]
    # The totals of several measured phases do not belong to a single load.
    load = measured[0] if len(measured) == 1 else at(config, "perf_analyzer.stimulus", "loadgen")
    load = load or config
    # A replayed trace sets its own load, and an adaptive phase searches for one.
    is_replay = at(load, "type") == "fixed_schedule" or at(config, "input.fixed_schedule")
    if is_replay or at(load, "adaptive_scale"):
        return {}
    concurrency = number(load, "concurrency")
    if series := at(load, "rate_series"):
        return ramp([number(step, "qps") for step in at(series, "points") or ()], concurrency)
    found = {"concurrency": concurrency, "rate": number(load, "request_rate", "rate")}
    # A slow start lowers the achieved rate, which must not be taken for a queue.
    return found | {"queueing": 0 if at(load, "rate_ramp", "request_rate_ramp_duration") else None}


def parse_csv(text: str, path: Path) -> list[Point]:
    header = re.search(r'^\W*Metric"?\s*([,;\t|])', text, re.I | re.M)
    if not header:
        return []
    metrics: dict[str, Any] = {}
    columns: list[str] = []
    for label, *cells in filter(None, csv.reader(text.split("\n"), delimiter=header[1])):
        # Only the last brackets hold the unit, as in `Time to First Token (error-adjusted) (ms)`.
        name, unit, *_ = *re.split(r"\((?=[^(]*$)", label.strip().lower()), ""
        if name == "metric":
            columns = [cell.strip().lower().replace("value", "avg") for cell in cells]
        elif len(cells) > len(columns) > 0 and any(cells[len(columns) :]) and "token" in name:
            raise ValueError(f"the row {label!r} has more cells than the header")
        else:
            row = dict(zip(columns, cells, strict=False))
            metrics.setdefault("_".join(name.split()), row | {"unit": unit.strip(") ")})
    _read_numbers(metrics)
    return [_metrics(metrics) | _csv_load(metrics, path)] if _is_export(metrics) else []


def _read_numbers(metrics: dict[str, Any]) -> None:
    """Normalize numbers. The tools write 1,024.21, but a spreadsheet may save 1.024,21."""
    cells = [(row, key) for row in metrics.values() for key in row if key != "unit"]
    commas = any(re.fullmatch(r"[\d.\s]+,\d\d?", row[key].strip()) for row, key in cells)
    for row, key in cells:
        text = re.sub(r"[\s'’]", "", row[key])
        row[key] = text.replace(".", "").replace(",", ".") if commas else text.replace(",", "")


def _csv_load(metrics: dict[str, Any], path: Path) -> Point:
    """A CSV file does not state its load, but the tools put it in the name of the folder."""
    place = f"{path.resolve().parent.name}/{path.name}"
    if named := re.findall(r"(concurrency|request_rate)[_=-]?(\d+(?:\.\d+)?)", place):
        return {name.removeprefix("request_"): float(value) for name, value in named}
    # Only a closed loop stays at its maximum concurrency nearly all the time.
    most, mean = (number(metrics, f"effective_concurrency.{key}") for key in ("max", "avg"))
    return {"concurrency": most} if most and mean and mean >= 0.9 * most else {}
