"""The parameters of the benchmark, with their defaults and checks."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from rackbook.errors import UsageError
from rackbook.inputs import sheets
from rackbook.inputs.paths import expand_user
from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.values import between, one_of, some_of, split
from rackbook.prose import squash
from rackbook.qebc.readers.ids import check_ids, read_ids
from rackbook.qebc.readers.tables import MAX_DIM, MAX_POOLING, MAX_ROWS, MAX_TABLES, read_tables
from rackbook.qebc.workload import BITS, MAX_CPUS, VARIANTS, Table, Workload

MAX_CASES = 2_000
_DEFAULT_MAX_ROWS = 100_000
_ALIASES = {"fx": "script", "fx_script": "script", "ours": "accelerated", "aoti": "aot"}
_ALIASES |= {"accelerate": "accelerated", "aot_inductor": "aot", "torch.compile": "compile"}

# Criteo's 26 categorical features, as in torchrec/distributed/benchmark/base.py.
_DLRM_ROWS = (
    4_833_188, 36_746, 17_245, 7_413, 20_243, 3, 7_114, 1_441, 62, 29_275_261, 1_572_176, 345_138,
    10, 2_209, 11_267, 128, 4, 974, 14, 48_937_457, 11_316_796, 40_094_537, 452_104, 12_606, 104,
    35,
)  # fmt: skip


def _list_of(convert_item: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def convert(value: Any) -> tuple[Any, ...]:
        if not (items := split(value)):
            raise UsageError("give at least one value.")
        return tuple(dict.fromkeys(map(convert_item, items)))

    return convert


def _row_count(value: Any) -> int:
    return between(1, MAX_ROWS)(sheets.count(value))


def _dtype(value: Any) -> str:
    return one_of(value, BITS, float16="fp16", half="fp16")


def _variants(value: Any) -> tuple[str, ...]:
    chosen = {"eager", *some_of(value, VARIANTS, **_ALIASES)}
    return tuple(name for name in VARIANTS if name in chosen)


def _word_or_file(*words: str) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if squash(str(value)) in words:
            return squash(str(value))
        if not expand_user(str(value)).is_file():
            raise UsageError(
                f"{str(value)!r} is not {', '.join(words)} or a file (relative to {Path.cwd()})."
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
            raise UsageError(f"{item!r} is not a list of cores. Write it like 0-3,8, or use all.")
        cores += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(dict.fromkeys(cores))


@documented
@dataclass(frozen=True, kw_only=True)
class Lookups:
    """What to measure: a model's embedding tables, its requests, and the ways to serve them."""

    tables: Annotated[str, _word_or_file("dlrm", "uniform")] = parameter(
        "dlrm", "dlrm (its 26 tables), uniform, or a CSV or YAML file with name, rows and dim."
    )
    max_rows: Annotated[int, _row_count] | None = parameter(
        None, "Maximum rows per table. Default: 100,000, or no limit for tables from a file."
    )
    table_count: Annotated[int, between(1, MAX_TABLES)] = parameter(
        26, "Number of uniform tables. Each has max_rows rows."
    )
    dim: Annotated[int, between(1, MAX_DIM)] = parameter(
        128, "Embedding dimension of the dlrm and uniform tables."
    )
    dtypes: Annotated[tuple[str, ...], _list_of(_dtype)] = parameter(
        "int8,int4,int2,fp16", "Data types. Sharding, QEC and scaling use only the first."
    )
    batch_sizes: Annotated[tuple[int, ...], _list_of(between(1, 1 << 20))] = parameter(
        "1,8,32", "Samples per call."
    )
    pooling: Annotated[tuple[int, ...], _list_of(between(1, MAX_POOLING))] = parameter(
        "20", "Pooling factors: the number of ids per sample and table."
    )
    ragged: bool = parameter(False, "Vary the number of ids from 0 to twice the pooling factor.")
    weighted: bool = parameter(False, "Give each id a weight.")
    ids: Annotated[str, _word_or_file("uniform", "zipf")] = parameter(
        "uniform", "Distribution of ids: uniform, zipf, or a CSV or .npz file of recorded ids."
    )
    zipf_exponent: float = parameter(1.05, "Skew of zipf ids. A larger value is more skewed.")
    variants: Annotated[tuple[str, ...], _variants] = parameter(
        "script,accelerated,table_wise,row_wise,column_wise,qec",
        "Implementations to compare with eager, the stock module. Also: compile, aot or all.",
    )
    shards: Annotated[int, between(1, 64)] = parameter(2, "Number of shards per sharded variant.")
    threads: Annotated[tuple[int, ...], _list_of(between(1, 1_024))] = parameter(
        "1,2", "Threads per replica. Values after the first are used only to measure scaling."
    )
    replicas: Annotated[tuple[int, ...], _list_of(between(1, 256))] | None = parameter(
        None, "Numbers of processes per node to try. Default: 1,2,4... up to the ranks per node."
    )
    cores: Annotated[Any, _cores] | None = parameter(
        None, "Cores to pin the replicas to: all, or a list such as 0-3,8. Default: no pinning."
    )
    calls: Annotated[int, between(5, 1_000_000)] = parameter(
        100, "Timed calls per case and launch. p99 latency needs at least 100."
    )
    p99_limit_ms: float = parameter(5, "Limit on p99 latency when choosing the best throughput.")
    max_error: float = parameter(0.01, "Largest quantization error of a recommended dtype.")

    extra = "qebc"  # the optional dependency that this needs

    def __post_init__(self) -> None:
        convert_fields(self)
        for name, most in [("zipf_exponent", 10), ("p99_limit_ms", 1e7), ("max_error", 1)]:
            if not 0 < getattr(self, name) <= most:
                raise FieldError(name, f"it must be above 0, and at most {most:,.0f}.")
        lists = [self.batch_sizes, self.pooling, self.threads, self.replicas or [1]]
        if math.prod(map(len, lists)) > MAX_CASES:
            raise FieldError(
                "batch_sizes",
                f"combined with pooling, threads and replicas, these give over {MAX_CASES:,} "
                "cases. List fewer values.",
            )
        try:
            names = [table.name for table in self.listed_tables()]
        except UsageError as error:
            raise FieldError("tables", error) from None
        try:
            if self.recording:
                check_ids(self.recording, names)
        except UsageError as error:
            raise FieldError("ids", error) from None

    @property
    def table_file(self) -> Path | None:
        return None if self.tables in ("dlrm", "uniform") else expand_user(self.tables)

    @property
    def recording(self) -> Path | None:
        return None if self.ids in ("uniform", "zipf") else expand_user(self.ids)

    def listed_tables(self) -> list[Table]:
        """The tables before `max_rows` is applied."""
        if self.table_file:
            return read_tables(self.table_file).tables
        uniform = [self.max_rows or _DEFAULT_MAX_ROWS] * self.table_count
        sizes = _DLRM_ROWS if self.tables == "dlrm" else uniform
        return [Table(f"table_{index}", rows, self.dim) for index, rows in enumerate(sizes)]

    def capped_tables(self) -> list[Table]:
        """The tables as they are measured, with at most `max_rows` rows each."""
        cap = self.max_rows or (MAX_ROWS if self.table_file else _DEFAULT_MAX_ROWS)
        return [table._replace(rows=min(table.rows, cap)) for table in self.listed_tables()]

    def workload(self) -> Workload:
        """Read the user's files, and return the plain data that the ranks need."""
        tables = self.capped_tables()
        values = {f.name: vars(self)[f.name] for f in fields(Workload) if f.name in vars(self)}
        values["tables"] = tables
        values["zipf_exponent"] = self.zipf_exponent if self.ids == "zipf" else None
        if self.recording:
            recorded = read_ids(self.recording, [table.name for table in tables])
            pairs = list(zip(recorded, tables, strict=True))
            values["folded"] = sum(int((ids >= table.rows).sum()) for ids, table in pairs)
            values["recorded_ids"] = [(ids % table.rows).astype(np.int32) for ids, table in pairs]
        return Workload(**values)


def ranks_for(replicas: Any) -> int | None:
    """Return the `ranks_per_node` that a value of `replicas` needs: one rank per replica.

    If `replicas` is None, the result is None, and `rackbook.start` uses its default.
    """
    return max(Lookups(replicas=replicas).replicas or [0]) or None
