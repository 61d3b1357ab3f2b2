"""Comparing a run with other runs of the same test on the same cluster."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rackbook.collectives.analysis.curves import Curve, grouped
from rackbook.collectives.analysis.tables import UNKNOWN

_SLOWER = 0.8  # of the median of the other runs
_SURVEY = 3  # a folder with this many comparable runs is a survey of its own
_NUMBERING = re.compile(r"([-_]\d+)*[-_][a-z]*\d[a-z\d]*$|\d+$")


class SlowerRun(NamedTuple):
    curve: Curve
    bytes: int
    usual_gb_s: float
    peers: int

    @property
    def share(self) -> float:
        return self.curve.busbw[self.bytes] / self.usual_gb_s


def cluster_names(runs: Sequence[Sequence[str]]) -> list[str]:
    """Name the cluster of each list of hosts.

    Hosts belong together if they ran together, or if their names differ only in the last number.
    """
    patterns = [{_host_pattern(host) for host in hosts} for hosts in runs]
    clusters: dict[str, frozenset[str]] = {}
    for own in map(frozenset, patterns):
        if not own <= clusters.get(min(own, default=""), frozenset()):
            joined = own.union(*(clusters.get(pattern, ()) for pattern in own))
            clusters.update(dict.fromkeys(joined, joined))
    return [min(clusters[min(own)]) if own else "" for own in patterns]


def _host_pattern(host: str) -> str:
    if re.fullmatch(r"[\da-f]{12}", host):  # the default name of a container
        return "*"
    name, dot, domain = host.partition(".")
    return f"{_NUMBERING.sub('*', name)}{dot}{domain}"


def kind_of(curve: Curve) -> tuple[str, str, str, int, int]:
    """The cluster, the collective and the hardware. Only curves of one kind are summarized."""
    setup = curve.setup
    return setup.cluster, setup.collective, setup.gpu, setup.group_size, setup.nodes


def slower_runs(curves: Sequence[Curve]) -> Iterator[list[SlowerRun]]:
    """For each group of comparable runs, those that are much slower, with the slowest first."""
    known = (c for c in curves if c.setup.group_size > 1 and c.setup.dtype)
    tests = grouped(known, lambda c: (kind_of(c), c.setup.dtype, c.setup.reduction))
    for same in tests.values():
        if same[0].setup.collective == UNKNOWN:
            continue
        folders = grouped(same, lambda curve: Path(curve.setup.source).parent).values()
        surveys = [own for own in folders if len(own) >= _SURVEY]
        rest = [curve for own in folders if len(own) < _SURVEY for curve in own]
        # A few logs next to a single survey are compared with it.
        for peers in [same] if len(surveys) < 2 else [*surveys, rest]:
            if slow := sorted(_slower(peers), key=lambda run: run.share):
                yield slow


def _slower(peers: list[Curve]) -> Iterator[SlowerRun]:
    by_size = grouped((item for curve in peers for item in curve.busbw.items()), lambda it: it[0])
    values = {size: sorted(busbw for _, busbw in own) for size, own in by_size.items()}
    for curve in peers:
        if shared := [size for size in curve.busbw if values[size][1:]]:
            size, others = shared[-1], list(values[shared[-1]])
            others.remove(curve.busbw[size])
            # Logs round to 0.01 GB/s.
            if curve.busbw[size] + 0.01 < _SLOWER * (usual := median(others)):
                yield SlowerRun(curve, size, usual, len(others))
