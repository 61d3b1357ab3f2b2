"""The batches of a study: random or given documents, packed into sequences."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from rackbook.context_parallel.planning.masks import Ints, Mask
from rackbook.context_parallel.spec import Study

# Each has a mean of 1. RandomState gives the same numbers in every version of numpy.
_DRAW: dict[str, Callable[[np.random.RandomState, int], NDArray[np.float64]]] = {
    "lognormal": lambda random, count: random.lognormal(-(1.2**2) / 2, 1.2, count),
    "exponential": lambda random, count: random.exponential(1, count),
    "uniform": lambda random, count: random.uniform(0, 2, count),
    "pareto": lambda random, count: (1 + random.pareto(1.5, count)) / 3,
}


def masks_of(study: Study) -> Iterator[Mask]:
    """Yield one mask per batch. They are built lazily, because thousands would fill the memory."""
    window = study.window if study.mask == "sliding_window" else None
    prefix = study.prefix if study.mask == "prefix_lm" else 0
    packed = (
        Mask.packed(each, study.block, window=window, prefix=prefix) for each in _lengths(study)
    )
    return islice(study.given_masks or packed, study.batch_count)


def _lengths(study: Study) -> Iterator[Ints]:
    if study.distribution:
        random = np.random.RandomState(study.seed)
        while True:
            yield draw(random, study.distribution, study.mean_length, study.longest)
    elif study.given_lengths and study.tokens:
        yield from pack(np.concatenate(study.given_lengths), study.tokens)
    else:
        yield from study.given_lengths or [np.array([study.longest])]


def draw(random: np.random.RandomState, distribution: str, mean: float, tokens: int) -> Ints:
    """Draw document lengths that fill one sequence. The last document is truncated."""
    lengths = np.empty(0, np.int64)
    while lengths.sum() < tokens:
        more = _DRAW[distribution](random, int(tokens // mean) + 8) * mean
        lengths = np.append(lengths, more.round().clip(1, tokens).astype(np.int64))
    return next(pack(lengths, tokens))


def pack(lengths: Ints, tokens: int) -> Iterator[Ints]:
    """Concatenate the documents and cut them into sequences of `tokens`, or fewer at the end."""
    ends = np.cumsum(lengths)
    for begin in range(0, ends[-1], tokens):
        end = min(begin + tokens, ends[-1])
        inside = ends[np.searchsorted(ends, begin, "right") : np.searchsorted(ends, end)]
        yield np.diff(inside, prepend=begin, append=end)
