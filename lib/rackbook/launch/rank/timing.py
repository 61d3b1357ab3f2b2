"""Timing calls on a CPU or a GPU."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

Call = Callable[[], object]

# If launching a call takes this fraction of its time, the host limits the rate, not the device.
LAUNCH_BOUND = 0.8

# CUDA blocks the host once its launch queue is full, so launch cost is read off the first calls.
_FIRST_CALLS = 16


class Timing(NamedTuple):
    time_us: float  # the mean time of one call
    host_us: float  # what the calling thread spent on launching it


def time_calls(
    calls: Sequence[Call],
    device: "torch.device",
    *,
    graph: bool = False,
    ready: Call = lambda: None,
) -> Timing:
    """Run the calls back to back, and wait once, at the end. `ready` runs just before the clock."""
    if graph:
        replay = _capture(calls).replay
        replay()  # the first one uploads the graph
        whole = time_calls([replay], device, ready=ready)
        return Timing(whole.time_us / len(calls), whole.host_us / len(calls))
    ready()
    if device.type != "cuda":
        host, start = time.thread_time(), time.perf_counter()
        for call in calls:
            call()
        seconds, host = time.perf_counter() - start, time.thread_time() - host
        return Timing(seconds / len(calls) * 1e6, host / len(calls) * 1e6)

    import torch

    first, rest = calls[:_FIRST_CALLS], calls[_FIRST_CALLS:]
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    begin.record()
    start = time.perf_counter()
    for call in first:
        call()
    host = time.perf_counter() - start
    for call in rest:
        call()
    end.record()
    end.synchronize()
    return Timing(begin.elapsed_time(end) * 1e3 / len(calls), host / len(first) * 1e6)


def _capture(calls: Sequence[Call]) -> "torch.cuda.CUDAGraph":
    import torch

    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread calls CUDA meanwhile, which the default mode takes for an error.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for call in calls:
            call()
    return graph
