"""What NCCL's INFO and WARN lines say about each host. The patterns follow NCCL 2.30's source."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from rackbook.inputs.paths import natural
from rackbook.record.provenance import is_tuning

_PATH = re.compile(r" via (NET/[^/\n]+|P2P/MNNVL|P2P|SHM|COLLNET)")
_NETWORK = re.compile(r"Using network (.+)")
_PROVIDER = re.compile(r"Selected [Pp]rovider is (\w+)")
_NICS = re.compile(r"NET/IB ?: Using (\[\d+\].*)")
_NIC = re.compile(r"\[\d+\]([^\s/]+)/(IB|RoCE)")
_RDMA_PORT = re.compile(r"NET/IB ?: \[\d+\] \w+:")
_SPEED = re.compile(r"\] (\S+)/(IB|RoCE) .*speed=(\d{1,7})")  # Mbit/s, in the NET subsystem
_SETTING = re.compile(r"(NCCL_\w+) set by environment to (.*?)\.?\s*$")
_CHANNELS = re.compile(r"(\d{1,4}) coll channels")
_DOMAINS = re.compile(r" nNodes (\d{1,6}) .* MNNVL \d")
_START_UP = re.compile(r"Init timings.* total (\d+\.?\d*)")
_SIGNS = {  # lines that matter only by being there
    "no-ib-device": re.compile(r"NET/IB ?: No device found"),
    "no-plugin": re.compile(r"NET/Plugin ?: (Could not find|No plugin found)"),
    "no-gpu-direct": re.compile(r"Connected all rings.* GDR 0|GPU Direct RDMA Disabled for HCA"),
    "no-nvls": re.compile(r"NVLS multicast support is not available"),
    "completion": re.compile(r"Got completion (from peer|with error)"),
    "port-event": re.compile(r"async fatal event|Got (non-fatal )?async (error )?event"),
    "shared-memory": re.compile(r"Error while creating shared memory segment"),
    "mnnvl": re.compile(r"MNNVL.* available but not (working|supported)"),
    "version": re.compile(r"Mismatched NCCL version"),
    "same-gpu": re.compile(r"Multiple Ranks are using the same GPU|Duplicate GPU detected"),
}
_STARTS = ("Using network", "NET/", "NCCL_", "Connected all r", "NVLS multi", "Init tim", "GPU Dir")


def is_relevant(message: str) -> bool:
    """A quick test of an INFO message, because a log can have millions of them."""
    return (
        message.startswith(_STARTS)
        or " via " in message
        or " coll channels" in message
        or " MNNVL " in message
    )


@dataclass
class Host:
    networks: set[str] = field(default_factory=set)  # selected at start-up, but perhaps not used
    providers: set[str] = field(default_factory=set)  # libfabric's
    paths: Counter[str] = field(default_factory=Counter)  # on which channels were opened
    staged: int = 0  # the number of network channels without GPUDirect RDMA
    nics: dict[str, str] = field(default_factory=dict)  # "IB" or "RoCE" for each RDMA port in use
    ports: dict[str, tuple[str, float]] = field(default_factory=dict)  # their kind and Gbit/s
    saw_rdma: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    channels: int = 0  # the most of any communicator
    domains: int = 0  # the number of nodes, where those joined by NVLink count as one
    start_up_s: float = 0
    signs: dict[str, str] = field(default_factory=dict)  # the first line of each kind

    def read(self, message: str) -> None:
        if match := _PATH.search(message):
            self.paths[match[1]] += 1
            self.staged += match[1].startswith("NET/") and "GDRDMA" not in message
        elif match := _NETWORK.search(message):
            self.networks.add(match[1].strip())
        elif match := _PROVIDER.search(message):
            self.providers.add(match[1])
        elif match := _NICS.search(message):
            self.nics |= dict(_NIC.findall(match[1]))
            self.saw_rdma = True
        elif _RDMA_PORT.search(message):
            self.saw_rdma = True
            for name, kind, mbit_s in _SPEED.findall(message):
                self.ports[name] = ("infiniband" if kind == "IB" else "roce", int(mbit_s) / 1000)
        elif (match := _SETTING.match(message)) and is_tuning(match[1]):
            self.settings[match[1]] = match[2][:100]
        elif match := _CHANNELS.match(message):
            self.channels = max(self.channels, int(match[1]))
        elif match := _DOMAINS.search(message):
            self.domains = max(self.domains, int(match[1]))
        elif match := _START_UP.match(message):
            self.start_up_s = max(self.start_up_s, float(match[1]))
        elif sign := next((name for name, it in _SIGNS.items() if it.search(message)), None):
            self.signs.setdefault(sign, message.strip()[:240])


@dataclass
class Transport:
    hosts: defaultdict[str, Host] = field(default_factory=lambda: defaultdict(Host))

    def where(self, test: Callable[[Host], object]) -> list[str]:
        """The names of the hosts that pass a test."""
        return sorted((name for name, host in self.hosts.items() if test(host)), key=natural)

    def union(self, values: Callable[[Host], Collection[str]]) -> set[str]:
        return set().union(*map(values, self.hosts.values()))

    def setting(self, name: str) -> str:
        return max((host.settings.get(name, "") for host in self.hosts.values()), default="")

    @property
    def domains(self) -> int:
        return max((host.domains for host in self.hosts.values()), default=0)
