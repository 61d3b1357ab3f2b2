"""How much memory a run needs, and how much cache would hide a model's rows."""

from collections.abc import Sequence
from pathlib import Path

from rackbook.errors import UsageError
from rackbook.inputs.units import format_size, parse_size
from rackbook.launch.rank import hardware
from rackbook.prose import count
from rackbook.qebc.spec import UNPOOLED, Load, Lookups, model_bytes

BLOCK = 20  # timed calls of one variant before the next has its turn
WARM_UP = 3  # untimed calls before each block

_PROCESS_BYTES = 600 << 20  # torch and TorchRec
_SHARING = {"script", "compile", "aot"}  # these read eager's tables


def cache_bytes() -> int:
    """The largest cache that one core can use, or 0 where Linux does not say."""
    sizes = map(hardware.read, Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return max((parse_size(size) for size in sizes if size.strip("0K")), default=0)


def stream_bytes(*, on_gpu: bool = False) -> int:
    """A buffer that comes from memory and not from the cache, and on a GPU outlasts its launch."""
    return 2 << 30 if on_gpu else min(max(4 * cache_bytes(), 256 << 20), 2 << 30)


def refuse_if_too_large(spec: Lookups, loads: Sequence[Load], free: int, *, on_gpu: bool) -> None:
    """`free` is the node's memory, which its replicas share, or that of one replica's GPU."""
    tables = spec.capped_tables()
    replicas = 1 if on_gpu else max(load.replicas for load in loads)
    factors = [table.pooling_factor or max(spec.pooling) for table in tables]
    floats = [table.dim * factor for table, factor in zip(tables, factors, strict=True)]
    # A block's requests wait in memory, and the checks hold a few outputs, pooled or not.
    outputs = sum(floats) if {*spec.variants} & {*UNPOOLED} else sum(t.dim for t in tables)
    requests = max(spec.batch_sizes) * (12 * (BLOCK + 3 * WARM_UP) * sum(factors) + 16 * outputs)
    for dtype in spec.dtypes:
        size, copies = model_bytes(tables, dtype), 0
        for index in range(replicas):
            names = spec.variants_of(dtype, usual_load=index < loads[0].replicas)
            if dtype == spec.dtypes[0] or index < loads[0].replicas:
                copies += len({*names} - _SHARING) + any(n.startswith("qec_") for n in names)
        needed = max(copies * size, replicas * stream_bytes(on_gpu=on_gpu))
        needed += replicas * (requests + _PROCESS_BYTES)
        if needed > free:
            raise UsageError(
                f"the {dtype} model takes {format_size(size)}. With {count(copies, 'set')} of "
                f"tables for its variants and replicas, and {format_size(replicas * requests)} of "
                f"requests, the run needs {format_size(needed)}, and {format_size(free)} "
                f"{'on the GPU ' * on_gpu}is free. Nothing was built. Lower max_rows or "
                "batch_sizes, or ask for fewer variants or replicas."
            )
