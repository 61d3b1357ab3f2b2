"""What to measure."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from rackbook.errors import UsageError
from rackbook.inputs import sheets
from rackbook.inputs.paths import expand_user
from rackbook.inputs.spec import FieldError, convert_fields
from rackbook.inputs.values import between, choose, split
from rackbook.prose import squash
from rackbook.qebc import recorded
from rackbook.qebc.tables import (
    DLRM_ROWS,
    MAX_DIM,
    MAX_POOLING,
    MAX_ROWS,
    MAX_TABLES,
    Table,
    read_tables,
)

BITS = {"int8": 8, "int4": 4, "int2": 2, "fp16": 16}
UNSHARDED = ("eager", "script", "accelerated", "compile", "aot")
SHARDINGS = ("table_wise", "row_wise", "column_wise")
UNPOOLED = ("qec", *(f"qec_{sharding}" for sharding in SHARDINGS))
VARIANTS = (*UNSHARDED, *SHARDINGS, *UNPOOLED)

MAX_CPUS = 4_096
MAX_CASES = 2_000
_QUICK_ROWS = 100_000
_ALIASES = {"fx": "script", "fx_script": "script", "ours": "accelerated", "aoti": "aot"}
_ALIASES |= {"accelerate": "accelerated", "aot_inductor": "aot", "torch.compile": "compile"}


def _several(one: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def convert(value: Any) -> tuple[Any, ...]:
        if not (items := split(value)):
            raise UsageError("it needs at least one value.")
        return tuple(dict.fromkeys(map(one, items)))

    return convert


def _dtype(value: Any) -> str:
    return choose(value, {name: name for name in BITS} | {"float16": "fp16", "half": "fp16"})


def _variants(value: Any) -> tuple[str, ...]:
    spellings = {name: (name,) for name in VARIANTS} | {"all": VARIANTS}
    spellings |= {alias: (name,) for alias, name in _ALIASES.items()}
    chosen = {name for word in split(value) for name in choose(word, spellings)}
    return tuple(name for name in VARIANTS if name in {"eager", *chosen})


def _word_or_file(*words: str) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if squash(str(value)) in words:
            return squash(str(value))
        if not expand_user(str(value)).is_file():
            raise UsageError(
                f"{str(value)!r} is not {' or '.join(words)}, and no such file is found from "
                f"{Path.cwd()}."
            )
        return str(value)

    return convert


def _cores(value: Any) -> str | tuple[int, ...]:
    if squash(str(value)) in ("all", "auto", "true"):
        return "all"
    cores: list[int] = []
    for item in split(value):
        match = re.fullmatch(r"(\d{1,4})(?: *[-–] *(\d{1,4}))?", str(item))
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_CPUS:
            raise UsageError(f"{item!r} names no cores. Write them like 0-3,8, or say all.")
        cores += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(dict.fromkeys(cores))


class Load(NamedTuple):
    threads: int
    replicas: int


@dataclass(frozen=True, kw_only=True)
class Lookups:
    """A model, its traffic and the ways to serve it. The notebook explains each field."""

    tables: Annotated[str, _word_or_file("dlrm", "uniform")] = "dlrm"
    max_rows: Annotated[int, lambda value: between(1, MAX_ROWS)(sheets.count(value))] | None = None
    table_count: Annotated[int, between(1, MAX_TABLES)] = 26
    dim: Annotated[int, between(1, MAX_DIM)] = 128
    dtypes: Annotated[tuple[str, ...], _several(_dtype)] = tuple(BITS)
    batch_sizes: Annotated[tuple[int, ...], _several(between(1, 1 << 20))] = (1, 8, 32)
    pooling: Annotated[tuple[int, ...], _several(between(1, MAX_POOLING))] = (20,)
    ragged: bool = False
    weighted: bool = False
    ids: Annotated[str, _word_or_file("uniform", "zipf")] = "uniform"
    zipf_exponent: float = 1.05
    variants: Annotated[tuple[str, ...], _variants] = ("eager", "script", "accelerated")
    shards: Annotated[int, between(1, 64)] = 2
    threads: Annotated[tuple[int, ...], _several(between(1, 1_024))] = (1,)
    replicas: Annotated[tuple[int, ...], _several(between(1, 256))] | None = None
    cores: Annotated[Any, _cores] | None = None
    calls: Annotated[int, between(5, 1_000_000)] = 100
    p99_limit_ms: float = 5
    max_error: float = 0.01

    def __post_init__(self) -> None:
        convert_fields(self)
        for name, most in [("zipf_exponent", 10), ("p99_limit_ms", 1e7), ("max_error", 1)]:
            if not 0 < getattr(self, name) <= most:
                raise FieldError(name, f"it must be above 0, and at most {most:,.0f}.")
        lists = [self.batch_sizes, self.pooling, self.threads, self.replicas or [1]]
        if math.prod(map(len, lists)) > MAX_CASES:
            raise FieldError(
                "batch_sizes",
                f"with pooling, threads and replicas these make over {MAX_CASES:,} cases. "
                "List fewer.",
            )
        try:
            names = [table.name for table in self.listed_tables()]
        except UsageError as error:
            raise FieldError("tables", error) from None
        try:
            if self.recording:
                recorded.check(self.recording, names)
        except UsageError as error:
            raise FieldError("ids", error) from None

    @property
    def table_file(self) -> Path | None:
        return None if self.tables in ("dlrm", "uniform") else expand_user(self.tables)

    @property
    def recording(self) -> Path | None:
        return None if self.ids in ("uniform", "zipf") else expand_user(self.ids)

    def listed_tables(self) -> list[Table]:
        """The tables before the cap on their rows."""
        if self.table_file:
            return read_tables(self.table_file).tables
        uniform = [self.max_rows or _QUICK_ROWS] * self.table_count
        sizes = DLRM_ROWS if self.tables == "dlrm" else uniform
        return [Table(f"table_{index}", rows, self.dim) for index, rows in enumerate(sizes)]

    def capped_tables(self) -> list[Table]:
        cap = self.max_rows or (MAX_ROWS if self.table_file else _QUICK_ROWS)
        return [table._replace(rows=min(table.rows, cap)) for table in self.listed_tables()]

    def loads(self, ranks_per_node: int) -> list[Load]:
        """Each number of threads with each number of replicas. The first is the usual one."""
        doubling = sorted({min(1 << power, ranks_per_node) for power in range(9)})
        return [Load(t, r) for r in self.replicas or doubling for t in self.threads]

    def variants_of(self, dtype: str, *, usual_load: bool = True) -> tuple[str, ...]:
        """Sharded and unpooled modules are timed with the first dtype and the usual load."""
        everything = dtype == self.dtypes[0] and usual_load
        return tuple(name for name in self.variants if everything or name in UNSHARDED)


def ranks_for(replicas: Any) -> int | None:
    """The ranks a node that a notebook's `replicas` needs: each replica is one."""
    return max(Lookups(replicas=replicas).replicas or [0]) or None


def row_bytes(dim: int, dtype: str) -> int:
    """What a lookup reads. Rows of integers begin with an fp16 scale and bias."""
    return dim * BITS[dtype] // 8 + (4 if BITS[dtype] <= 8 else 0)


def model_bytes(tables: list[Table], dtype: str) -> int:
    """TorchRec pads each row to 16 bytes."""
    return sum(table.rows * -(-row_bytes(table.dim, dtype) // 16) * 16 for table in tables)
