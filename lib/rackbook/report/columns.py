"""How a table is displayed. A column's name gives its heading and its format."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rackbook.inputs.units import format_number, format_size

if TYPE_CHECKING:
    import pandas as pd

Format = Callable[[Any], str]

_UNITS = {  # the longer suffixes first
    "_tflop_s": "TFLOP/s",
    "_gbit_s": "Gbit/s",
    "_gb_s": "GB/s",
    "_ns": "ns",
    "_us": "µs",
    "_ms": "ms",
    "_s": "s",
}
_ACRONYMS = ("api", "cpu", "cuda", "gpu", "itl", "kv", "nccl", "nic", "rms", "ttft")
_WORDS = {word: word.upper() for word in _ACRONYMS}
_WORDS |= {"gpus": "GPUs", "busbw": "bus bandwidth", "algbw": "algorithm bandwidth"}


def heading(name: str) -> str:
    """Turn a column name such as `gpu_time_ms` into the heading `GPU time (ms)`."""
    if not re.fullmatch(r"[a-z][a-z\d_]*", name):
        return name
    name = re.sub(r"_per_s(?=_|$)", "/s", re.sub(r"(?<![a-z])bytes$", "size", name))
    name = re.sub(r"(_[mun]s)(_p\d+|_mean)$", r"\2\1", name)  # ttft_ms_p50 is TTFT p50 (ms)
    if unit := _UNITS.get(f"_{name}"):
        return unit
    suffix = next((suffix for suffix in _UNITS if name.endswith(suffix)), "")
    words = " ".join(_WORDS.get(word, word) for word in name.removesuffix(suffix).split("_"))
    return f"{words} ({_UNITS[suffix]})" if suffix else words


def metric_heading(metric: str, unit: str) -> str:
    """The heading of a row of `metrics`, such as `time (µs)` for `time_us` in µs."""
    suffix = re.escape(unit.lower().replace("µ", "u")).replace("/", "_(per_)?")
    name = re.sub(rf"_{suffix}(?=$|_p\d)", "", metric)
    return f"{heading(name)} ({unit})" if unit else heading(metric)


def format_for(name: str, values: "pd.Series") -> Format:
    """A name ending in `bytes` is a size, and one ending in `share` or `spread` a percentage."""
    last_word = name.rpartition("_")[2]
    if last_word == "bytes":
        return format_size
    if last_word in ("share", "spread"):
        return "{:.1%}".format
    if (values % 1 != 0).any():
        return format_number
    return "{:,.0f}".format if (values >= 10_000).any() else "{:.0f}".format


def plain_text(value: Any) -> str:
    if str(value) in ("True", "False"):  # numpy has its own boolean type
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else format_number(value)
    return str(value)


def cell(value: Any, format: Format = plain_text) -> str:
    """Format one value. A missing value is empty, and text is left as it is."""
    if isinstance(value, str):
        return value
    return "" if value is None or str(value) in ("nan", "<NA>", "NaT") else format(value)
