"""What a node is made of. This runs on the node."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from rackbook.inputs.paths import natural
from rackbook.record.provenance import output_of

# The PCI classes of each vendor's cards. AMD's VGA class is left out: it has the built-in graphics.
_GPU_CLASSES = {"0x10de": ("0x0300", "0x0302"), "0x1002": ("0x0302", "0x0380", "0x1200")}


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


def machine_id() -> str:
    """The same in all containers on one Linux kernel, whatever their host names. May be empty."""
    return read(Path("/proc/sys/kernel/random/boot_id"))


def preempted_s() -> float:
    """The total time that this thread was ready to run while its core ran something else."""
    fields = read(Path("/proc/thread-self/schedstat")).split()
    return int(fields[1]) / 1e9 if fields else 0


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


def _cards() -> list[str]:
    """The vendor id of each GPU on the PCI bus, which shows them even if the driver has failed."""
    vendors = {card: read(card / "vendor") for card in Path("/sys/bus/pci/devices").glob("*")}
    return [
        vendor
        for card, vendor in vendors.items()
        if read(card / "class").startswith(_GPU_CLASSES.get(vendor, ()))
    ]


def gpus_on_bus() -> int:
    """The number of NVIDIA and AMD cards. Where the bus is hidden, nvidia-smi may still know."""
    return len(_cards()) or len(_drivers())


def gpu_vendor() -> str:
    return "amd" if set(_cards()) == {"0x1002"} else "nvidia"


def _query(fields: str, pattern: str) -> list[str]:
    """nvidia-smi's line per GPU. It prints errors there too, so a line must match `pattern`."""
    lines = output_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader").splitlines()
    return [line.strip() for line in lines if re.fullmatch(pattern, line.strip())]


def _drivers() -> list[str]:
    return _query("driver_version", r"\d+\.[\d.]+")


def driver_version() -> str | None:
    loaded = [read(Path(f"/sys/module/{module}/version")) for module in ("nvidia", "amdgpu")]
    return next(filter(None, loaded), None) or min(_drivers(), default=None)


def nvlink_domain() -> str | None:
    """The multi-node NVLink domain of this node's GPUs, as in a GB200 NVL72 rack, or None."""
    fabrics = _query("fabric.clusterUuid,fabric.cliqueId", r"[\da-fA-F-]{36}, \d+")
    # The GPUs of a node that stands alone report a UUID of zeros.
    joined = (fabric.replace(", ", ".") for fabric in fabrics if fabric[:36].strip("0-"))
    return min(joined, default=None)


def loaded_nccl() -> str | None:
    """The version of the NCCL or RCCL that this process uses, if it is a shared library."""
    mapped = re.findall(r"/.*/lib[nr]ccl\.so[\d.]*$", read(Path("/proc/self/maps")), re.M)
    for library in (None, *mapped):  # None finds a preloaded one, which overrides torch's own
        version = ctypes.c_int()
        with suppress(OSError, AttributeError):
            ctypes.CDLL(library).ncclGetVersion(ctypes.byref(version))
            major, rest = divmod(version.value, 10_000 if version.value >= 10_000 else 1000)
            return f"{major}.{rest // 100}.{rest % 100}"
    return None


def nvlink_gbit_s(status: str = "") -> list[float]:
    """Each GPU's active NVLinks together, in one direction. `status` is saved output, if any."""
    status = status or output_of("nvidia-smi", "nvlink", "--status")
    cards = re.split(r"^GPU \d+:", status, flags=re.M)[1:]
    return [round(8 * sum(map(float, re.findall(r": ([\d.]+) GB/s", card)))) for card in cards]


def rdma_link(port: Path) -> dict[str, Any]:
    """Describe a port from its folder, such as /sys/class/infiniband/mlx5_0/ports/1."""
    layer = read(port / "link_layer")
    rate = re.match(r"\d+(\.\d+)?", read(port / "rate"))
    return {
        "name": f"{port.parents[1].name}:{port.name}",
        "kind": {"InfiniBand": "infiniband", "Ethernet": "roce"}.get(layer, "rdma"),
        "up": "ACTIVE" in read(port / "state"),
        "gbit_s": float(rate[0]) or None if rate else None,
    }


def links(classes: Path = Path("/sys/class")) -> list[dict[str, Any]]:
    """Network ports: `name`, `kind`, whether `up`, and `gbit_s` where the port knows it."""
    found = [rdma_link(port) for port in sorted(classes.glob("infiniband/*/ports/*"), key=natural)]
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
