"""Published results of collectives, with their sources. None was measured by rackbook."""

import re
from typing import NamedTuple

_AZURE_CHECKS = "Azure/azurehpc-health-checks"
_AZURE_GUIDE = "Azure/AI-benchmarking-guide"
_ROCM = "ROCm/system-acceptance-docs"
_STAS = "stas00/ml-engineering"


class Published(NamedTuple):
    """A bus bandwidth of all_reduce at 4 to 16 GiB."""

    ranks: int
    busbw_gb_s: float
    source: str
    typical_gb_s: float | None = None  # set if `busbw_gb_s` is a pass mark and not a result


class System(NamedTuple):
    """A GPU model whose GPUs are joined by NVLink or Infinity Fabric."""

    name: str
    pattern: str  # a regular expression for the device name
    ring: Published | None  # without reduction in the switch
    best: Published | None  # with NCCL's default settings
    networks: tuple[tuple[int, int], ...]  # the usual NICs per node and their Gbit/s, fastest first
    gbit_s_per_gpu: int = 400  # the most that one GPU can send to NICs, which PCIe limits
    gpus_per_node: int = 8
    has_switch: bool = True  # without one, the bandwidth grows with the number of GPUs
    has_nvls: bool = False  # whether the switch can reduce
    spans_nodes: bool = False  # whether NVLink can join several nodes


_NDR = ((8, 400), (4, 400), (8, 200), (2, 400), (1, 400))
_SYSTEMS = [
    System(
        "A100",
        r"A100-SXM\d?",
        ring=Published(8, 235, "microsoft/superbench-results"),
        best=Published(8, 228, _AZURE_CHECKS, 235),
        networks=((8, 200), (4, 200), (4, 100), (1, 200)),
        gbit_s_per_gpu=200,
    ),
    System(
        "H100",
        r"H100(?!.*(PCIe|NVL))",
        ring=Published(8, 369, "NVIDIA/nccl-tests, issue 309"),
        best=Published(8, 460, _AZURE_CHECKS, 479),
        networks=_NDR,
        has_nvls=True,
    ),
    System(
        "H200",
        r"H200(?!.*NVL)",
        ring=Published(8, 367, _STAS),
        best=Published(8, 431, _AZURE_CHECKS, 480),
        networks=_NDR,
        has_nvls=True,
    ),
    System(
        "B200",
        r"B200",
        ring=Published(8, 682, _STAS),
        best=Published(8, 838, _STAS),
        networks=_NDR,
        has_nvls=True,
    ),
    System(
        "GH200",
        r"GH200",
        ring=None,
        best=None,
        networks=((4, 200), (1, 400), (1, 200)),
        gbit_s_per_gpu=1600,
        gpus_per_node=4,
    ),
    System(
        "GB200",
        r"GB200",
        ring=Published(4, 680, _AZURE_GUIDE),
        best=Published(72, 839, "coreweave/nccl-tests"),
        networks=((4, 400), (2, 400)),
        gbit_s_per_gpu=1600,
        gpus_per_node=4,
        has_nvls=True,
        spans_nodes=True,
    ),
    System(
        "GB300",
        r"GB300",
        ring=None,
        best=Published(72, 800, "Azure/ai-infrastructure-on-azure", 937),
        networks=((4, 800), (4, 400)),
        gbit_s_per_gpu=1600,
        gpus_per_node=4,
        has_nvls=True,
        spans_nodes=True,
    ),
    System(
        "MI300X",
        r"MI300X",
        ring=Published(8, 313, _STAS),
        best=Published(8, 304, _ROCM, 313),
        networks=_NDR,
        has_switch=False,
    ),
    System(
        "MI355X",
        r"MI355X",
        ring=None,
        best=Published(8, 350, _ROCM, 350),
        networks=_NDR,
        has_switch=False,
    ),
]


def find_system(gpu: str) -> System | None:
    """The system with this device name. A part of a GPU (MIG) has no links."""
    found = [system for system in _SYSTEMS if re.search(rf"\b{system.pattern}(?!\d)", gpu)]
    return found[0] if len(found) == 1 and "MIG" not in gpu else None


def is_pcie_card(gpu: str) -> bool:
    """Whether the GPUs of a node may have only PCIe between them."""
    return bool(
        re.search(r"PCIe|NVL|RTX|GeForce|Quadro|\b(L\d0?S?|A[1-4]\d?G?|T4|K80)\b", gpu, re.I)
    )
