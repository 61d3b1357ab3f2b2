"""What the ranks measure, as plain data. The notebook saves it to a file, and the ranks load it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BITS = {"int8": 8, "int4": 4, "int2": 2, "fp16": 16}
UNSHARDED = ("eager", "script", "accelerated", "compile", "aot")
SHARDED = ("table_wise", "row_wise", "column_wise")
UNPOOLED = ("qec", *(f"qec_{sharding}" for sharding in SHARDED))
VARIANTS = (*UNSHARDED, *SHARDED, *UNPOOLED)
MAX_CPUS = 4_096


class Table(NamedTuple):
    name: str
    rows: int
    dim: int
    mean: bool = False  # mean pooling instead of sum pooling
    pooling_factor: int | None = None  # default: the `pooling` parameter


class Load(NamedTuple):
    threads: int
    replicas: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The fields of `Lookups` that the ranks need, with the user's files already read."""

    tables: list[Table]
    dtypes: Sequence[str]
    batch_sizes: Sequence[int]
    pooling: Sequence[int]
    ragged: bool
    weighted: bool
    variants: Sequence[str]
    shards: int
    threads: Sequence[int]
    replicas: Sequence[int] | None
    cores: str | Sequence[int] | None
    calls: int
    zipf_exponent: float | None = None  # None for uniform ids
    recorded_ids: Sequence[Any] = ()  # one array per table; these replace the random ids
    folded: int = 0  # how many recorded ids were out of range, and were taken modulo the rows

    def variants_of(self, dtype: str, *, base_load: bool) -> list[str]:
        """Sharded and unpooled variants are timed only with the first dtype and the first load."""
        is_base = dtype == self.dtypes[0] and base_load
        return [name for name in self.variants if is_base or name in UNSHARDED]

    def save(self, path: Path) -> None:
        settings = json.dumps({**vars(self), "recorded_ids": len(self.recorded_ids)})
        with path.open("wb") as file:
            np.savez(file, *self.recorded_ids, settings=settings.encode())

    @classmethod
    def load(cls, path: Path) -> "Workload":
        with np.load(path) as file:
            fields = json.loads(file["settings"].item())
            fields["recorded_ids"] = [file[f"arr_{n}"] for n in range(fields["recorded_ids"])]
        return cls(**fields | {"tables": [Table(*table) for table in fields["tables"]]})


def loads(threads: Sequence[int], replicas: Sequence[int] | None, ranks: int) -> list[Load]:
    """Combine each thread count with each replica count. The first result is the base load."""
    doubling = sorted({min(1 << power, ranks) for power in range(9)})
    return [Load(t, r) for r in replicas or doubling for t in threads]


def row_bytes(dim: int, dtype: str) -> int:
    """The bytes that one lookup reads. A row of integers begins with an fp16 scale and bias."""
    return dim * BITS[dtype] // 8 + (4 if BITS[dtype] <= 8 else 0)


def model_bytes(tables: list[Table], dtype: str) -> int:
    """The size of all tables. TorchRec pads each row to a multiple of 16 bytes."""
    return sum(table.rows * -(-row_bytes(table.dim, dtype) // 16) * 16 for table in tables)
