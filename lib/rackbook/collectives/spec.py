"""The parameters of a sweep of collectives."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from rackbook.errors import UsageError
from rackbook.inputs.nccl_conventions import COLLECTIVES, DTYPES, actual_bytes
from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.units import format_size, parse_gbit_s
from rackbook.inputs.values import Files, Size, between, dtype_of, some_of, split

MAX_SIZES = 1_000
MAX_BYTES = 1 << 50

# torch.distributed has only one placement for these. Imitating the other one takes a copy, which
# would be included in the time.
_ONLY_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_ONLY_OUT_OF_PLACE = ("alltoall", "sendrecv")


def _collectives(value: Any) -> tuple[str, ...]:
    typed = [str(item).removesuffix("_perf") for item in split(value)]
    if not typed:
        raise UsageError(f"choose at least one of {', '.join(COLLECTIVES)}.")
    return some_of(typed, COLLECTIVES)


@documented
@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Which collectives to measure and at which message sizes, or which logs to read instead."""

    collectives: Annotated[tuple[str, ...], _collectives] = parameter(
        "all", "Collectives to measure: all, or a list such as all_reduce,all_gather."
    )
    min_bytes: Size = parameter("1K", "Smallest message size. 1K is 1,024 bytes, as in nccl-tests.")
    max_bytes: Size = parameter("16M", "Largest message size.")
    factor: Annotated[int, between(2, 1 << 20)] = parameter(2, "Ratio between consecutive sizes.")
    sizes: tuple[Size, ...] | None = parameter(
        None, "A list of sizes, such as 1M,25M, to measure instead of the range."
    )
    dtype: Annotated[str, dtype_of(*DTYPES)] = parameter(
        "float32", "Data type: float16, bfloat16, float32, float64, int8, uint8, int32 or int64."
    )
    reduction: Literal["sum", "prod", "min", "max", "avg"] = parameter(
        "sum", "Reduction: sum, prod, min, max or avg."
    )
    warmup: Annotated[int, between(0, 100_000)] = parameter(2, "Untimed calls per size.")
    iterations: Annotated[int, between(1, 100_000)] = parameter(10, "Timed calls per size.")
    placement: Literal["auto", "in_place", "out_of_place", "both"] = parameter(
        "auto", "Buffers: in_place, out_of_place or both. auto prefers out_of_place."
    )
    cuda_graph: bool = parameter(
        False, "Replay the calls as a CUDA graph, to remove the CPU's launch overhead."
    )
    groups: Literal["all", "node", "rail"] = parameter(
        "all", "all (one group), node (one group per node) or rail (one group per local rank)."
    )
    engine: Literal["torch", "nccl-tests"] = parameter(
        "torch", "torch (torch.distributed) or nccl-tests (NVIDIA's binaries)."
    )
    nccl_tests: str | None = parameter(None, "Folder that contains the nccl-tests binaries.")
    mpi: str = parameter("pmix", "How to start the binaries: a value for srun --mpi, or mpirun.")
    link_gbit_s: Annotated[float, parse_gbit_s] | None = parameter(
        None, "Total link rate per node, in Gbit/s. Default: detected when measuring."
    )
    logs: Files | None = parameter(
        None, "nccl-tests output to read instead of measuring: files, folders or globs."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
        if not self.sizes and self.min_bytes > self.max_bytes:
            raise FieldError(
                "max_bytes",
                f"{format_size(self.max_bytes)} is below min_bytes "
                f"({format_size(self.min_bytes)}). Raise max_bytes or lower min_bytes.",
            )
        if len(self.asked_sizes()) > MAX_SIZES or max(self.asked_sizes()) > MAX_BYTES:
            raise FieldError("sizes", f"the limit is {MAX_SIZES:,} sizes, each up to 1,024 TiB.")
        if self.reduction == "avg" and "int" in self.dtype:
            raise FieldError("reduction", f"avg needs a floating-point dtype, not {self.dtype}.")
        if self.engine == "nccl-tests" and not (self.nccl_tests or self.logs):
            text = "to use nccl-tests, specify where its binaries are with `-p nccl_tests=FOLDER`."
            raise FieldError("engine", text)

    @property
    def needs_mpi(self) -> bool:
        return self.engine == "nccl-tests" and not self.logs

    def asked_sizes(self) -> list[int]:
        """The requested message sizes in bytes, before rounding."""
        if self.sizes:
            return sorted(set(self.sizes))
        sizes = [self.min_bytes]
        while sizes[-1] * self.factor <= self.max_bytes:
            sizes.append(sizes[-1] * self.factor)
        return sizes

    def sizes_of(self, collective: str, ranks: int) -> list[int]:
        """The distinct sizes after rounding as nccl-tests does. The first may be 0."""
        item = DTYPES[self.dtype][1]
        return sorted({actual_bytes(collective, size, ranks, item) for size in self.asked_sizes()})

    def placements_of(self, collective: str) -> tuple[bool, ...]:
        """The values of `in_place` to measure with torch."""
        if collective in _ONLY_IN_PLACE + _ONLY_OUT_OF_PLACE:
            return (collective in _ONLY_IN_PLACE,)
        return {"both": (False, True), "in_place": (True,)}.get(self.placement, (False,))
