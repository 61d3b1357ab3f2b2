"""What a node is made of. This runs on the node."""

import os
import platform
import re
from itertools import groupby
from pathlib import Path
from typing import Any

from rackbook.inputs.paths import natural
from rackbook.record.provenance import output_of

_GPU_VENDOR, _DISPLAY_CLASSES = "0x10de", ("0x0300", "0x0302")


def read(path: Path) -> str:
    """A file of /sys or /proc, where absent and unreadable are both ordinary."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def cpus() -> list[int]:
    """The CPUs that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_list() -> str:
    """Those CPUs as `0-3,8`."""
    runs = groupby(enumerate(cpus()), key=lambda pair: pair[1] - pair[0])
    spans = [[cpu for _, cpu in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def cpu_name() -> str:
    match = re.search(r"model name\s*: (.+)", read(Path("/proc/cpuinfo")))
    return match[1] if match else platform.machine()


def free_memory() -> int:
    """Bytes that can be had now, within the limit of a Slurm job or a container."""
    match = re.search(r"MemAvailable:\s*(\d+)", read(Path("/proc/meminfo")))
    limits = [int(match[1]) * 1024 if match else os.sysconf("SC_PHYS_PAGES") * 2048]
    for line in read(Path("/proc/self/cgroup")).splitlines():
        _, controller, group = line.split(":", 2)
        for path in (Path(group), *Path(group).parents):
            for name in ("memory.max", "memory.limit_in_bytes"):
                limit = read(Path(f"/sys/fs/cgroup/{controller}{path}", name))
                limits += [int(limit)] if limit.isdigit() else []
    return min(limits)


def gpu(index: int) -> dict[str, Any]:
    import torch

    card = torch.cuda.get_device_properties(index)
    return {
        "index": index,
        "name": card.name,
        "memory_bytes": card.total_memory,
        "uuid": str(getattr(card, "uuid", index)),
    }


def gpus_on_bus() -> int:
    """NVIDIA cards on the PCI bus, which shows them even where the driver has failed."""
    return sum(
        read(card / "vendor") == _GPU_VENDOR and read(card / "class").startswith(_DISPLAY_CLASSES)
        for card in Path("/sys/bus/pci/devices").glob("*")
    )


def driver_version() -> str | None:
    return (
        read(Path("/sys/module/nvidia/version")) or read(Path("/sys/module/amdgpu/version")) or None
    )


def nvlink_gbit_s() -> list[float]:
    """Each GPU's active NVLinks together, in one direction."""
    cards = re.split(r"^GPU \d+:", output_of("nvidia-smi", "nvlink", "--status"), flags=re.M)[1:]
    return [round(8 * sum(map(float, re.findall(r": ([\d.]+) GB/s", card)))) for card in cards]


def links(classes: Path = Path("/sys/class")) -> list[dict[str, Any]]:
    """Network ports: `name`, `kind`, whether `up`, and `gbit_s` where the port knows it."""
    found = []
    for port in sorted(classes.glob("infiniband/*/ports/*"), key=natural):
        layer = read(port / "link_layer")
        rate = re.match(r"[\d.]+", read(port / "rate"))
        found.append(
            {
                "name": f"{port.parents[1].name}:{port.name}",
                "kind": {"InfiniBand": "infiniband", "Ethernet": "roce"}.get(layer, "rdma"),
                "up": "ACTIVE" in read(port / "state"),
                "gbit_s": float(rate[0]) or None if rate else None,
            }
        )
    for port in sorted(classes.glob("net/*"), key=natural):
        physical = (port / "device").exists()
        # Type 1 is Ethernet. Of the virtual ports, only a container's own is of interest.
        if read(port / "type") == "1" and (physical or re.fullmatch(r"eth\d+", port.name)):
            speed = read(port / "speed") if physical else ""  # a virtual port makes its rate up
            found.append(
                {
                    "name": port.name,
                    "kind": "slingshot" if port.name.startswith("hsn") else "ethernet",
                    "up": read(port / "operstate") in ("up", "unknown"),
                    "gbit_s": int(speed) / 1000 if speed.isdigit() and int(speed) else None,
                }
            )
    return found
