"""Parsers for the result files of genai-perf, aiperf, guidellm and `vllm bench serve`."""

import csv
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rackbook.inputs import files
from rackbook.serving.analysis.points import STATISTICS

Point = dict[str, Any]

MAX_CHARACTERS = 2 << 30

# Files of raw records can be huge. A file is skipped if this much of it has none of the _MARKS.
_HEAD = 16 << 20
_MARKS = re.compile(r'"(output_(token_)?throughput|benchmarks)"|output token throughput', re.I)
_TO_MS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "seconds": 1e3}
_NVIDIA_TIMES = {
    "ttft_ms": "time_to_first_token",
    "itl_ms": "inter_token_latency",
    "latency_ms": "request_latency",
}


def read(path: Path) -> list[Point]:
    """Read the points in a file. Other kinds of file have none. A damaged one raises ValueError."""
    with files.open_text(path) as file:
        if not _MARKS.search(file.read(_HEAD)):
            return []
    text = files.read_text(path, MAX_CHARACTERS).strip(" \t\n\ufeff\x1a")
    try:
        if text.startswith(("{", "[")):
            found = [point for document in _documents(text) for point in _recognise(document)]
        else:
            found = list(_nvidia_csv(text, path))
    except (AttributeError, TypeError, RecursionError, csv.Error) as error:
        raise ValueError(f"its layout is unknown: {error}") from None
    return [{name: value for name, value in p.items() if value is not None} for p in found]


def _documents(text: str) -> Iterator[Any]:
    """Parse one JSON document, a list of them, or several in a row (from `--append-result`)."""
    decoder, gap, place = json.JSONDecoder(), re.compile(r"\s*"), 0
    while place < len(text):
        document, place = decoder.raw_decode(text, place)
        yield from document if isinstance(document, list) else [document]
        place = space.end() if (space := gap.match(text, place)) else place


def _recognise(document: Any) -> Iterator[Point]:
    if _at(document, "output_throughput") is not None:
        yield _vllm(document)
    elif (
        _at(document, "output_token_throughput.avg", "records.output_token_throughput") is not None
    ):
        yield _nvidia(document.get("records") or document) | _nvidia_settings(document)
    elif isinstance(benchmarks := _at(document, "benchmarks"), list):
        for benchmark in benchmarks:
            if _at(benchmark, "metrics.output_tokens_per_second"):
                yield _guidellm(benchmark, document)


def _at(document: Any, *paths: str) -> Any:
    """The value at the first of these dotted paths that has one. Layouts vary with the version."""
    for path in paths:
        value = document
        for key in path.split("."):
            if isinstance(value, list) and key == "0":
                value = next(iter(value), None)
            else:
                value = value.get(key) if isinstance(value, dict) else None
        if value not in (None, "", [], {}):
            return value
    return None


def _number(document: Any, *paths: str, scale: float = 1) -> float | None:
    for path in paths:
        with suppress(TypeError, ValueError, OverflowError):
            if 0 <= (number := float(_at(document, path))) < math.inf:
                return number * scale
    return None


def _vllm(result: dict[str, Any]) -> Point:
    done = _number(result, "completed")
    failed = _number(result, "failed")
    if failed is None and done is not None and (sent := _number(result, "num_prompts")):
        failed = max(0, sent - done)
    rate = _number(result, "request_rate")
    # With neither a rate nor a cap, it sends all of its prompts at once.
    at_once = None if rate or "request_rate" not in result else _number(result, "num_prompts")
    point = {
        "tool": "vllm bench",
        "model": _at(result, "model_id"),
        "concurrency": _number(result, "max_concurrency") or at_once,
        "rate": rate,
        "requests": None if done is None else done + (failed or 0),
        "errors": failed,
        "output_tokens_per_s": _number(result, "output_throughput"),
        "requests_per_s": _number(result, "request_throughput"),
    }
    if done:
        point["input_tokens"] = _number(result, "total_input_tokens", scale=1 / done)
        point["output_tokens"] = _number(result, "total_output_tokens", scale=1 / done)
    # Its `tpot` is what the others call inter-token latency. Its `itl` is the gap between chunks.
    for ours, theirs in {"ttft_ms": "ttft", "itl_ms": "tpot", "latency_ms": "e2el"}.items():
        for name in STATISTICS:
            keys = [f"{word}_{theirs}_ms" for word in (name, name.replace("p50", "median"))]
            point[f"{ours}_{name}"] = _number(result, *keys) or None
    return point


def _guidellm(benchmark: dict[str, Any], report: dict[str, Any]) -> Point:
    metrics = benchmark["metrics"]
    strategy = _at(benchmark, "config.strategy", "args.strategy", "scheduler.strategy")
    totals = _at(benchmark, "metrics.request_totals", "request_totals")
    kind = _at(strategy, "type_", "kind")
    done, failed = _number(totals, "successful"), _number(totals, "errored")
    cut_off = _number(totals, "incomplete") or 0
    cut_off_share = cut_off and cut_off / (cut_off + (done or 0) + (failed or 0))

    def mean(name: str) -> float | None:
        return _number(metrics, f"{name}.successful.mean")

    point = {
        "tool": "guidellm",
        "model": _at(benchmark, "config.backend.model", "worker.backend_model")
        or _at(report, "args.model", "args.backend_kwargs.model"),
        "concurrency": 1 if kind == "synchronous" else _number(strategy, "streams"),
        "rate": _number(strategy, "rate"),
        # Requests that its time limit cut off count as neither successful nor failed.
        "requests": None if done is None else done + (failed or 0),
        "errors": failed,
        "cut_off_share": cut_off_share,
        "complete": cut_off_share <= 0.5,
        "output_tokens_per_s": mean("output_tokens_per_second"),
        "requests_per_s": mean("requests_per_second"),
        "input_tokens": mean("prompt_token_count"),
        "output_tokens": mean("output_token_count"),
        "asked_input_tokens": _number(report, "config.spec.data.0.prompt_tokens"),
        "asked_output_tokens": _number(report, "config.spec.data.0.output_tokens"),
        "in_flight": mean("request_concurrency"),
    }
    # Its `time_per_output_token_ms` includes the prefill, so it is not used.
    times = {
        "ttft_ms": ("time_to_first_token_ms", 1),
        "itl_ms": ("inter_token_latency_ms", 1),
        "latency_ms": ("request_latency", 1000),
    }
    for ours, (theirs, scale) in times.items():
        spread = _at(metrics, f"{theirs}.successful")
        for name in STATISTICS:
            keys = (name.replace("p50", "median"), f"percentiles.{name}")
            point[f"{ours}_{name}"] = _number(spread, *keys, scale=scale) or None
    return point


def _nvidia(metrics: dict[str, Any]) -> Point:
    """Parse the metrics of genai-perf or its successor aiperf, which use the same names."""

    def mean(*names: str) -> float | None:
        return _number(metrics, *(f"{name}.avg" for name in names))

    done, failed = mean("request_count"), mean("error_request_count")
    point = {
        "requests": None if done is None else done + (failed or 0),
        "errors": failed or (0 if "benchmark_duration" in metrics else None),  # only aiperf counts
        "output_tokens_per_s": mean("output_token_throughput"),
        "requests_per_s": mean("request_throughput"),
        "input_tokens": mean("usage_prompt_tokens", "input_sequence_length", "num_input_token"),
        "output_tokens": mean("output_sequence_length", "num_output_token"),
        "cached_tokens": mean("usage_prompt_cache_read_tokens"),
        "tool": "aiperf" if "benchmark_duration" in metrics else "genai-perf",
    }
    for ours, theirs in _NVIDIA_TIMES.items():
        if theirs not in metrics or not metrics[theirs]:
            continue
        if (unit := _at(metrics, f"{theirs}.unit")) not in _TO_MS:
            raise ValueError(f"{theirs} has the unknown unit {unit!r}")
        for name in STATISTICS:
            key = f"{theirs}.{name.replace('mean', 'avg')}"
            point[f"{ours}_{name}"] = _number(metrics, key, scale=_TO_MS[unit])
    return point


def _nvidia_settings(document: dict[str, Any]) -> Point:
    config = _at(document, "input_config") or {}
    phases = config.get("phases") or []
    measured = [p for p in phases if "warmup" not in (_at(p, "kind"), _at(p, "name"))]
    # The totals of several measured phases do not belong to a single load.
    load = measured[0] if len(measured) == 1 else _at(config, "perf_analyzer.stimulus", "loadgen")
    load = load or config
    synthetic = ["datasets.0.prompts.isl.mean", "input.prompt.input_tokens.mean"]
    synthetic += ["input.synthetic_tokens.mean", "synthetic_input_tokens_mean"]
    from_file = _at(config, "input.file", "input_file", "input_dataset", "input.public_dataset")
    settings = {
        "model": _at(config, "models.items.0.name", "endpoint.model_names.0", "model_names.0")
        or _at(config, "model.0"),
        "concurrency": _number(load, "concurrency"),
        "rate": _number(load, "request_rate", "rate"),
        "asked_input_tokens": None if from_file else _number(config, *synthetic),
        "asked_output_tokens": _number(
            config,
            *("input.extra.max_tokens", "extra_inputs.max_tokens", "datasets.0.prompts.osl.mean"),
            *("input.prompt.output_tokens.mean", "input.output_tokens.mean", "output_tokens_mean"),
        ),
        "complete": not document.get("was_cancelled"),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _nvidia_csv(text: str, path: Path) -> Iterator[Point]:
    header = re.search(r'^\W*Metric"?\s*([,;\t|])', text, re.I | re.M)
    if not header:
        return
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
    if "output_token_throughput" not in metrics:
        return
    _read_numbers(metrics)
    yield _nvidia(metrics) | _csv_load(metrics, path)


def _read_numbers(metrics: dict[str, Any]) -> None:
    """Normalize numbers. The tools write 1,024.21, but a spreadsheet may save 1.024,21."""
    cells = [(row, key) for row in metrics.values() for key in row if key != "unit"]
    commas = any(re.fullmatch(r"[\d.\s]+,\d\d?", row[key].strip()) for row, key in cells)
    for row, key in cells:
        text = re.sub(r"[\s'’]", "", row[key])
        row[key] = text.replace(".", "").replace(",", ".") if commas else text.replace(",", "")


def _csv_load(metrics: dict[str, Any], path: Path) -> Point:
    """A CSV file does not state its load. Take it from the JSON file beside it, or the path."""
    with suppress(ValueError, OSError):
        for twin in read(path.with_suffix(".json")) if path.suffix != ".json" else ():
            kept = ("model", "concurrency", "rate", "asked_input_tokens", "asked_output_tokens")
            return {name: twin.get(name) for name in kept}
    place = f"{path.resolve().parent.name}/{path.name}"
    if named := re.findall(r"(concurrency|request_rate)[_=-]?(\d+(?:\.\d+)?)", place):
        return {name.removeprefix("request_"): float(number) for name, number in named}
    # A closed loop stays at its maximum concurrency most of the time.
    most, usual = (_number(metrics, f"effective_concurrency.{key}") for key in ("max", "p50"))
    return {"concurrency": most} if most and most == usual else {}
