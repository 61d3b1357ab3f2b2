"""Which pairs to measure next. It does not touch hardware, so tests can simulate a network."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from rackbook.node_pairs.diagnosis import Pair, Rail, Sample, rails_of, shared_domain

ALL_UP_TO = 16  # the `auto` mode measures all pairs up to this number of nodes
SCREEN_ROUNDS = 3

# Retests of single pairs stop after this many, or after this many in a row were healthy.
_MAX_PAIR_RETESTS, _ENOUGH_RECOVERED = 200, 16

# Measures disjoint pairs at the same time, on every rail. The flag marks a retest.
Measure = Callable[[list[Pair], bool], list[Sample]]


def round_robin(nodes: Sequence[str]) -> Iterator[list[Pair]]:
    """Every pair once, in N − 1 rounds of disjoint pairs, or N rounds if N is odd."""
    slots = len(nodes) + len(nodes) % 2
    for turn in range(slots - 1):
        ring = [*range(turn, slots - 1), *range(turn), slots - 1]
        pairs = (sorted((ring[at], ring[-1 - at])) for at in range(slots // 2))
        yield [(nodes[a], nodes[b]) for a, b in pairs if b < len(nodes)]


def rounds_of(nodes: int, mode: str) -> int:
    every = nodes - 1 + nodes % 2
    screen = mode == "screen" or (mode == "auto" and nodes > ALL_UP_TO)
    return min(every, SCREEN_ROUNDS) if screen else every


def fabrics(domains: Mapping[str, str]) -> list[Callable[[Pair], bool]]:
    """Select the pairs on the network, and then those on NVLink. Each kind has its own schedule."""

    def on_network(pair: Pair) -> bool:
        return shared_domain(pair, domains) is None

    return [on_network, lambda pair: not on_network(pair)] if domains else [on_network]


class Schedule:
    """Measure rounds of disjoint pairs, then retest each suspect with no other pair running."""

    def __init__(
        self,
        nodes: Sequence[str],
        tolerance: float,
        seed: int = 0,
        can_pair: Callable[[Pair], bool] = lambda _: True,
    ) -> None:
        self._can_pair = can_pair
        self._nodes, self._tolerance, self._random = nodes, tolerance, random.Random(seed)
        self._position = {node: position for position, node in enumerate(nodes)}
        self._samples: list[Sample] = []

    def follow(self, mode: str, measure: Measure) -> list[Sample]:
        every = rounds_of(len(self._nodes), mode) == rounds_of(len(self._nodes), "all")
        for pairs in round_robin(self._nodes) if every else self._screen():
            if allowed := list(filter(self._can_pair, pairs)):
                self._samples += measure(allowed, False)
        for pair in self._retests():
            self._samples += measure([pair], True)
        return self._samples

    def _rails(self) -> list[Rail]:
        return rails_of(self._samples, self._tolerance)

    def _pair(self, a: str, b: str) -> Pair:
        return (a, b) if self._position[a] < self._position[b] else (b, a)

    def _screen(self) -> Iterator[list[Pair]]:
        """Three rounds. The first pairs neighbours by name, which usually share a switch.

        Nodes behind a slow uplink are therefore fast with each other. Good nodes then get random
        partners, which takes no extra time and reveals the slow uplink.
        """
        yield self._match(self._nodes, self._nodes)
        for last in (False, True):
            rails = self._rails()
            good = [node for node in self._nodes if all(rail.has_good_link(node) for rail in rails)]
            suspects = sorted(set(self._nodes) - set(good), key=self._position.__getitem__)
            self._random.shuffle(good)
            # Suspects meet good nodes first. Then they meet each other: they may share a switch.
            yield self._match(
                [*suspects, *good], [*suspects, *good] if last else [*good, *suspects]
            )

    def _match(self, choosers: Sequence[str], choices: Sequence[str]) -> list[Pair]:
        """Each node in turn takes the first free one that it has not met."""
        met = {sample.pair for sample in self._samples}
        free, pairs = dict.fromkeys(choices), []
        for node in filter(free.__contains__, choosers):
            del free[node]
            unmet = (
                n for n in free if self._can_pair((node, n)) and self._pair(node, n) not in met
            )
            if partner := next(unmet, None):
                del free[partner]
                pairs.append(self._pair(node, partner))
        return pairs

    def _retests(self) -> Iterator[Pair]:
        """Choose each retest from all results so far, because one can make others unnecessary."""
        singles = recovered = 0
        while True:
            rails = self._rails()
            needed = (retest for rail in rails for retest in self._needed_retests(rail))
            pair, is_single = min(needed, key=lambda retest: retest[1], default=(None, False))
            enough = singles >= _MAX_PAIR_RETESTS or recovered >= _ENOUGH_RECOVERED
            if pair is None or (is_single and enough):
                return
            yield pair
            singles += is_single
            recovered = (
                0 if any(pair in rail.bad for rail in self._rails()) else recovered + is_single
            )

    def _needed_retests(self, rail: Rail) -> Iterator[tuple[Pair, bool]]:
        """Yield the pairs to retest, each with a flag: true if only that pair is the suspect."""
        suspects = list(rail.suspects())
        if not suspects:
            return
        faulty = {suspect.nodes[0] for suspect in suspects if suspect.kind == "node"}
        good = [node for node in rail.nodes if rail.has_good_link(node) and node not in faulty]
        tried = {a if b in good else b for a, b in rail.alone if (a in good) != (b in good)}
        for node in rail.nodes:
            needs_retest = (node in faulty or not rail.has_good_link(node)) and node not in tried
            if needs_retest and (partners := [it for it in good if self._can_pair((node, it))]):
                yield self._pair(node, self._retest_partner(node, partners, rail)), False
        # If one or two fast pairs make all others look slow, retest the fast pairs too.
        fast = [pair for pair in rail.rates if pair not in rail.bad]
        yield from ((pair, False) for pair in fast if len(fast) < 3 and pair not in rail.alone)
        for suspect in suspects:
            if suspect.kind != "node" and not suspect.confirmed:
                pair = next(pair for pair in suspect.pairs if pair not in rail.alone)
                yield pair, suspect.kind == "pair"

    def _retest_partner(self, node: str, good: list[str], rail: Rail) -> str:
        """The best partner for a retest: a good node not yet met, in an untried group, nearby."""
        met = {other for pair in rail.rates if node in pair for other in pair}
        groups = Counter(rail.group.get(other) for other in met)
        here = self._position[node]
        return min(
            good, key=lambda n: (n in met, groups[rail.group[n]], abs(self._position[n] - here))
        )
