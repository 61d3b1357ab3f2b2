"""What nvidia-smi, sysfs and the kernel log say about a node. This also runs on the nodes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rackbook.errors import UsageError
from rackbook.inputs.paths import natural
from rackbook.launch.rank import hardware
from rackbook.node_health import nvidia_smi
from rackbook.record.provenance import output_of

Row = dict[str, Any]

PORT_COUNTERS = ["link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors"]

_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?({nvidia_smi.BUS_ID})[^)]{{0,40}}\): (\d{{1,5}})")
_OFF_THE_BUS = re.compile(
    rf"NVRM: GPU (?:at )?({nvidia_smi.BUS_ID}).{{0,12}} has fallen off the bus"
)
_FATAL_SXID = re.compile(rf"SXid \(PCI:({nvidia_smi.BUS_ID})[^)]{{0,40}}\): (\d{{1,5}}), Fatal")


@dataclass
class Snapshot:
    """The state of one node at one time. `unread` maps each check that failed to the reason."""

    host: str
    stage: str  # before, load, after or file
    gpus: list[Row] = field(default_factory=list)
    ports: list[Row] = field(default_factory=list)
    xids: list[Row] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)

    def add_report(self, text: str) -> None:
        """Add the GPUs in the output of `nvidia-smi -q`."""
        self.gpus += nvidia_smi.parse(text)
        listed, attached = len(self.gpus), nvidia_smi.attached_gpus(text)
        if listed < attached:
            self.unread["other GPUs"] = f"the report has only {listed} of {attached} GPUs"


def inspect_node(host: str, stage: str) -> Snapshot:
    snapshot = Snapshot(host, stage)
    try:
        snapshot.add_report(output_of("nvidia-smi", "-q", "-x"))
    except UsageError:
        is_amd = hardware.gpu_vendor() == "amd"
        reason = (
            "AMD GPUs are not inspected" if is_amd else "nvidia-smi is missing or gave no report"
        )
        snapshot.unread["GPU state"] = reason
    snapshot.ports = read_ports(Path("/sys/class/infiniband").glob("*/ports/*"))
    if not snapshot.ports:
        snapshot.unread["InfiniBand"] = "/sys/class/infiniband shows no ports"
    if log := output_of("dmesg"):
        uptime = hardware.read(Path("/proc/uptime")).partition(" ")[0]
        snapshot.xids = find_xids(log.splitlines(), float(uptime or 0))
    else:
        snapshot.unread["Xid errors"] = "dmesg is missing, empty or not permitted"
    return snapshot


def read_ports(folders: Iterable[Path]) -> list[Row]:
    """The state, rate and error counters of RDMA ports, from their folders in sysfs."""
    ports = []
    for folder in sorted(folders, key=natural):
        texts = {name: hardware.read(folder / "counters" / name) for name in PORT_COUNTERS}
        counters = {name: float(text) for name, text in texts.items() if text.isdecimal()}
        ports.append(hardware.rdma_link(folder) | counters)
    return ports


def find_xids(lines: Iterable[str], uptime_s: float = 0) -> list[Row]:
    """One row per device and error, with its `count`. With the uptime, also the last `age_s`."""
    errors: dict[tuple[str, str], Row] = {}
    for line in lines:
        if match := _XID.search(line):
            name = f"Xid {match[2]}"
        elif match := _OFF_THE_BUS.search(line):
            name = "Xid 79"
        elif match := _FATAL_SXID.search(line):
            name = f"SXid {match[2]}"
        else:
            continue
        address = nvidia_smi.bus_id(match[1])
        error = errors.setdefault((address, name), {"bus_id": address, "xid": name, "count": 0})
        error["count"] += 1
        if uptime_s and (stamp := re.match(r"\[ *(\d+\.\d+)\]", line)):
            error["age_s"] = uptime_s - float(stamp[1])
    return list(errors.values())
