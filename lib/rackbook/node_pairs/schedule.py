"""Which pairs to measure next. It knows no hardware, so a simulation can stand in for that."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rackbook.node_pairs.evidence import Pair, Rail, Sample, rails_of

ALL_UP_TO = 16  # nodes, where the mode is `auto`
SCREEN_ROUNDS = 3

# Lone pairs stop being measured again after this many, or once so many in a row have recovered.
_MOST_PAIRS_AGAIN, _ENOUGH_RECOVERED = 200, 16

# Takes disjoint pairs and whether they are alone, and measures them at once, on every rail.
Measure = Callable[[list[Pair], bool], list[Sample]]


def round_robin(nodes: Sequence[str]) -> Iterator[list[Pair]]:
    """Every pair once, in N − 1 rounds of disjoint pairs, or N where N is odd."""
    places = len(nodes) + len(nodes) % 2
    for turn in range(places - 1):
        ring = [*range(turn, places - 1), *range(turn), places - 1]
        pairs = (sorted((ring[at], ring[-1 - at])) for at in range(places // 2))
        yield [(nodes[a], nodes[b]) for a, b in pairs if b < len(nodes)]


def rounds_of(nodes: int, mode: str) -> int:
    every = nodes - 1 + nodes % 2
    screen = mode == "screen" or (mode == "auto" and nodes > ALL_UP_TO)
    return min(every, SCREEN_ROUNDS) if screen else every


class Schedule:
    """Rounds of disjoint pairs, and then each suspect by itself."""

    def __init__(self, nodes: Sequence[str], tolerance: float, seed: int = 0) -> None:
        self._nodes, self._tolerance, self._random = nodes, tolerance, random.Random(seed)
        self._place = {node: place for place, node in enumerate(nodes)}
        self._samples: list[Sample] = []

    def follow(self, mode: str, measure: Measure) -> list[Sample]:
        every = rounds_of(len(self._nodes), mode) == rounds_of(len(self._nodes), "all")
        for pairs in round_robin(self._nodes) if every else self._screen():
            self._samples += measure(pairs, False)
        for pair in self._second_looks():
            self._samples += measure([pair], True)
        return self._samples

    def _rails(self) -> list[Rail]:
        return rails_of(self._samples, self._tolerance)

    def _pair(self, a: str, b: str) -> Pair:
        return (a, b) if self._place[a] < self._place[b] else (b, a)

    def _screen(self) -> Iterator[list[Pair]]:
        """Neighbours by name come first. They mostly share a switch, so that the nodes behind a
        slow uplink clear each other. Nodes that are not in doubt go on with strangers, which
        costs no time and shows such a boundary.
        """
        yield list(zip(self._nodes[::2], self._nodes[1::2], strict=False))
        for last in (False, True):
            rails = self._rails()
            good = [node for node in self._nodes if all(rail.is_cleared(node) for rail in rails)]
            doubted = sorted(set(self._nodes) - set(good), key=self._place.__getitem__)
            self._random.shuffle(good)
            # First the doubted meet good nodes; then each other, in case they share a switch.
            yield self._match([*doubted, *good], [*doubted, *good] if last else [*good, *doubted])

    def _match(self, choosers: list[str], choices: list[str]) -> list[Pair]:
        """Each node in turn takes the first free one that it has not met."""
        met = {sample.pair for sample in self._samples}
        free, pairs = dict.fromkeys(choices), []
        for node in filter(free.__contains__, choosers):
            del free[node]
            if partner := next((n for n in free if self._pair(node, n) not in met), None):
                del free[partner]
                pairs.append(self._pair(node, partner))
        return pairs

    def _second_looks(self) -> Iterator[Pair]:
        """Each is chosen on all that is known by then, so one that clears a node spares others."""
        lone = recovered = 0
        while True:
            rails = self._rails()
            looks = (look for rail in rails for look in self._open_questions(rail))
            pair, is_lone = min(looks, key=lambda look: look[1], default=(None, False))
            enough = lone >= _MOST_PAIRS_AGAIN or recovered >= _ENOUGH_RECOVERED
            if pair is None or (is_lone and enough):
                return
            yield pair
            lone += is_lone
            recovered = (
                0 if any(pair in rail.bad for rail in self._rails()) else recovered + is_lone
            )

    def _open_questions(self, rail: Rail) -> Iterator[tuple[Pair, bool]]:
        """Pairs to measure alone, and whether each is for its own sake only."""
        suspects = list(rail.suspects())
        if not suspects:
            return
        accused = {suspect.nodes[0] for suspect in suspects if suspect.kind == "node"}
        good = [node for node in rail.nodes if rail.is_cleared(node) and node not in accused]
        tried = {a if b in good else b for a, b in rail.alone if (a in good) != (b in good)}
        for node in rail.nodes if good else ():
            if (node in accused or not rail.is_cleared(node)) and node not in tried:
                yield self._pair(node, self._witness(node, good, rail)), False
        # Where one or two fast pairs make all others look slow, those too must repeat.
        fast = [pair for pair in rail.rates if pair not in rail.bad]
        yield from ((pair, False) for pair in fast if len(fast) < 3 and pair not in rail.alone)
        for suspect in suspects:
            if suspect.kind != "node" and not suspect.confirmed:
                pair = next(pair for pair in suspect.pairs if pair not in rail.alone)
                yield pair, suspect.kind == "pair"

    def _witness(self, node: str, good: list[str], rail: Rail) -> str:
        """The good node that tells most: one not yet met, from a group not yet tried, nearby."""
        met = {other for pair in rail.rates if node in pair for other in pair}
        groups = Counter(rail.group.get(other) for other in met)
        here = self._place[node]
        return min(
            good, key=lambda n: (n in met, groups[rail.group[n]], abs(self._place[n] - here))
        )
