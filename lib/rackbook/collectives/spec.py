"""What to measure."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from rackbook.errors import UsageError
from rackbook.inputs.nccl_conventions import COLLECTIVES, DTYPES, actual_bytes
from rackbook.inputs.spec import FieldError, convert_fields
from rackbook.inputs.units import format_size, parse_gbit_s
from rackbook.inputs.values import Files, Size, between, choose, split

MAX_SIZES = 1_000
MAX_BYTES = 1 << 50

# torch.distributed takes one tensor for the first three, and two apart for the others. A copy
# around the call would give the other placement, and a time that is not the collective's.
_ONLY_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_ONLY_OUT_OF_PLACE = ("alltoall", "sendrecv")


def _collectives(value: Any) -> tuple[str, ...]:
    spellings = {name: (name,) for name in COLLECTIVES} | {"all": COLLECTIVES}
    typed = [str(item).removesuffix("_perf") for item in split(value)]
    if not typed:
        raise UsageError(f"name at least one of {', '.join(COLLECTIVES)}.")
    return tuple(dict.fromkeys(name for word in typed for name in choose(word, spellings)))


def _dtype(value: Any) -> str:
    spellings = {theirs: ours for ours, (theirs, _) in DTYPES.items()}
    spellings |= {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
    return choose(str(value).removeprefix("torch."), {name: name for name in DTYPES} | spellings)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Collectives over a range of sizes. The notebook's parameters cell explains each field."""

    collectives: Annotated[tuple[str, ...], _collectives] = COLLECTIVES
    min_bytes: Size = 1 << 10
    max_bytes: Size = 8 << 20
    factor: Annotated[int, between(2, 1 << 20)] = 2
    sizes: tuple[Size, ...] | None = None
    dtype: Annotated[str, _dtype] = "float32"
    reduction: Literal["sum", "prod", "min", "max", "avg"] = "sum"
    warmup: Annotated[int, between(0, 100_000)] = 2
    iterations: Annotated[int, between(1, 100_000)] = 10
    placement: Literal["auto", "in_place", "out_of_place", "both"] = "auto"
    cuda_graph: bool = False
    groups: Literal["all", "node", "rail"] = "all"
    engine: Literal["torch", "nccl-tests"] = "torch"
    nccl_tests: str | None = None
    mpi: str = "pmix"
    link_gbit_s: Annotated[float, parse_gbit_s] | None = None
    logs: Files | None = None

    def __post_init__(self) -> None:
        convert_fields(self)
        if not self.sizes and self.min_bytes > self.max_bytes:
            raise FieldError(
                "max_bytes",
                f"{format_size(self.max_bytes)} is below min_bytes, which is "
                f"{format_size(self.min_bytes)}. Set both.",
            )
        if len(self.asked_sizes()) > MAX_SIZES or max(self.asked_sizes()) > MAX_BYTES:
            raise FieldError("sizes", f"the limit is {MAX_SIZES:,} sizes, of up to 1,024 TiB.")
        if self.reduction == "avg" and "int" in self.dtype:
            raise FieldError("reduction", f"avg needs a floating-point dtype, not {self.dtype}.")
        if self.engine == "nccl-tests" and not (self.nccl_tests or self.logs):
            raise FieldError("engine", "say where its binaries are: -p nccl_tests=FOLDER.")

    def asked_sizes(self) -> list[int]:
        if self.sizes:
            return sorted(set(self.sizes))
        sizes = [self.min_bytes]
        while sizes[-1] * self.factor <= self.max_bytes:
            sizes.append(sizes[-1] * self.factor)
        return sizes

    def sizes_of(self, collective: str, ranks: int) -> list[int]:
        """The distinct sizes after rounding. The first may be 0."""
        item = DTYPES[self.dtype][1]
        return sorted({actual_bytes(collective, size, ranks, item) for size in self.asked_sizes()})

    def placements_of(self, collective: str) -> tuple[bool, ...]:
        """The values of `in_place` to measure with torch."""
        if collective in _ONLY_IN_PLACE + _ONLY_OUT_OF_PLACE:
            return (collective in _ONLY_IN_PLACE,)
        return {"both": (False, True), "in_place": (True,)}.get(self.placement, (False,))
