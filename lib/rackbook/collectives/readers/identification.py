"""Identifying the collective of a logged run. Logs name it only since mid-2025."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from rackbook.collectives.analysis.references import find_system
from rackbook.collectives.analysis.tables import UNKNOWN, file_labels
from rackbook.collectives.readers.sections import Log, Section
from rackbook.inputs.nccl_conventions import COLLECTIVES, REDUCING, ROOTED, bus_factor
from rackbook.launch.links import rdma_ports
from rackbook.prose import listing, squash

_UNCHECKED_IN_PLACE = {"alltoall", "sendrecv"}


@dataclass
class LoggedRun:
    """A section of a log, with the collective that it measured."""

    log: Log
    label: str  # a short, unique name of the file
    index: int
    section: Section
    collective: str
    basis: str  # "named", "inferred", or the candidates if the collective is unknown

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(device.host for device in self.section.devices.values()))

    @property
    def nvlink_domains(self) -> int | None:
        """How many nodes the first communicator spans. Those joined by NVLink count as one."""
        devices, transport = list(self.section.devices.values()), self.section.transport
        hosts = len({device.host for device in devices if device.group == devices[0].group})
        if transport.domains:
            return min(transport.domains, hosts) or None
        paths = {path.partition("/")[0] for path in transport.union(lambda host: host.paths)}
        if transport.where(lambda host: "P2P/MNNVL" in host.paths):
            return None if "NET" in paths else 1
        system = find_system(self.gpu)
        is_unknown = system and system.spans_nodes and hosts > 1 and "NET" not in paths
        return None if is_unknown else hosts or None

    @property
    def nic_rates(self) -> list[float]:
        """The Gbit/s of each NIC that the first communicator has on its slowest node, if logged."""
        devices, system = list(self.section.devices.values()), find_system(self.gpu)
        logged = [host.ports.values() for host in self.section.transport.hosts.values()]
        if not system or self.nvlink_domains in (None, 1):
            return []
        ranks = sum((it.host, it.group) == (devices[0].host, devices[0].group) for it in devices)
        rates = (rdma_ports(ports, system.gpus_per_node, ranks) for ports in logged if ports)
        return min(rates, key=sum, default=[])

    @property
    def gpu(self) -> str:
        return listing(sorted({device.name for device in self.section.devices.values()}))


def runs_in(logs: Sequence[Log], hint: str | None = None) -> list[LoggedRun]:
    """List the runs of all logs. `hint` decides between collectives that fit a table equally."""
    labels = file_labels([log.path for log in logs])
    return [
        LoggedRun(log, label, index, section, *_identify(section, log.path, hint))
        for log, label in zip(logs, labels, strict=True)
        for index, section in enumerate(log.sections)
    ]


def _identify(section: Section, path: Path, hint: str | None) -> tuple[str, str]:
    if name := named(section):
        return name, "named"
    possible = candidates(section)
    for clue in (set(possible), {hint}, in_file_name(path.name)):
        if len(fitting := [name for name in possible if name in clue]) == 1:
            return fitting[0], "inferred"
    return UNKNOWN, " or ".join(possible)


def named(section: Section) -> str | None:
    if section.binary is None:
        return None
    name = re.sub(r"(_perf)?(_mpi)?(\.exe)?$", "", section.binary.rpartition("/")[2])
    return next((known for known in COLLECTIVES if squash(known) == squash(name)), name)


def group_size(section: Section) -> int | None:
    """The size of the first communicator, whose results are the ones printed. None if unknown."""
    groups = [device.group for device in section.devices.values()]
    if not groups or max(section.devices) >= len(groups):  # the list of ranks has gaps
        return None
    size, name = groups.count(groups[0]), named(section)
    if name in COLLECTIVES and section.has_results:
        low, high = _ratio(section)
        fits = low * 0.998 <= bus_factor(name, size) <= high * 1.002 or (size == 1 and low <= 0)
        return size if fits else None  # otherwise the list of ranks is truncated
    return size


def candidates(section: Section) -> list[str]:
    """The collectives that could have printed this table."""
    if not (rows := section.readable_rows):
        return list(COLLECTIVES)
    row, possible = rows[-1], set(COLLECTIVES)
    rooted = section.has_root(row) and row.cells[0] != "-1"
    possible &= set(ROOTED) if rooted else possible - set(ROOTED)
    # sendrecv prints `sum` although it reduces nothing, and in old versions it prints nothing.
    reduces = row.redop not in ("", "none")
    possible &= (set(REDUCING) if reduces else possible - set(REDUCING)) | {"sendrecv"}
    if not row.redop and section.columns is not None and not rooted:
        possible.discard("all_gather" if "redop" in section.columns else "alltoall")
    checked = {in_place: cells[3] != "N/A" for in_place, cells in section.results(row).items()}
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
    """Lower and upper bounds of busbw / algbw, allowing for the rounding in the log."""
    results = [
        (row, list(map(float, cells[:3])))
        for row in section.rows
        for cells in section.results(row).values()
    ]
    _, algbw, busbw = max((values for _, values in results), key=lambda values: values[1])
    if algbw >= 1:
        error = 0.005 if max(algbw, busbw) < 1000 else 0.05
        return (busbw - error) / (algbw + error), (busbw + error) / (algbw - error)
    # Slow rows print as 0.00, but the footer has six digits and the times four.
    rates = [row.bytes / values[0] / 1e3 for row, values in results if values[0] > 0]
    if section.average and any(rates):
        ratio = section.average / fmean(rates)
        return ratio * 0.99, ratio * 1.01
    return (busbw - 0.005) / (algbw + 0.005), (busbw + 0.005) / max(algbw - 0.005, 1e-9)


def in_file_name(name: str) -> set[str]:
    """The collectives that a file name contains. `all_reduce` does not count as `reduce`."""
    text, found = squash(name).replace("all2all", "alltoall"), set()
    for collective in sorted(COLLECTIVES, key=lambda name: -len(squash(name))):
        if squash(collective) in text:
            found.add(collective)
            text = text.replace(squash(collective), " ")
    return found
