"""What a GPU was doing between any two times: compute, communication, copies or nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rackbook.nsight.readers.names import is_communication
from rackbook.nsight.readers.trace import Events, Ints, Trace

LABELS = {
    "compute": "compute only",
    "hidden": "overlapped communication",
    "exposed": "exposed communication",
    "copies": "memory copies",
    "idle": "idle",
}
CATEGORIES = tuple(LABELS)
# Events are discarded after a file is read. So for each of these fractions, a collective keeps the
# exposed time within that last fraction of its kernel.
_PARTS = (0, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)
_ENDS = [f"exposed_in_last_{part:.0%}" for part in _PARTS[1:]]


class IntervalUnion:
    """The union of a set of time intervals."""

    def __init__(self, *parts: "Events | IntervalUnion") -> None:
        # Starts and ends can be sorted separately. The union has a gap wherever equally many
        # intervals have started and ended.
        start = np.sort(np.concatenate([part.start for part in parts]), kind="stable")
        ends = [np.maximum(part.start, part.end) for part in parts]
        end = np.sort(np.concatenate(ends), kind="stable")
        gap = start[1:] > end[:-1]
        self.start: Ints = np.r_[start[:1], start[1:][gap]]
        self.end: Ints = np.r_[end[:-1][gap], end[-1:]]
        self._sums: Ints = np.r_[0, np.cumsum(self.end - self.start)]

    def last_end(self, times: Ints) -> Ints:
        """For each time, the end of the last interval that began before it, or the distant past."""
        begun = np.searchsorted(self.start, times)
        return np.where(begun > 0, self.end[begun - 1] if len(self.end) else 0, -(2**62))

    def until(self, times: Ints) -> Ints:
        """For each time, the total length of the union up to that time."""
        unfinished = (self.last_end(times) - times).clip(0)
        return np.asarray(self._sums[np.searchsorted(self.start, times)] - unfinished)


class Activity:
    def __init__(self, trace: Trace, patterns: Sequence[str] = ()) -> None:
        communicates = trace.kernels.named(lambda name: is_communication(name, patterns))
        self.communication_kernels = int(communicates.sum())
        self._compute = IntervalUnion(trace.kernels[~communicates], trace.graphs)
        self._communication = IntervalUnion(trace.kernels[communicates])
        self._either = IntervalUnion(self._compute, self._communication)
        self._busy = (
            IntervalUnion(self._either, trace.copies) if len(trace.copies) else self._either
        )
        self.span: Ints = np.r_[self._busy.start[:1], self._busy.end[-1:]]

    def split(self, edges: Ints) -> Ints:
        """The time per category between each two edges. A row adds up to the interval's length."""
        covers = (self._compute, self._communication, self._either, self._busy)
        compute, communication, either, busy = (np.diff(cover.until(edges)) for cover in covers)
        hidden = compute + communication - either
        parts = [compute - hidden, hidden, either - compute, busy - either, np.diff(edges) - busy]
        return np.stack(parts, axis=1)

    def exposure(self, start: Ints, end: Ints) -> dict[str, NDArray[Any]]:
        """Each kernel's exposed time (not overlapped by compute), and what `exposed_end` needs.

        Where two kernels overlap, the time counts for the one that started first.
        """
        order = np.argsort(start, kind="stable")
        own = start.copy()
        own[order[1:]] = np.maximum(start[order[1:]], np.maximum.accumulate(end[order])[:-1])
        own, computed = np.minimum(own, end), self._compute.until(end)

        def since(times: Ints) -> Ints:
            times = np.maximum(times, own)
            return end - times - (computed - self._compute.until(times))

        ends = [since(end - ((end - start) * part).astype(np.int64)) for part in _PARTS[1:]]
        return {
            "exposed_ns": ends[-1],
            "tail_ns": (end - np.maximum(own, self._compute.last_end(end))).clip(0),
            **{name: time.astype(np.float32) for name, time in zip(_ENDS, ends, strict=True)},
        }


def exposed_end(kernels: pd.DataFrame, length: pd.Series) -> pd.Series:
    """The exposed time within the last `length` of each kernel, which a shorter kernel would save.

    The result is exact after the last compute kernel, and interpolated before it.
    """
    known = np.column_stack([np.zeros(len(kernels)), kernels[_ENDS]])
    place = np.interp(length / kernels["kernel_ns"].clip(lower=1), _PARTS, range(len(_PARTS)))
    below, rows = place.astype(int).clip(max=len(_ENDS) - 1), np.arange(len(kernels))
    low, high = known[rows, below], known[rows, below + 1]
    between = (low + (place - below) * (high - low)).clip(max=kernels["exposed_ns"].to_numpy())
    return length.clip(upper=kernels["tail_ns"]).clip(lower=between)
