"""The `balanced` plan: work near the lower bound, with little communication.

Recursive bisection cuts the sequence where few keys are shared. With many blocks per rank, that is
enough. With few, the ranks then swap blocks until the busiest rank is within the limit.
"""

import heapq
import math
from collections.abc import Iterator
from functools import cache
from itertools import combinations

import numpy as np

from rackbook.context_parallel.planning.masks import Ints, Mask

_SLACK = 1.001  # accept this much more work than the minimum, in return for less communication
_SCATTER_THRESHOLD = 1.003  # this far above the limit, balance matters more than communication

_PIECES = 32  # groups of whole documents that a bisection shuffles
_ORDERS = 64  # the maximum number of shuffles per bisection
_SHUFFLED_BLOCKS = 1 << 15  # the maximum number of blocks in all of those shuffles
_OFFERS = 128  # sets of blocks that a rank offers in a swap
_PAIRS = 1 << 12  # pairs of offers that are evaluated at once


def balanced(mask: Mask, ranks: int) -> Ints:
    if mask.blocks == ranks:  # with one block per rank, all plans are equivalent
        return np.arange(ranks)
    rows = _Rows(mask)
    least = _minimum_work(mask.work, ranks)
    limit = max(math.ceil(least), int(least * _SLACK))
    bisected = np.array(list(_bisect(rows, np.arange(mask.blocks), ranks, limit)))
    shards = _rebalance(rows, bisected, limit)
    if rows.busiest(shards) > limit * _SCATTER_THRESHOLD:
        scattered = _rebalance(rows, _longest_first(rows, ranks), limit)
        shards = min(shards, _regrouped(rows, scattered), key=rows.busiest)
    owner = np.empty(mask.blocks, np.int64)
    owner[shards[np.argsort(shards.min(axis=1))]] = np.arange(ranks)[:, None]  # by first block
    return owner


class _Rows:
    """The work of each query block, and the range of keys that it attends to."""

    def __init__(self, mask: Mask) -> None:
        self.work = mask.work
        self.first, self.stop = mask.reach()

    def shared(self, a: Ints, b: Ints) -> Ints:
        """The key blocks that rows `a` and `b` both need, which is the cost of separating them."""
        overlap = np.minimum(self.stop[a], self.stop[b]) - np.maximum(self.first[a], self.first[b])
        most = np.minimum(self.work[a], self.work[b])  # in case a row has gaps
        shared: Ints = np.minimum(np.maximum(overlap, 0), most)
        return shared

    def busiest(self, shards: Ints) -> int:
        return int(self.work[shards].sum(axis=1).max())


def _minimum_work(work: Ints, ranks: int) -> float:
    """A lower bound on the busiest rank's work.

    For each n, some n ranks hold the n largest rows, and at best the smallest rows besides.
    """
    smallest, n = np.append(0, np.cumsum(np.sort(work))), np.arange(1, ranks + 1)
    largest = smallest[-1] - smallest[len(work) - n]
    return float(((largest + smallest[n * (len(work) // ranks - 1)]) / n).max())


def _bisect(rows: _Rows, blocks: Ints, ranks: int, limit: int) -> Iterator[Ints]:
    """Yield the blocks of each rank, by splitting the blocks in two recursively.

    Put the blocks on a ring, and slide a window with one half's number of blocks around it. The
    window's mean work equals that half's target, so it crosses the target somewhere (necklace
    splitting). Shuffling the documents gives many such positions. The cheapest cuts are used.
    """
    if ranks == 1:
        yield blocks
        return
    inside, outside = ranks // 2, ranks - ranks // 2
    width, work = len(blocks) // ranks * inside, rows.work[blocks]
    cut = rows.shared(np.roll(blocks, 1), blocks)  # the cost of cutting just before each block
    orders, scattering = _shuffles(cut)

    mean, laid = work.sum() / ranks, work[orders]
    step = np.roll(laid, -width, axis=1) - laid  # the change in the window's work per move
    step[:, 0] += laid[:, :width].sum(axis=1) - round(mean * inside)
    miss = np.abs(np.cumsum(step, axis=1, out=step), out=step)
    allowed = max(0, limit - mean) * inside / math.ceil(math.log2(ranks))  # per level
    # The original order comes first. If it has enough close positions, the shuffles are unused.
    close = np.flatnonzero(miss <= max(int(allowed), miss.min()))[: len(blocks)]
    order, moves = np.divmod(close, len(blocks))
    begin, end = (moves + 1) % len(blocks), (moves + 1 + width) % len(blocks)
    best = np.argmin(cut[orders[order, begin]] + cut[orders[order, end]] + scattering[order])

    ring = blocks[np.roll(orders[order[best]], -begin[best])]
    yield from _bisect(rows, np.sort(ring[:width]), inside, limit)
    yield from _bisect(rows, np.sort(ring[width:]), outside, limit)


def _shuffles(cut: Ints) -> tuple[Ints, Ints]:
    """Orders of the blocks that keep documents whole, and the communication cost of each order."""
    count = len(cut)
    # Neighbouring documents share one block at most. Cut at only a few of their boundaries.
    seams = np.append(np.flatnonzero(cut[1:] <= 1) + 1, count)
    marks = np.arange(1, _PIECES + 1) * count // _PIECES
    edges = np.append(0, np.unique(seams[np.searchsorted(seams, marks)]))
    sizes = np.diff(edges)
    tries = 1 if len(sizes) < 3 else min(_ORDERS, max(2, _SHUFFLED_BLOCKS // count))
    pieces = _permutations(len(sizes))[:tries]
    moved = edges[pieces + 1] - np.cumsum(sizes[pieces], axis=1)
    orders = np.repeat(moved, sizes[pieces].ravel()).reshape(tries, count) + np.arange(count)
    return orders, (np.arange(tries) > 0) * cut[edges[1:-1]].sum() // 2


@cache
def _permutations(count: int) -> Ints:
    """The original order, followed by shuffled ones."""
    # Every rank must compute the same plan. Only RandomState is stable across numpy versions.
    keys = np.random.RandomState(0).random_sample((_ORDERS, count))
    keys[0].sort()
    return np.argsort(keys, axis=1, kind="stable")


def _longest_first(rows: _Rows, ranks: int) -> Ints:
    """Give each block, largest first, to the least loaded rank that is not full."""
    shards: list[list[int]] = [[] for _ in range(ranks)]
    idle = [(0, rank) for rank in range(ranks)]
    for block in np.argsort(-rows.work, kind="stable").tolist():
        load, rank = heapq.heappop(idle)
        shards[rank].append(block)
        if len(shards[rank]) < len(rows.work) // ranks:
            heapq.heappush(idle, (load + int(rows.work[block]), rank))
    return np.array(shards)


def _regrouped(rows: _Rows, shards: Ints) -> Ints:
    """Exchange blocks of equal work, so that each rank gets neighbouring ones."""
    places = np.argsort(rows.work[shards].ravel(), kind="stable")
    blocks = np.empty(shards.size, np.int64)
    blocks[places] = np.argsort(rows.work, kind="stable")
    return blocks.reshape(shards.shape)


def _rebalance(rows: _Rows, shards: Ints, limit: int) -> Ints:
    """Swap blocks of the busiest rank until it is within the limit, or no swap helps."""
    loads = rows.work[shards].sum(axis=1)
    while loads.max() > limit and (swap := _find_swap(rows, shards, loads, limit)):
        give, take = swap
        shards[give], shards[take] = shards[take], shards[give]
        for rank, _ in swap:
            loads[rank] = rows.work[shards[rank]].sum()
    return shards


def _find_swap(
    rows: _Rows, shards: Ints, loads: Ints, limit: int
) -> tuple[tuple[int, Ints], tuple[int, Ints]] | None:
    """Find the two sets of blocks whose swap gains the most balance per added remote key."""
    busy = int(np.argmax(loads))
    idlest = np.argsort(loads, kind="stable")[: np.count_nonzero(loads < loads[busy] - 1)]
    for places, offers in _bundles(shards.shape[1]):
        ours, step = shards[busy, places], max(1, _PAIRS // len(offers) ** 2)
        for at in range(0, len(idlest), step):
            partners = idlest[at : at + step]
            theirs = shards[partners][:, places]
            # From here the axes are our offer, the partner and its offer.
            given = rows.work[ours][offers].sum(axis=-1)[:, None, None]
            moved = given - rows.work[theirs][:, offers].sum(axis=-1)
            gain = np.minimum(moved, (loads[busy] - loads[partners])[:, None] - moved)
            if gain.max() > 0:
                cost = _new_keys(rows, ours, theirs, offers) + rows.work[ours].mean()
                worth = np.minimum(gain, loads[busy] - limit) / cost
                give, partner, take = np.unravel_index(np.argmax(worth), worth.shape)
                return (busy, places[offers[give]]), (int(partners[partner]), places[offers[take]])
    return None


def _new_keys(rows: _Rows, ours: Ints, theirs: Ints, offers: Ints) -> Ints:
    """For each swap, the additional key blocks that the two ranks would need."""
    shared = rows.shared(ours[:, None, None], theirs)
    there = (rows.work[ours][:, None] - shared.max(axis=2))[offers].sum(axis=1)
    here = (rows.work[theirs] - shared.max(axis=0))[:, offers].sum(axis=2)
    both: Ints = there[:, :, None] + here
    return both


@cache
def _bundles(blocks: int) -> list[tuple[Ints, Ints]]:
    """Positions in a shard, and sets of them to offer. Only a small shard offers sets of 2 to 4."""
    places = np.linspace(0, blocks - 1, min(blocks, _OFFERS)).astype(np.int64)
    sizes = [n for n in (2, 3, 4) if 2 * n <= blocks and math.comb(blocks, n) <= _OFFERS]
    return [(places, np.array(list(combinations(range(len(places)), n)))) for n in (1, *sizes)]
