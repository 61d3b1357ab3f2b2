"""Requests for a model, each of them new. This runs on a rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from rackbook.qebc import recorded
from rackbook.qebc.spec import Lookups, row_bytes
from rackbook.qebc.tables import Table

_SCATTER = 2_654_435_761  # a prime above any table's rows, so multiplying by it permutes them
_CACHED_ROWS = 4


class Shape(NamedTuple):
    batch: int
    factors: tuple[int, ...]  # the pooling factor of each table

    @property
    def pooling(self) -> float:
        return sum(self.factors) / len(self.factors)

    @property
    def lookups(self) -> int:
        """In one call, on average."""
        return self.batch * sum(self.factors)

    def traffic_bytes(self, tables: Sequence[Table], dtype: str, *, pooled: bool) -> int:
        """What one call must move: its ids, their rows and its output."""
        return self.batch * sum(
            factor * (8 + row_bytes(table.dim, dtype)) + 4 * table.dim * (1 if pooled else factor)
            for table, factor in zip(tables, self.factors, strict=True)
        )


def shapes(spec: Lookups, tables: Sequence[Table]) -> list[Shape]:
    factors = [tuple(table.pooling_factor or usual for table in tables) for usual in spec.pooling]
    batches = sorted(spec.batch_sizes)
    return [Shape(batch, each) for each in dict.fromkeys(factors) for batch in batches]


def feature_names(tables: Sequence[Table]) -> list[str]:
    """A user's names need not suit a module, so features go by their number."""
    return [f"feature_{index}" for index in range(len(tables))]


class Traffic:
    """A KeyedJaggedTensor keeps its offsets, and its rows stay cached, so none is used twice."""

    def __init__(self, spec: Lookups, device: torch.device, seed: Sequence[int]) -> None:
        tables = spec.capped_tables()
        self._spec, self._device, self._keys = spec, device, feature_names(tables)
        self._rows = np.array([table.rows for table in tables])
        self._random = np.random.default_rng(seed)
        self._recorded: list[Any] = []
        self.folded = 0  # recorded ids that lay beyond their table
        if spec.recording:
            read = recorded.read_ids(spec.recording, [table.name for table in tables])
            for ids, table in zip(read, tables, strict=True):
                self.folded += int((ids >= table.rows).sum())
                begin = self._random.integers(len(ids))  # so that replicas are not in step
                self._recorded.append(np.roll((ids % table.rows).astype(np.int64), -begin))
        self._taken = np.zeros(len(tables), np.int64)

    @property
    def passes(self) -> float:
        """How many times the shortest recording has been gone through."""
        return max(map(lambda n, ids: n / len(ids), self._taken, self._recorded), default=0)

    def request(self, shape: Shape, *, cached: bool = False) -> KeyedJaggedTensor:
        """With `cached`, the ids are of so few rows that none has to come from memory."""
        lengths = np.repeat(shape.factors, shape.batch)
        if self._spec.ragged:
            lengths = self._random.integers(0, 2 * lengths, endpoint=True)
        counts = lengths.reshape(-1, shape.batch).sum(axis=1)
        if cached:
            ids = self._uniform(np.repeat(np.minimum(self._rows, _CACHED_ROWS), counts))
        elif self._recorded:
            ids = self._next_recorded(counts)
        else:
            draw = self._zipf if self._spec.ids == "zipf" else self._uniform
            ids = draw(np.repeat(self._rows, counts))
        weights = self._random.random(len(ids), np.float32) if self._spec.weighted else None
        return KeyedJaggedTensor(
            list(self._keys),
            torch.from_numpy(ids).to(self._device),
            None if weights is None else torch.from_numpy(weights).to(self._device),
            torch.from_numpy(lengths.astype(np.int32)).to(self._device),
        )

    def _uniform(self, rows: Any) -> Any:
        return (self._random.random(len(rows)) * rows).astype(np.int64)

    def _zipf(self, rows: Any) -> Any:
        """A power law from ½ to rows + ½, rounded. The popular rows lie all over the table."""
        power = 1 - self._spec.zipf_exponent or 1e-6
        low, high = 0.5**power, (rows + 0.5) ** power
        drawn = (low + self._random.random(len(rows)) * (high - low)) ** (1 / power)
        return np.rint(drawn).astype(np.int64).clip(1, rows) * _SCATTER % rows

    def _next_recorded(self, counts: Any) -> Any:
        parts = [
            ids[np.arange(taken, taken + count) % len(ids)]
            for ids, taken, count in zip(self._recorded, self._taken, counts, strict=True)
        ]
        self._taken += counts
        return np.concatenate(parts)
