"""What a size and a bandwidth mean, as in nccl-tests' doc/PERFORMANCE.md and its sources."""

COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "alltoall",
    "gather",
    "scatter",
    "sendrecv",
)
CHUNKED = ("all_gather", "reduce_scatter", "alltoall", "gather", "scatter")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter")

# torch's name, then nccl-tests' name and the bytes of an element.
DTYPES = {
    "float32": ("float", 4),
    "float16": ("half", 2),
    "bfloat16": ("bfloat16", 2),
    "float64": ("double", 8),
    "int8": ("int8", 1),
    "uint8": ("uint8", 1),
    "int32": ("int32", 4),
    "int64": ("int64", 8),
}


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in CHUNKED else 1.0


def forced_algorithm(nccl_algo: str, collective: str) -> str:
    """What a value of NCCL_ALGO, such as `Tree` or `tree;allreduce:ring`, sets for a collective."""
    parts = (part.rpartition(":") for part in nccl_algo.lower().replace(" ", "").split(";"))
    chosen = {name: algorithms for name, _, algorithms in parts}
    return chosen.get(collective.replace("_", ""), chosen.get("", ""))


def actual_bytes(collective: str, size: int, ranks: int, item_bytes: int) -> int:
    """The size that is measured when `size` is asked for: a rank's chunk is a multiple of 16."""
    if collective in CHUNKED:
        return size // ranks // 16 * 16 * ranks
    return size // item_bytes * item_bytes
