"""The memory that a run needs, and the size of the CPU cache."""

from collections.abc import Sequence
from pathlib import Path

from rackbook.errors import UsageError
from rackbook.inputs.units import format_size, parse_size
from rackbook.launch.rank import hardware
from rackbook.prose import count
from rackbook.qebc.workload import UNPOOLED, Load, Workload, model_bytes

BLOCK = 20  # consecutive timed calls of one variant
WARM_UP = 3  # untimed calls before each block

_PROCESS_BYTES = 600 << 20  # torch and TorchRec
_SHARING = {"script", "compile", "aot"}  # these variants use eager's tables


def cache_bytes() -> int:
    """The largest cache that one core can use, or 0 if Linux does not report it."""
    sizes = map(hardware.read, Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return max((parse_size(size) for size in sizes if size.strip("0K")), default=0)


def stream_bytes(*, on_gpu: bool = False) -> int:
    """The buffer size for the bandwidth test: above the cache size, and on a GPU large enough
    that the kernel launch time is negligible.
    """
    return 2 << 30 if on_gpu else min(max(4 * cache_bytes(), 256 << 20), 2 << 30)


def refuse_if_too_large(
    workload: Workload, loads: Sequence[Load], free: int, *, on_gpu: bool
) -> None:
    """`free` is the free memory of the node, which replicas share, or of one replica's GPU."""
    tables = workload.tables
    replicas = 1 if on_gpu else max(load.replicas for load in loads)
    factors = [table.pooling_factor or max(workload.pooling) for table in tables]
    floats = [table.dim * factor for table, factor in zip(tables, factors, strict=True)]
    # The requests of a block are made in advance, and the output checks keep a few outputs.
    outputs = sum(floats) if {*workload.variants} & {*UNPOOLED} else sum(t.dim for t in tables)
    requests = max(workload.batch_sizes) * (
        12 * (BLOCK + 3 * WARM_UP) * sum(factors) + 16 * outputs
    )
    for dtype in workload.dtypes:
        size, copies = model_bytes(tables, dtype), 0
        for index in range(replicas):
            names = workload.variants_of(dtype, base_load=index < loads[0].replicas)
            if dtype == workload.dtypes[0] or index < loads[0].replicas:
                copies += len({*names} - _SHARING) + any(n.startswith("qec_") for n in names)
        needed = max(copies * size, replicas * stream_bytes(on_gpu=on_gpu))
        needed += replicas * (requests + _PROCESS_BYTES)
        if needed > free:
            raise UsageError(
                f"the run needs {format_size(needed)} of {'GPU ' * on_gpu}memory, but only "
                f"{format_size(free)} is free. The {dtype} model takes {format_size(size)}, the "
                f"variants and replicas need {count(copies, 'set')} of its tables, and the "
                f"requests take {format_size(replicas * requests)}. Lower `max_rows` or "
                "`batch_sizes`, or use fewer variants or replicas."
            )
