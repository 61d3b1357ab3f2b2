"""Sizes, times and rates as people type and read them.

Typed sizes are binary (8G is 2^33 bytes) and GB/s is 10^9 bytes per second, as in nccl-tests.
"""

import math
import re
from fractions import Fraction
from typing import Any

from rackbook.errors import UsageError

_SIZE = re.compile(r"(\d[\d_]{0,24}(?:\.\d{0,12})?(?:e\+?\d\d?)?)\s*(?:([kmgt])i?)?(?:b|bytes?)?")
_SECONDS = re.compile(r"(\d+(?:\.\d*)?(?:e[+-]?\d\d?)?)\s*([a-z]*)")
_TIMES = {
    "ms": 1e-3,
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
}
_RATE = re.compile(r"(\d+(?:\.\d*)?)\s*(?:([GgMmT])(?:(b|bit|B)(?:/s|ps|/sec)?)?)?")
_PREFIXES = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_RATES = {"B/s": 8, "Bps": 8, "bit/s": 1, "b/s": 1, "bps": 1}
_UNITS: list[dict[str, float]] = [
    {"ns": 1, "us": 1e3, "µs": 1e3, "μs": 1e3, "ms": 1e6, "s": 1e9},
    {p + rate: size * bits for p, size in _PREFIXES.items() for rate, bits in _RATES.items()}
    | {f"{p}iB/s": 8 * 1024**power for power, p in enumerate("KMGT", 1)},
    {f"{p}B": size for p, size in _PREFIXES.items()}
    | {f"{p}iB": 1024**power for power, p in enumerate("KMGT", 1)},
]


def parse_size(value: object) -> int:
    """Bytes, from `8G`, `8g`, `8 GiB`, `1.5M` or a plain number."""
    if match := _SIZE.fullmatch(str(value).strip().lower()):
        size = Fraction(match[1].replace("_", "")) * 1024 ** " kmgt".index(match[2] or " ")
        if size >= 1 and (match[2] or size.denominator == 1):
            return int(size)
    raise UsageError(f"{value!r} is not a size. Write it like 4096, 64K, 8M or 8 GiB.")


def parse_seconds(value: object) -> float:
    """Seconds, from `90`, `500ms`, `90s`, `5 min` or `1h`."""
    match = _SECONDS.fullmatch(str(value).strip().lower())
    if match and float(match[1]) > 0 and match[2] in _TIMES:
        return float(match[1]) * _TIMES[match[2]]
    raise UsageError(f"{value!r} is not a duration. Write it like 90, 90s or 5m.")


def slurm_seconds(text: str) -> int:
    """Seconds, from Slurm's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. A word such as UNLIMITED is 0."""
    numbers = list(map(int, re.findall(r"\d+", text)))
    units = [86_400, 3600, 60, 1]
    if "-" not in text:
        units = units[1:] if len(numbers) == 3 else units[2:]
    return sum(number * unit for number, unit in zip(numbers, units, strict=False))


def parse_gbit_s(value: object) -> float:
    """Gbit/s, from `400`, `400G`, `200 Mbit/s` or `50 GB/s`."""
    match = _RATE.fullmatch(str(value).strip())
    if match and float(match[1]) > 0:
        scale = {"M": 1e-3, "G": 1, "T": 1e3}[(match[2] or "G").upper()]
        return float(match[1]) * scale * (8 if match[3] == "B" else 1)
    raise UsageError(f"{value!r} is not a link rate. Write it like 400, 200 Mbit/s or 50 GB/s.")


def parse_share(value: object) -> float:
    """A share between 0 and 1, from `5%` or `0.05`."""
    if match := re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?)\s*(%?)", str(value).strip()):
        share = float(match[1]) / (100 if match[2] else 1)
        if 0 < share < 1:
            return share
    raise UsageError(f"{value!r} is not a percentage between 0 and 100%. Write it like 5% or 0.05.")


def unit_factor(typed: str, unit: str) -> float:
    """Return the factor that converts a value from the unit `typed` to `unit`."""
    for kind in _UNITS:
        if typed in kind and unit in kind:
            return kind[typed] / kind[unit]
    if typed != unit:
        raise UsageError(f"the unit of this metric is {unit or 'empty'}, not {typed}.")
    return 1


def format_number(value: float) -> str:
    """Format with at least three significant digits, and never with an exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(0, 2 - magnitude)}f}"


def format_gb_s(gb_s: float) -> str:
    return f"{format_number(gb_s)} GB/s"


def format_size(size: float) -> str:
    """Format bytes as `64 MiB`. A size that was rounded down to fit the ranks looks round."""
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while size >= 1023.5 and len(units) > 1:
        size, units = size / 1024, units[1:]
    return f"{size:.{3 if size < 999 else 4}g} {units[0]}"


def format_time(time_us: float) -> str:
    """Format a time in microseconds as `12.0 µs`, `3.40 ms` or `5.60 s`."""
    scale, unit = (1e6, "s") if time_us >= 1e6 else (1e3, "ms") if time_us >= 1e3 else (1, "µs")
    return f"{format_number(time_us / scale)} {unit}"


def label(name: str, value: Any) -> str:
    """A parameter's value in a title, a tick or a folder's name."""
    if isinstance(value, list):
        return ",".join(label(name, item) for item in value)
    if isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, int) and value >= 1024 and name.endswith(("bytes", "sizes")):
        power = max(power for power in range(5) if value % 1024**power == 0)
        return f"{value // 1024**power}{' KMGT'[power]}".strip()
    return str(value)
