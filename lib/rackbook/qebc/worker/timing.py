"""Timing single calls, and splitting a call's time into Python, arithmetic and memory access."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch

from rackbook.qebc.accelerated import Accelerated
from rackbook.qebc.worker.traffic import Shape, Traffic

_OPERATORS = ("bounds_check_indices", "int_nbit_split_embedding_codegen_lookup_function")
_PAIRS = 11
_DELAY_CYCLES = 4_000_000  # about 2 ms on a GPU, which is far longer than a kernel launch


def clock(device: torch.device) -> Callable[[], float]:
    """Return a clock in µs that first waits for the device. Latency includes kernel launches."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() * 1e6

    return now


def latency_us(serve: Callable[[Any], Any], request: Any, now: Callable[[], float]) -> float:
    start = now()
    serve(request)
    return now() - start


def shares(module: Any, traffic: Traffic, shape: Shape, device: torch.device) -> dict[str, float]:
    """Measure the fractions of a call spent outside the kernel, and waiting for memory.

    The memory time is the time that the kernel saves when all of its rows are in the cache. On a
    GPU, launching the kernel counts as outside it. If that cannot be measured, the result is empty.
    """
    python, memory, now = [], [], clock(device)
    for _ in range(_PAIRS):
        cached, request = traffic.request(shape, cached=True), traffic.request(shape)
        with _kernel_times(module, device) as inside:
            module(cached)
            arithmetic = sum(inside)
            inside.clear()
            total = latency_us(module, request, now)
        if device.type == "cuda":  # timing the kernels delayed that call
            total = latency_us(module, traffic.request(shape), now)
        if not math.isnan(arithmetic + sum(inside)):
            python.append(1 - sum(inside) / total)
            memory.append((sum(inside) - arithmetic) / total)
    if len(python) < _PAIRS / 2:
        return {}
    outside = max(0, median(python))
    return {"python_share": outside, "memory_share": min(max(0, median(memory)), 1 - outside)}


@contextmanager
def _kernel_times(module: Any, device: torch.device) -> Iterator[list[float]]:
    """Time the lookup kernels. FBGEMM's bounds check is included, since lookup.c also has one."""
    own = isinstance(module, Accelerated) and module.engine == "rackbook"
    owner, names = (module.lookup(), ["kernel"]) if own else (torch.ops.fbgemm, _OPERATORS)
    kernels = {name: getattr(owner, name) for name in names}
    times: list[float] = []
    timed = _on_gpu if device.type == "cuda" else _on_cpu
    vars(owner).update({name: partial(timed, times, kernel) for name, kernel in kernels.items()})
    try:
        yield times
    finally:
        vars(owner).update(kernels)


def _on_cpu(times: list[float], kernel: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    start = time.perf_counter()
    result = kernel(*arguments, **named)
    times.append((time.perf_counter() - start) * 1e6)
    return result


def _on_gpu(times: list[float], kernel: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Time a kernel without its launch, by keeping the GPU busy until the kernel is queued."""
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_DELAY_CYCLES)
    begin.record()
    result = kernel(*arguments, **named)
    end.record()
    includes_launch = begin.query()  # the delay ended too early
    end.synchronize()
    times.append(math.nan if includes_launch else begin.elapsed_time(end) * 1e3)
    return result
