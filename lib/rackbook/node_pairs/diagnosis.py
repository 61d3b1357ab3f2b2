"""Find the fewest faults that explain the slow and failed links. This also runs on a rank.

A link is one rail between two nodes. It is bad if it is slow or has failed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import Literal, NamedTuple

Pair = tuple[str, str]

_SIGMAS = 3.5
_MOSTLY = 0.75  # of a node's partners. A node near the threshold passes with a few by chance.
_BOUNDARY_LINKS = 3  # the number of bad links needed to report a boundary
_FALSE_POSITIVES = 0.01  # the chance per survey that random bad links mark a node as faulty
_SLOW_RAIL = 0.8  # healthy rails differ more from each other than the links of one rail do


class Sample(NamedTuple):
    """One measurement of one rail between two nodes."""

    pair: Pair
    rail: int
    rate: float | None  # in GB/s, of the slower direction. None if the measurement failed.
    alone: bool = False  # a retest, with no other pair running
    spread: float = 0  # between its own iterations, as a fraction of the rate
    trial: int = 0  # its launch, or its log
    corrupt: bool = False  # wrong data arrived
    collapsed: bool = False  # slow at the largest size, even if `rate`, an average, is normal


@dataclass(frozen=True)
class Suspect:
    """A possible fault on one rail."""

    kind: Literal["node", "boundary", "rail", "pair"]
    rail: int
    nodes: tuple[str, ...]  # the node, the pair, or the group behind a boundary. Empty for a rail.
    pairs: list[Pair]  # the bad links that it explains
    confirmed: bool  # by a retest
    nvlink: bool  # its links are inside NVLink domains, and not on the network


def shared_domain(pair: Pair, domains: Mapping[str, str]) -> str | None:
    """The NVLink domain that both nodes are in, if there is one."""
    first, second = map(domains.get, pair)
    return first if first == second else None


def healthy_rate(rates: Iterable[float], tolerance: float, noise: float = 0) -> tuple[float, float]:
    """Return the healthy rate, and the fraction of it below which a link is slow.

    The median of all rates can be too low: two slow nodes of four slow down five pairs of six.
    So this starts with the fastest rates, and adds others while they are within the variation.
    """
    ordered = sorted(rates)
    if not ordered:
        return math.nan, 1 - tolerance
    healthy, size = ordered[math.ceil(0.85 * (len(ordered) - 1))], 0
    threshold = min(1 - tolerance, math.exp(-_SIGMAS * noise))
    while len(fast := [rate for rate in ordered if rate >= healthy * threshold]) > size:
        healthy, size = median(fast), len(fast)
        scatter = 1.48 * median(abs(math.log(rate / healthy)) for rate in fast)
        threshold = min(1 - tolerance, math.exp(-_SIGMAS * max(scatter, noise)))
    return healthy, threshold


class Rail:
    """The links of one rail. Each link has one rate, which is 0 if the link failed."""

    def __init__(
        self, index: int, samples: Sequence[Sample], tolerance: float, nvlink: bool
    ) -> None:
        self.index, self.nvlink = index, nvlink
        by_pair = defaultdict(list)
        for sample in samples:
            by_pair[sample.pair].append(sample)
        self.rates = {pair: _link_rate(own) for pair, own in by_pair.items()}
        self._collapsed = {
            pair for pair, own in by_pair.items() if median(it.collapsed for it in own) >= 0.5
        }
        self.alone = {sample.pair for sample in samples if sample.alone}
        self.nodes = list(dict.fromkeys(node for pair in self.rates for node in pair))
        # One unusually fast sample must not raise the healthy rate, so use each link's lowest.
        rates = {pair: [it.rate for it in own if it.rate] for pair, own in by_pair.items()}
        self.lowest = {pair: min(own) for pair, own in rates.items() if own}
        noise = median([sample.spread for sample in samples if sample.rate] or [0])
        self.healthy, self.threshold = healthy_rate(self.lowest.values(), tolerance, noise)
        self.is_slow = False
        self._judge()

    def compare_with(self, healthy: float) -> None:
        """If this whole rail is far below the other rails, use their healthy rate instead."""
        if not self.healthy >= _SLOW_RAIL * healthy:
            self.healthy, self.is_slow = healthy, True
            self._judge()

    def _judge(self) -> None:
        floor = self.healthy * self.threshold
        self.bad = dict.fromkeys(
            pair
            for pair, rate in self.rates.items()
            if not rate >= floor or pair in self._collapsed
        )
        self.group = connected_groups(pair for pair in self.rates if pair not in self.bad)

    def has_good_link(self, node: str) -> bool:
        """Whether the node was fast with at least one partner."""
        return node in self.group

    def suspects(self) -> Iterator[Suspect]:
        if self.is_slow and len(self.bad) >= _MOSTLY * len(self.rates):
            yield self._suspect("rail", (), list(self.bad))
            return
        found = list(self._boundary())
        found += self._nodes(across={pair for suspect in found for pair in suspect.pairs})
        yield from found
        explained = {pair for suspect in found for pair in suspect.pairs}
        yield from (self._suspect("pair", it, [it]) for it in self.bad if it not in explained)

    def _suspect(
        self, kind: Literal["boundary", "rail", "pair"], nodes: Iterable[str], pairs: list[Pair]
    ) -> Suspect:
        confirmed = len(self.alone.intersection(pairs)) >= min(_BOUNDARY_LINKS, len(pairs))
        return Suspect(kind, self.index, tuple(nodes), pairs, confirmed, self.nvlink)

    def _separated_groups(self) -> set[str]:
        """The groups of nodes that are fast internally, but slow to the largest group."""
        main = next(iter(Counter(self.group.values()).most_common(1)), ("", 0))[0]
        ends = ({self.group.get(node) for node in pair} for pair in self.bad)
        toward_main = Counter(end for two in ends if main in two for end in two - {main, None})
        return {group for group, links in toward_main.items() if group and links >= _BOUNDARY_LINKS}

    def _boundary(self) -> Iterator[Suspect]:
        if behind := self._separated_groups():
            ends = {pair: {self.group.get(node) for node in pair} for pair in self.bad}
            across = [p for p, two in ends.items() if len(two - {None}) == 2 and two & behind]
            nodes = [node for node in self.nodes if self.group.get(node) in behind]
            yield self._suspect("boundary", nodes, across)

    def _nodes(self, across: set[Pair]) -> Iterator[Suspect]:
        """Find faulty nodes. Links in `across` are ignored, because a boundary explains them."""
        links = defaultdict(list)
        for pair in self.rates:
            for node in () if pair in across else pair:
                links[node].append(pair)
        candidates = {node for node, own in links.items() if self._bad_share(own) >= _MOSTLY}
        background = self._bad_share([pair for pair in self.rates if candidates.isdisjoint(pair)])
        for node in filter(candidates.__contains__, links):
            # A slow link to another candidate does not show which end is at fault.
            usable = [pair for pair in links[node] if len(candidates.intersection(pair)) == 1]
            bad = [pair for pair in usable if pair in self.bad]
            retested = [pair for pair in usable if pair in self.alone]
            by_chance = (
                len(links) * math.comb(len(usable), len(bad)) * background ** min(len(bad), 99)
            )
            with_all = len(bad) == len(links) - len(candidates)
            if (
                len(bad) >= 2
                and min(self._bad_share(usable), self._bad_share(retested or bad)) >= _MOSTLY
                and (with_all or by_chance <= _FALSE_POSITIVES)
            ):
                own = [pair for pair in links[node] if pair in self.bad]
                yield Suspect("node", self.index, (node,), own, bool(retested), self.nvlink)

    def _bad_share(self, pairs: Sequence[Pair]) -> float:
        return sum(pair in self.bad for pair in pairs) / max(1, len(pairs))


def _link_rate(samples: list[Sample]) -> float:
    """A link's rate: the median over trials of each trial's best, because noise only slows."""
    best: dict[int, float] = {}
    for sample in samples:
        best[sample.trial] = max(best.get(sample.trial, 0), sample.rate or 0)
    return 0 if any(sample.corrupt for sample in samples) else median_low(best.values())


def connected_groups(good: Iterable[Pair]) -> dict[str, str]:
    """Find the groups of nodes that good links connect. Map each node to its group's first."""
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


def rails_of(samples: Iterable[Sample], tolerance: float, nvlink: bool = False) -> list[Rail]:
    """Judge the links of each rail of one fabric, and compare the rails with each other."""
    by_rail = defaultdict(list)
    for sample in samples:
        by_rail[sample.rail].append(sample)
    rails = [Rail(index, by_rail[index], tolerance, nvlink) for index in sorted(by_rail)]
    if references := [rail.healthy for rail in rails if rail.healthy > 0]:
        for rail in rails:
            rail.compare_with(healthy_rate(references, 1 - _SLOW_RAIL)[0])
    return rails
