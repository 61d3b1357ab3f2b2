"""Find each process's rank. Files do not sort in rank order, and their names may mislead."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from rackbook.nsight.analysis.digest import Digest
from rackbook.nsight.wrapper.marks import RANK_VARIABLES

GUESSED, REPEATED = "order", "repeat"

_SOURCES = (*RANK_VARIABLES, "NCCL", "file name")
_IN_NAME = re.compile(r"(?<![a-z])(?<!local[_-])rank[_=-]?(\d{1,7})(?!\d)", re.IGNORECASE)


def number(ranks: Sequence[Digest]) -> list[tuple[int, str]]:
    """A unique rank number for each process, with the source of that number."""
    rank_hints = []
    for rank in ranks:
        named = _IN_NAME.search(Path(rank.about["source"]).name)
        rank_hints.append(rank.rank_hints | ({"file name": int(named[1])} if named else {}))
    # A launcher's variable can have the same value in all ranks that one of its tasks started.
    for source in _SOURCES:
        if len({hint[source] for hint in rank_hints if source in hint}) == len(ranks):
            return [(hint[source], source) for hint in rank_hints]

    best = [
        next(((r.rank_hints[w], w) for w in _SOURCES if w in r.rank_hints), None) for r in ranks
    ]
    taken = {hint[0] for hint in best if hint}
    free = (number for number in count() if number not in taken)
    numbers: dict[int, str] = {}
    for hint in best:
        if hint and hint[0] not in numbers:
            numbers[hint[0]] = hint[1]
        else:  # NCCL's rank can repeat within a job if the world communicator was not captured
            numbers[next(free)] = REPEATED if hint and hint[1] != "NCCL" else GUESSED
    return list(numbers.items())
