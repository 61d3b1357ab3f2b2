"""Looking up values in another tool's JSON, whose layout varies with the tool's version."""

from contextlib import suppress
from typing import Any

# The columns of `launches` that a file states, and these keys:
#   setup: further settings of the workload or the server. A sweep has only one setup.
#   server: an address or a label, which may also change from one load of a sweep to the next.
#   chunk_gap_ms_mean, _p50, _std: the time between the chunks of a stream.
Point = dict[str, Any]

_LARGEST = 1e15  # no count or time is larger, and the estimates cannot overflow below it


def at(document: Any, *paths: str) -> Any:
    """The value at the first of these dotted paths that has one."""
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


def number(document: Any, *paths: str, scale: float = 1) -> float | None:
    for path in paths:
        with suppress(TypeError, ValueError, OverflowError):
            if 0 <= (value := float(at(document, path))) < _LARGEST:
                return value * scale if value > 1 / _LARGEST else 0
    return None


def ramp(rates: list[float | None], cap: float | None) -> Point:
    """The load of an open loop whose rate changed during the run. It has no single `rate`."""
    known = [rate for rate in rates if rate is not None]
    if not known:
        return {}
    label = f"{min(known):g} to {max(known):g}/s" + (f" ≤{cap:.0f}" if cap else "")
    return {"load": label, "peak_rate": max(known)}
