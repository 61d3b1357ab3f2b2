"""From the rates of links to the fewest faults that explain them. This also runs on a rank."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import Literal, NamedTuple

Pair = tuple[str, str]

_SIGMAS = 3.5
_MOSTLY = 0.75  # of a node's partners; a node near the limit passes with a few by chance
_ACROSS = 3  # the bad links that it takes to draw a boundary
_FALSE_CONVICTIONS = 0.01  # that scattered bad links may bring about, in one survey
_SLOW_RAIL = 0.8  # healthy rails differ more than the nodes on one do


class Sample(NamedTuple):
    """One measurement of one rail between two nodes."""

    pair: Pair
    rail: int
    rate: float | None  # of the slower direction, or None where it failed
    alone: bool = False
    spread: float = 0  # between its own iterations, as a share of the rate
    trial: int = 0  # its launch, or its log
    corrupt: bool = False  # wrong data arrived


@dataclass(frozen=True)
class Suspect:
    kind: Literal["node", "boundary", "rail", "pair"]
    rail: int
    nodes: tuple[str, ...]  # the node, those behind the boundary, or the pair; none for a rail
    pairs: list[Pair]  # the bad links that it explains
    confirmed: bool  # by a measurement with nothing else running


def norm_of(rates: Iterable[float], tolerance: float, noise: float = 0) -> tuple[float, float]:
    """The healthy rate, and the share of it below which a link is slow.

    The median will not do: two slow nodes of four spoil five pairs of six. So this starts among
    the fastest, and takes in the rest for as long as they lie within the scatter.
    """
    ordered = sorted(rates)
    if not ordered:
        return math.nan, 1 - tolerance
    norm, size = ordered[math.ceil(0.85 * (len(ordered) - 1))], 0
    limit = min(1 - tolerance, math.exp(-_SIGMAS * noise))
    while len(healthy := [rate for rate in ordered if rate >= norm * limit]) > size:
        norm, size = median(healthy), len(healthy)
        scatter = 1.48 * median(abs(math.log(rate / norm)) for rate in healthy)
        limit = min(1 - tolerance, math.exp(-_SIGMAS * max(scatter, noise)))
    return norm, limit


class Rail:
    """The links of one rail, each with one rate, which is 0 where it failed."""

    def __init__(self, index: int, samples: Sequence[Sample], tolerance: float) -> None:
        self.index = index
        by_pair = defaultdict(list)
        for sample in samples:
            by_pair[sample.pair].append(sample)
        self.rates = {pair: _settled(own) for pair, own in by_pair.items()}
        self.alone = {sample.pair for sample in samples if sample.alone}
        self.nodes = list(dict.fromkeys(node for pair in self.rates for node in pair))
        # Only a rate that repeats may set the norm, so here a link counts with its least.
        rates = {pair: [it.rate for it in own if it.rate] for pair, own in by_pair.items()}
        self.least = {pair: min(own) for pair, own in rates.items() if own}
        noise = median([sample.spread for sample in samples if sample.rate] or [0])
        self.norm, self.limit = norm_of(self.least.values(), tolerance, noise)
        self.is_slow = False
        self._judge()

    def hold_to(self, norm: float) -> None:
        """Judge this rail by the others, if it is far below them as a whole."""
        if not self.norm >= _SLOW_RAIL * norm:
            self.norm, self.is_slow = norm, True
            self._judge()

    def _judge(self) -> None:
        floor = self.norm * self.limit
        self.bad = {pair: None for pair, rate in self.rates.items() if not rate >= floor}
        self.group = _groups(pair for pair in self.rates if pair not in self.bad)

    def is_cleared(self, node: str) -> bool:
        """Whether it has been fast with anyone."""
        return node in self.group

    def suspects(self) -> Iterator[Suspect]:
        if self.is_slow and len(self.bad) >= _MOSTLY * len(self.rates):
            yield self._suspect("rail", (), list(self.bad))
            return
        left = dict(self.bad)
        boundary = list(self._boundary())
        across = {pair for suspect in boundary for pair in suspect.pairs}
        for suspect in (*boundary, *self._nodes(across)):
            yield suspect
            for pair in suspect.pairs:
                left.pop(pair, None)
        yield from (self._suspect("pair", pair, [pair]) for pair in left)

    def _suspect(
        self, kind: Literal["boundary", "rail", "pair"], nodes: Iterable[str], pairs: list[Pair]
    ) -> Suspect:
        confirmed = len(self.alone.intersection(pairs)) >= min(_ACROSS, len(pairs))
        return Suspect(kind, self.index, tuple(nodes), pairs, confirmed)

    def _behind(self) -> set[str]:
        """The groups that are fast within, and slow to the largest group."""
        main = next(iter(Counter(self.group.values()).most_common(1)), ("", 0))[0]
        ends = ({self.group.get(node) for node in pair} for pair in self.bad)
        toward_main = Counter(end for two in ends if main in two for end in two - {main, None})
        return {group for group, links in toward_main.items() if group and links >= _ACROSS}

    def _boundary(self) -> Iterator[Suspect]:
        if behind := self._behind():
            ends = {pair: {self.group.get(node) for node in pair} for pair in self.bad}
            across = [p for p, two in ends.items() if len(two - {None}) == 2 and two & behind]
            nodes = [node for node in self.nodes if self.group.get(node) in behind]
            yield self._suspect("boundary", nodes, across)

    def _nodes(self, across: set[Pair]) -> Iterator[Suspect]:
        """A link across a boundary is no evidence against a node."""
        links = defaultdict(list)
        for pair in self.rates:
            for node in () if pair in across else pair:
                links[node].append(pair)
        doubted = {node for node, own in links.items() if self._bad_share(own) >= _MOSTLY}
        background = self._bad_share([pair for pair in self.rates if doubted.isdisjoint(pair)])
        for node in filter(doubted.__contains__, links):
            # Being slow with another doubted node proves nothing.
            fair = [pair for pair in links[node] if len(doubted.intersection(pair)) == 1]
            bad = [pair for pair in fair if pair in self.bad]
            again = [pair for pair in fair if pair in self.alone]
            by_chance = (
                len(links) * math.comb(len(fair), len(bad)) * background ** min(len(bad), 99)
            )
            with_all = len(bad) == len(links) - len(doubted)
            if (
                len(bad) >= 2
                and min(self._bad_share(fair), self._bad_share(again or bad)) >= _MOSTLY
                and (with_all or by_chance <= _FALSE_CONVICTIONS)
            ):
                own = [pair for pair in links[node] if pair in self.bad]
                yield Suspect("node", self.index, (node,), own, bool(again))

    def _bad_share(self, pairs: Sequence[Pair]) -> float:
        return sum(pair in self.bad for pair in pairs) / max(1, len(pairs))


def _settled(samples: list[Sample]) -> float:
    """The best of each trial, since a disturbance only ever slows, and of those the middle one."""
    best: dict[int, float] = {}
    for sample in samples:
        best[sample.trial] = max(best.get(sample.trial, 0), sample.rate or 0)
    return 0 if any(sample.corrupt for sample in samples) else median_low(best.values())


def _groups(good: Iterable[Pair]) -> dict[str, str]:
    """For each node with a good link, the first node of those that good links join it to."""
    partners = defaultdict(list)
    for a, b in good:
        partners[a].append(b)
        partners[b].append(a)
    group: dict[str, str] = {}
    for first in partners:
        reached = [first]
        while reached:
            if (node := reached.pop()) not in group:
                group[node] = first
                reached += partners[node]
    return group


def rails_of(samples: Iterable[Sample], tolerance: float) -> list[Rail]:
    by_rail = defaultdict(list)
    for sample in samples:
        by_rail[sample.rail].append(sample)
    rails = [Rail(index, by_rail[index], tolerance) for index in sorted(by_rail)]
    if norms := [rail.norm for rail in rails if rail.norm > 0]:
        for rail in rails:
            rail.hold_to(norm_of(norms, 1 - _SLOW_RAIL)[0])
    return rails
