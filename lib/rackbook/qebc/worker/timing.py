"""Timing single calls, and splitting a call's time into Python, arithmetic and memory access."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from rackbook.launch.rank import hardware
from rackbook.qebc.accelerated import Accelerated
from rackbook.qebc.worker.traffic import Shape, Traffic

_OPERATORS = ("bounds_check_indices", "int_nbit_split_embedding_codegen_lookup_function")
_PAIRS = 11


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


def preempted_s() -> float:
    """The total time that this thread was ready to run while its core ran something else."""
    fields = hardware.read(Path("/proc/thread-self/schedstat")).split()
    return int(fields[1]) / 1e9 if fields else 0


def shares(module: Any, traffic: Traffic, shape: Shape, now: Callable[[], float]) -> dict[str, Any]:
    """Measure the fractions of a call spent outside the kernel, and waiting for memory.

    The memory time is the time that the kernel saves when all of its rows are in the cache.
    """
    python, memory = [], []
    with _kernel_times(module, now) as inside:
        for _ in range(_PAIRS):
            cached, request = traffic.request(shape, cached=True), traffic.request(shape)
            inside.clear()
            module(cached)
            arithmetic = sum(inside)
            inside.clear()
            total = latency_us(module, request, now)
            python.append(1 - sum(inside) / total)
            memory.append((sum(inside) - arithmetic) / total)
    outside = median(python)
    return {"python_share": outside, "memory_share": min(max(0, median(memory)), 1 - outside)}


@contextmanager
def _kernel_times(module: Any, now: Callable[[], float]) -> Iterator[list[float]]:
    """Time the lookup kernels. FBGEMM's bounds check is included, since lookup.c also has one."""
    own = isinstance(module, Accelerated) and module.engine == "rackbook"
    owner, names = (module.lookup(), ["kernel"]) if own else (torch.ops.fbgemm, _OPERATORS)
    kernels, times = {name: getattr(owner, name) for name in names}, []

    def timed(kernel: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        start = now()
        result = kernel(*arguments, **named)
        times.append(now() - start)
        return result

    vars(owner).update({name: partial(timed, kernel) for name, kernel in kernels.items()})
    try:
        yield times
    finally:
        vars(owner).update(kernels)
