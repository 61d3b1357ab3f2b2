"""Block-sparse attention masks, computed from document lengths without a token-level mask."""

import operator
from collections.abc import Iterator, ValuesView
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rackbook.context_parallel.planning.limits import MAX_BLOCK, MAX_BLOCKS
from rackbook.errors import UsageError

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Mask:
    """The non-empty blocks of a square mask. Create one with `Mask.packed` or `Mask.from_blocks`.

    `blocks` is the number of rows, and `work` has the number of non-empty blocks in each row.
    The blocks are stored as runs: query block `row[i]` attends to the key blocks from `first[i]`
    up to `stop[i]`. A packed sequence has one run per row.
    """

    tokens: int
    block: int
    blocks: int
    row: Ints = field(repr=False)
    first: Ints = field(repr=False)
    stop: Ints = field(repr=False)
    documents: Ints = field(repr=False)
    window: int
    prefix: int

    def __post_init__(self) -> None:
        for array in (self.row, self.first, self.stop, self.documents):
            array.flags.writeable = False  # a user's plan must not change its own counts

    @classmethod
    def packed(
        cls, documents: ArrayLike, block: int = 128, *, window: int | None = None, prefix: int = 0
    ) -> "Mask":
        """Create a mask with causal attention within each document.

        documents: the length of each document, in tokens.
        block: the block size, in tokens.
        window: if set, a query sees only this many tokens, including itself.
        prefix: this many tokens at the start of each document all see each other.
        """
        lengths, block = as_lengths(documents), as_integer("block", block, most=MAX_BLOCK)
        blocks = _within_limit(-(-int(lengths.sum(dtype=float)) // block))
        tokens, row = int(lengths.sum()), np.arange(blocks)
        window = tokens if window is None else min(tokens, as_integer("window", window))
        prefix = min(tokens, as_integer("prefix", prefix, least=0))
        # Both ends of a span increase with the query, so check only a block's first and last.
        start, _ = _spans(row * block, lengths, window, prefix)
        _, stop = _spans(np.minimum((row + 1) * block, tokens) - 1, lengths, window, prefix)
        first, stop = start // block, -(-stop // block)
        return cls(tokens, block, blocks, row, first, stop, lengths, window, prefix)

    @classmethod
    def from_blocks(cls, attended: ArrayLike, block: int = 128) -> "Mask":
        """Create any mask. `attended[i][j]` is 1 if query block i attends to key block j."""
        matrix, block = as_array(attended), as_integer("block", block, most=MAX_BLOCK)
        if matrix.ndim > 2 and set(matrix.shape[:-2]) == {1}:  # as BlockMask.to_dense() gives it
            matrix = matrix.reshape(matrix.shape[-2:])
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise UsageError(f"a block mask must be a square matrix, not of shape {matrix.shape}.")
        if matrix.dtype.kind not in "biuf" or not ((matrix == 0) | (matrix == 1)).all():
            raise UsageError("a block mask must contain only 0 and 1. Use 1 for a non-empty block.")
        if not matrix.any():
            raise UsageError("this block mask is all zeros. Use 1 for a non-empty block.")
        row, edge = np.nonzero(np.diff(matrix.astype(bool), prepend=False, append=False))
        tokens = len(matrix) * block
        runs = row[::2], edge[::2], edge[1::2]
        return cls(tokens, block, len(matrix), *runs, np.array([tokens]), tokens, tokens)

    def padded(self, ranks: int) -> "Mask":
        """Add empty blocks at the end, so that every rank can have the same number of blocks."""
        blocks = -(-self.tokens // (self.block * ranks)) * ranks
        return replace(self, blocks=_within_limit(blocks))

    @cached_property
    def work(self) -> Ints:
        """The number of non-empty blocks in each row."""
        work = np.bincount(self.row, self.stop - self.first, self.blocks).astype(np.int64)
        work.flags.writeable = False
        return work

    def reach(self) -> tuple[Ints, Ints]:
        """Each row's first key block, and the one after its last. Both are 0 in an empty row."""
        first, stop = np.zeros((2, self.blocks), np.int64)
        rows, begins, runs = np.unique(self.row, return_index=True, return_counts=True)
        first[rows], stop[rows] = self.first[begins], self.stop[begins + runs - 1]
        return first, stop

    def spans(self, queries: Ints) -> tuple[Ints, Ints]:
        """The first key of each query token, and the one after its last key."""
        real = queries < self.tokens
        start, stop = _spans(queries * real, self.documents, self.window, self.prefix)
        return start * real, stop * real

    def dense(self, rows: Ints, every: int = 1) -> NDArray[np.bool_]:
        """Return these rows as a matrix. A column is true if any of its `every` key blocks is."""
        edges = np.zeros((len(rows), -(-self.blocks // every) + 1), np.int32)
        place = np.full(self.blocks, -1)
        place[rows] = np.arange(len(rows))
        kept = place[self.row] >= 0
        np.add.at(edges, (place[self.row[kept]], self.first[kept] // every), 1)
        np.add.at(edges, (place[self.row[kept]], -(-self.stop[kept] // every)), -1)
        return edges.cumsum(axis=1, dtype=np.int32)[:, :-1] > 0


def _spans(queries: Ints, lengths: Ints, window: int, prefix: int) -> tuple[Ints, Ints]:
    ends = np.cumsum(lengths)
    document = np.searchsorted(ends, queries, side="right")
    begin, end = (ends - lengths)[document], ends[document]
    start = np.maximum(begin, queries + 1 - window)
    return start, np.maximum(queries + 1, np.minimum(begin + prefix, end))


def as_integer(name: str, value: Any, least: int = 1, most: int = 2**62) -> int:
    """Convert a Python, numpy or torch integer, and check its range."""
    with suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            if number > most:
                raise UsageError(f"{name} is {number:,}, and the limit is {most:,}.")
            return number
    raise UsageError(f"{name} must be an integer of at least {least}, not {value!r}.")


def as_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # a torch tensor, which may be on a GPU
        values = values.detach().cpu()
    try:
        return np.asarray(list(values) if isinstance(values, Iterator | ValuesView) else values)
    except ValueError:
        raise UsageError("these rows differ in length. Pass one list, or a matrix.") from None
    except TypeError as error:
        raise UsageError(f"numpy cannot read these values: {error} Pass integers.") from None


def as_lengths(documents: ArrayLike) -> Ints:
    """Check document lengths, and drop the empty documents."""
    given = as_array(documents)
    if given.ndim != 1 or given.dtype.kind not in "iuf":
        raise UsageError(
            "documents must be one list of lengths in tokens, such as [4096, 300], with no text "
            "or null in it."
        )
    lengths = given.astype(float)
    valid = (lengths >= 0) & (lengths <= 2**53) & (lengths == np.floor(lengths))
    if not valid.all():
        index = int(np.argmin(valid))
        raise UsageError(
            f"document {index} has {given[index]} tokens, which is not a valid length."
        )
    if not lengths.any():
        raise UsageError("the documents have no tokens. Give their lengths, such as [4096, 300].")
    return lengths[lengths > 0].astype(np.int64)


def _within_limit(blocks: int) -> int:
    if blocks > MAX_BLOCKS:
        raise UsageError(
            f"this sequence has {blocks:,} blocks, and the limit is {MAX_BLOCKS:,}. "
            "Use larger blocks, or a shorter sequence."
        )
    return blocks
