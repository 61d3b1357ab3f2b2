"""Sharding plans: which rank owns each query block, and the resulting work and communication."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rackbook.context_parallel.planning.balanced import balanced
from rackbook.context_parallel.planning.limits import MAX_RANKS
from rackbook.context_parallel.planning.masks import Ints, Mask, as_array, as_integer
from rackbook.errors import UsageError
from rackbook.inputs.values import choose

Method = Callable[[Mask, int], ArrayLike]


@dataclass(frozen=True, eq=False)
class Plan:
    """A sequence sharded over ranks. `owner[i]` is the rank of query block `i`.

    A rank also holds the keys and values of its own blocks.
    """

    mask: Mask
    ranks: int
    owner: Ints = field(repr=False)

    @property
    def padding(self) -> int:
        """Tokens added at the end, so that each rank has the same number of whole blocks."""
        return self.mask.blocks * self.mask.block - self.mask.tokens

    @cached_property
    def permutation(self) -> Ints:
        """`padded[permutation]` is rank 0's tokens, then rank 1's, and so on."""
        return self._tokens_of(np.argsort(self.owner, kind="stable"))

    @cached_property
    def inverse(self) -> Ints:
        """`padded[permutation][inverse]` is the padded sequence again."""
        return self._tokens_of(np.argsort(np.argsort(self.owner, kind="stable")))

    @cached_property
    def work(self) -> Ints:
        """The number of non-empty blocks per rank."""
        return np.bincount(self.owner, self.mask.work, self.ranks).astype(np.int64)

    @property
    def imbalance(self) -> float:
        """The busiest rank's work divided by the mean."""
        return float(self.work.max() / self.work.mean())

    @property
    def bound(self) -> float:
        """The lower bound on imbalance: the busiest rank has at least the largest row."""
        return max(1.0, float(self.mask.work.max() / self.work.mean()))

    @cached_property
    def remote(self) -> Ints:
        """The blocks of keys and values that each rank needs and does not hold."""
        mask, line = self.mask, self.mask.blocks + 1
        # Offset each rank's runs into a separate range, so that one pass merges them all.
        offset = self.owner[mask.row] * line
        order = np.argsort(offset + mask.first)
        first, reached = (offset + mask.first)[order], (offset + mask.stop)[order]
        reached = np.maximum.accumulate(reached)
        first[1:] = np.maximum(first[1:], reached[:-1])
        held = np.sort(self.owner * line + np.arange(mask.blocks))
        own = np.searchsorted(held, reached) - np.searchsorted(held, first)
        remote = np.bincount(offset[order] // line, reached - first - own, self.ranks)
        return remote.astype(np.int64)

    @property
    def remote_share(self) -> NDArray[np.float64]:
        """`remote`, as a fraction of the blocks that the other ranks hold."""
        return self.remote / max(1, self.mask.blocks - self.mask.blocks // self.ranks)

    def _tokens_of(self, blocks: Ints) -> Ints:
        return (blocks[:, None] * self.mask.block + np.arange(self.mask.block)).ravel()


def plan(
    documents: ArrayLike | Mask, ranks: int, block: int = 128, method: str | Method = "balanced"
) -> Plan:
    """Assign the query blocks of a sequence to ranks. This needs only numpy.

    documents: the lengths of packed documents with causal attention, or any `Mask`.
    ranks: the number of ranks. The sequence is padded to give each the same number of blocks.
    block: the block size, in tokens. It is ignored for a `Mask`, which has its own.
    method: contiguous, head_tail, document_head_tail, striped, ptrr or balanced. It can also be
        a function `method(mask, ranks)` that returns the rank of each query block.

    The result has `owner` (the rank of each block), `permutation` and `inverse` (of the tokens),
    `padding`, `imbalance`, `bound`, and per rank `work`, `remote` and `remote_share`.
    """
    ranks = as_integer("ranks", ranks, most=MAX_RANKS)
    mask = documents if isinstance(documents, Mask) else Mask.packed(documents, block)
    mask = mask.padded(ranks)
    function = method if callable(method) else choose(method, METHODS)
    return Plan(mask, ranks, _checked(function(mask, ranks), mask.blocks, ranks))


def _checked(returned: ArrayLike, blocks: int, ranks: int) -> Ints:
    owner = as_array(returned)
    if owner.shape != (blocks,) or owner.dtype.kind not in "iu":
        raise UsageError(
            f"a plan must return an integer for each of the mask's {blocks:,} blocks, but this "
            f"one returned {owner.dtype} of shape {owner.shape}."
        )
    if not np.array_equal(np.sort(owner), np.arange(blocks) // (blocks // ranks)):
        raise UsageError(
            f"a plan must give each rank from 0 to {ranks - 1:,} the same number of blocks, "
            f"here {blocks // ranks:,}."
        )
    return owner.astype(np.int64)


def contiguous(mask: Mask, ranks: int) -> Ints:
    return np.arange(mask.blocks) // (mask.blocks // ranks)


def head_tail(mask: Mask, ranks: int) -> Ints:
    """Rank r has the r-th chunk from the start and the r-th from the end."""
    return _head_tail(mask.blocks // ranks, ranks)


def _head_tail(per_rank: int, ranks: int) -> Ints:
    head = np.arange(ranks)
    return np.append(head.repeat(per_rank - per_rank // 2), head[::-1].repeat(per_rank // 2))


def document_head_tail(mask: Mask, ranks: int) -> Ints:
    """Head-tail within each document. Leftover blocks are assigned round-robin, as in WLB-LLM."""
    ends = np.unique(np.append(-(-np.cumsum(mask.documents) // mask.block), [0, mask.blocks]))
    pairs = np.diff(ends) // (2 * ranks)
    owner = np.full(mask.blocks, -1)
    for begin, count in zip(ends[:-1][pairs > 0], pairs[pairs > 0], strict=True):
        owner[begin : begin + 2 * count * ranks] = _head_tail(2 * count, ranks)
    left = owner < 0
    owner[left] = np.arange(left.sum()) % ranks
    return owner


def striped(mask: Mask, ranks: int) -> Ints:
    return np.arange(mask.blocks) % ranks


def ptrr(mask: Mask, ranks: int) -> Ints:
    """PyTorch's processing-time round-robin: rows by descending work, in zigzag order of ranks."""
    owner = np.empty(mask.blocks, np.int64)
    owner[np.argsort(-mask.work, kind="stable")] = np.resize(_head_tail(2, ranks), mask.blocks)
    return owner


METHODS: dict[str, Method] = {
    method.__name__: method
    for method in (contiguous, head_tail, document_head_tail, striped, ptrr, balanced)
}
