"""The transport that NCCL used, according to its INFO lines, and findings about it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rackbook.prose import listing
from rackbook.record.findings import Finding

_NETWORK = re.compile(r"Using network (.+)")
_PROVIDER = re.compile(r"Selected [Pp]rovider is (\w+)")
_PATH = re.compile(r" via (NET/[^/\n]+|P2P/MNNVL|P2P|SHM|COLLNET)")
_RDMA_PORT = re.compile(r"NET/IB ?: Using \[\d+\]|NET/IB ?: \[\d+\] \w+:")
_SOCKET_PROVIDERS = {"tcp", "sockets", "udp"}


@dataclass
class Transport:
    networks: set[str] = field(default_factory=set)  # selected at start-up, but perhaps not used
    providers: set[str] = field(default_factory=set)  # libfabric's
    paths: set[str] = field(default_factory=set)  # on which channels were opened
    gpu_direct: bool = False
    saw_rdma: bool = False

    def read_line(self, message: str) -> None:
        """Read one line. Substring tests come first because a log can have millions of lines."""
        if " via " in message:
            if match := _PATH.search(message):
                self.paths.add(match[1])
                self.gpu_direct = self.gpu_direct or "GDRDMA" in message
        elif "Using network" in message:
            self.networks.update(name.strip() for name in _NETWORK.findall(message))
        elif "NET/" in message:
            self.providers.update(_PROVIDER.findall(message))
            self.saw_rdma = self.saw_rdma or bool(_RDMA_PORT.search(message))

    def findings(
        self, where: str, nodes: int | None, *, rdma: bool = False, nvlink: bool = False
    ) -> Iterator[Finding]:
        """`where` starts each sentence. `rdma` and `nvlink` say that the nodes have such links."""
        opened = {path.removeprefix("NET/") for path in self.paths if path.startswith("NET/")}
        inside = sorted(path for path in self.paths if not path.startswith("NET/"))
        if nvlink and "SHM" in inside:
            text = f"{where}NCCL sent data through host memory, although the GPUs have NVLink."
            yield Finding("warning", "transport-detour", f"{text} Check NCCL_P2P_DISABLE.")
        # A single node, or nodes joined by NVLink, do not use the network that NCCL selected.
        used = opened or (set() if nodes == 1 or "P2P/MNNVL" in inside else self.networks)
        if not used:
            if inside or self.networks:
                way = f" It used {listing(inside)}." if inside else ""
                yield Finding("info", "transport", f"{where}NCCL needed no network.{way}")
            return
        name = listing(sorted(used)) + "".join(f" ({name})" for name in sorted(self.providers))
        if "Socket" not in used and not self.providers & _SOCKET_PROVIDERS:
            if opened and not self.gpu_direct:
                text = f"{where}NCCL used {name} without GPUDirect RDMA, so data passed through "
                text += "host memory. Check nvidia-peermem and NCCL_NET_GDR_LEVEL."
                yield Finding("warning", "transport-detour", text)
            else:
                direct = " with GPUDirect RDMA" if opened else ""
                yield Finding("info", "transport", f"{where}NCCL used {name}{direct}.")
            return
        has_rdma = rdma or self.saw_rdma or len(used) > 1
        if has_rdma:
            verdict = "although the nodes have RDMA ports"
        else:
            verdict = "and no RDMA port was found. If the nodes have RDMA ports, they are unused"
        yield Finding(
            "problem" if has_rdma else "warning",
            "transport-sockets",
            f"{where}NCCL used TCP sockets ({name}), {verdict}. Check the network plugin, "
            "NCCL_NET, NCCL_IB_DISABLE, NCCL_IB_HCA, and that containers can see /dev/infiniband.",
        )
