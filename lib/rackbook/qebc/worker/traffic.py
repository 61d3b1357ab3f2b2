"""Generating the requests that are timed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from rackbook.qebc.workload import Table, Workload, row_bytes

_SCATTER = 2_654_435_761  # a prime above any row count, so multiplying by it permutes the rows
_CACHED_ROWS = 4


class Shape(NamedTuple):
    batch: int
    factors: tuple[int, ...]  # the pooling factor of each table

    @property
    def pooling(self) -> float:
        return sum(self.factors) / len(self.factors)

    @property
    def lookups(self) -> int:
        """The average number of ids per call."""
        return self.batch * sum(self.factors)

    def traffic_bytes(self, tables: Sequence[Table], dtype: str, *, pooled: bool) -> int:
        """The bytes that one call reads and writes: its ids, their rows and its output."""
        return self.batch * sum(
            factor * (8 + row_bytes(table.dim, dtype)) + 4 * table.dim * (1 if pooled else factor)
            for table, factor in zip(tables, self.factors, strict=True)
        )


def shapes(workload: Workload) -> list[Shape]:
    tables, batches = workload.tables, sorted(workload.batch_sizes)
    factors = [tuple(table.pooling_factor or n for table in tables) for n in workload.pooling]
    return [Shape(batch, each) for each in dict.fromkeys(factors) for batch in batches]


def feature_names(tables: Sequence[Table]) -> list[str]:
    """Features are numbered, because a user's table names may not be valid module names."""
    return [f"feature_{index}" for index in range(len(tables))]


class Traffic:
    """A source of new requests. A reused one is faster, since its offsets and rows are cached."""

    def __init__(self, workload: Workload, device: torch.device, seed: Sequence[int]) -> None:
        self._workload, self._device, self._recorded = workload, device, workload.recorded_ids
        self._keys = feature_names(workload.tables)
        self._rows = np.array([table.rows for table in workload.tables])
        self._random = np.random.default_rng(seed)
        # Each replica starts at a different position in the recording.
        self._start = np.array([self._random.integers(len(ids)) for ids in self._recorded])
        self._taken = np.zeros(len(workload.tables), np.int64)

    @property
    def passes(self) -> float:
        """How many times the most reused recording has been replayed."""
        return max(map(lambda n, ids: n / len(ids), self._taken, self._recorded), default=0)

    def request(self, shape: Shape, *, cached: bool = False) -> KeyedJaggedTensor:
        """Make a request. With `cached`, it uses so few rows that they all stay in the cache."""
        lengths = np.repeat(shape.factors, shape.batch)
        if self._workload.ragged:
            lengths = self._random.integers(0, 2 * lengths, endpoint=True)
        counts = lengths.reshape(-1, shape.batch).sum(axis=1)
        if cached:
            ids = self._uniform(np.repeat(np.minimum(self._rows, _CACHED_ROWS), counts))
        elif self._recorded:
            ids = self._next_recorded(counts)
        elif exponent := self._workload.zipf_exponent:
            ids = self._zipf(np.repeat(self._rows, counts), exponent)
        else:
            ids = self._uniform(np.repeat(self._rows, counts))
        weights = self._random.random(len(ids), np.float32) if self._workload.weighted else None
        return KeyedJaggedTensor(
            list(self._keys),
            torch.from_numpy(ids).to(self._device),
            None if weights is None else torch.from_numpy(weights).to(self._device),
            torch.from_numpy(lengths.astype(np.int32)).to(self._device),
        )

    def _uniform(self, rows: Any) -> Any:
        return (self._random.random(len(rows)) * rows).astype(np.int64)

    def _zipf(self, rows: Any, exponent: float) -> Any:
        """Draw from a power law on ½ to rows + ½, round, and scatter the popular rows."""
        power = 1 - exponent or 1e-6
        low, high = 0.5**power, (rows + 0.5) ** power
        drawn = (low + self._random.random(len(rows)) * (high - low)) ** (1 / power)
        return np.rint(drawn).astype(np.int64).clip(1, rows) * _SCATTER % rows

    def _next_recorded(self, counts: Any) -> Any:
        positions = self._start + self._taken
        parts = [
            ids[np.arange(at, at + count) % len(ids)]
            for ids, at, count in zip(self._recorded, positions, counts, strict=True)
        ]
        self._taken += counts
        return np.concatenate(parts, dtype=np.int64)
