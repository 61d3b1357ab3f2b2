"""Which collective a run in a log is. Logs have said so only since mid-2025."""

import re
from statistics import fmean

from rackbook.collectives.conventions import COLLECTIVES, REDUCING, ROOTED, bus_factor
from rackbook.collectives.logs import Section
from rackbook.prose import squash

_UNCHECKED_IN_PLACE = {"alltoall", "sendrecv"}


def named(section: Section) -> str | None:
    if section.binary is None:
        return None
    name = re.sub(r"(_perf)?(_mpi)?(\.exe)?$", "", section.binary.rpartition("/")[2])
    return next((known for known in COLLECTIVES if squash(known) == squash(name)), name)


def group_size(section: Section) -> int | None:
    """The ranks of the communicator whose figures are printed: the first one's."""
    groups = [device.group for device in section.devices.values()]
    return groups.count(groups[0]) if groups else None


def candidates(section: Section) -> list[str]:
    """The collectives that could have printed this table."""
    rows = [row for row in section.rows if section.halves(row)]
    if not rows:
        return list(COLLECTIVES)
    row, possible = rows[-1], set(COLLECTIVES)
    rooted = section.has_root(row) and row.cells[0] != "-1"
    possible &= set(ROOTED) if rooted else possible - set(ROOTED)
    # sendrecv prints `sum` although it reduces nothing, and in old versions it prints nothing.
    reduces = row.redop not in ("", "none")
    possible &= (set(REDUCING) if reduces else possible - set(REDUCING)) | {"sendrecv"}
    if not row.redop and section.columns is not None and not rooted:
        possible.discard("all_gather" if "redop" in section.columns else "alltoall")
    checked = {in_place: cells[3] != "N/A" for in_place, cells in section.halves(row).items()}
    if checked.get(False) and True in checked:
        possible &= possible - _UNCHECKED_IN_PLACE if checked[True] else _UNCHECKED_IN_PLACE
    low, high = _ratio(section)
    ranks = group_size(section)
    return [
        name
        for name in COLLECTIVES
        if name in possible
        and bus_factor(name, ranks or 2) <= high
        and bus_factor(name, ranks or 1 << 20) >= low
    ]


def _ratio(section: Section) -> tuple[float, float]:
    """Bounds on busbw over algbw, given how the figures were rounded."""
    halves = [
        (row, list(map(float, h[:3]))) for row in section.rows for h in section.halves(row).values()
    ]
    _, algbw, busbw = max((figures for _, figures in halves), key=lambda figures: figures[1])
    if algbw >= 1:
        error = 0.005 if max(algbw, busbw) < 1000 else 0.05
        return (busbw - error) / (algbw + error), (busbw + error) / (algbw - error)
    # Slow rows print as 0.00, but the footer has six digits and the times four.
    rates = [row.bytes / figures[0] / 1e3 for row, figures in halves if figures[0] > 0]
    if section.average and any(rates):
        ratio = section.average / fmean(rates)
        return ratio * 0.99, ratio * 1.01
    return (busbw - 0.005) / (algbw + 0.005), (busbw + 0.005) / max(algbw - 0.005, 1e-9)


def in_file_name(name: str) -> set[str]:
    """The collectives that a name spells. `all_reduce` does not spell `reduce`."""
    text, found = squash(name).replace("all2all", "alltoall"), set()
    for collective in sorted(COLLECTIVES, key=lambda name: -len(squash(name))):
        if squash(collective) in text:
            found.add(collective)
            text = text.replace(squash(collective), " ")
    return found
