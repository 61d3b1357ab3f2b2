"""Which rank each process was. Files do not sort in rank order, and their names may mislead."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from rackbook.nsight.digest import Digest
from rackbook.nsight.marks import RANK_VARIABLES

GUESSED, REPEATED = "order", "repeat"

_WITNESSES = (*RANK_VARIABLES, "NCCL", "file name")
_IN_NAME = re.compile(r"(?<![a-z])(?<!local[_-])rank[_=-]?(\d{1,7})(?!\d)", re.IGNORECASE)


def number(ranks: Sequence[Digest]) -> list[tuple[int, str]]:
    """A different number for each, and who says so."""
    claims = []
    for rank in ranks:
        named = _IN_NAME.search(Path(rank.about["source"]).name)
        claims.append(rank.claims | ({"file name": int(named[1])} if named else {}))
    # A launcher's variable can be the same for all the ranks that one of its tasks started.
    for witness in _WITNESSES:
        if len({claim[witness] for claim in claims if witness in claim}) == len(ranks):
            return [(claim[witness], witness) for claim in claims]

    best = [next(((r.claims[w], w) for w in _WITNESSES if w in r.claims), None) for r in ranks]
    claimed = {claim[0] for claim in best if claim}
    free = (number for number in count() if number not in claimed)
    numbers: dict[int, str] = {}
    for claim in best:
        if claim and claim[0] not in numbers:
            numbers[claim[0]] = claim[1]
        else:  # NCCL's rank repeats within a job, where the world's communicator was not seen
            numbers[next(free)] = REPEATED if claim and claim[1] != "NCCL" else GUESSED
    return list(numbers.items())
