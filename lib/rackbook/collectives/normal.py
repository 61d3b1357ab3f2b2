"""Is this number normal? A curve against its links, and against published figures."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from rackbook.collectives.curves import Curve
from rackbook.inputs.units import format_number, format_size
from rackbook.record.findings import Finding, Level

_GIB = 1 << 30
_RING = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_FLOATS = ("half", "bfloat16", "float", "double")
_LOW_SHARE_OF_LINK = 0.6
_BROKEN_SHARE_OF_LINK = 0.25
_BROKEN_SHARE_OF_MARK = 0.7
_LOW_SHARE_OF_MEASURED = 0.9


class Published(NamedTuple):
    """all_reduce's bus bandwidth. A pass mark is not a typical value, so the two are kept apart."""

    gpu: str  # a pattern for the device's name
    ranks: int
    nodes: int
    busbw_gb_s: float
    bytes: int
    pass_mark: bool
    system: str
    source: str


_AZURE = "Azure/azurehpc-health-checks, conf/nd96*.conf"
_ROCM = "ROCm/system-acceptance-docs, docs/common/rccl-benchmarking.md"
_STAS = "stas00/ml-engineering, network/README.md"
_AWS = "aws-samples/awsome-distributed-training, micro-benchmarks/nccl-tests/README.md"
_H100 = r"H100(?!.*(PCIe|NVL))"
PUBLISHED = [
    Published(r"A100-SXM", 8, 1, 228, 16 * _GIB, True, "8 × A100", _AZURE),
    Published(_H100, 8, 1, 460, 16 * _GIB, True, "8 × H100", _AZURE),
    Published(r"H200(?!.*NVL)", 8, 1, 431, 16 * _GIB, True, "8 × H200", _AZURE),
    Published(r"MI300X", 8, 1, 314, 16 * _GIB, True, "8 × MI300X", _AZURE),
    Published(r"MI300X", 8, 1, 304, 8 * _GIB, True, "8 × MI300X", _ROCM),
    Published(r"MI355X", 8, 1, 350, 8 * _GIB, True, "8 × MI355X", _ROCM),
    Published(r"H200(?!.*NVL)", 8, 1, 473, 8 * _GIB, False, "8 × H200 (366 without NVLS)", _STAS),
    Published(r"B200", 8, 1, 838, 8 * _GIB, False, "8 × B200 (682 without NVLS)", _STAS),
    Published(_H100, 16, 2, 487, 16 * _GIB, False, "2 × 8 H100 on 3,200 Gbit/s of EFA", _AWS),
    Published(r"GB200", 72, 18, 839, 4 * _GIB, False, "72 × GB200", "coreweave/nccl-tests"),
]


def against_published(curve: Curve, name: str) -> Iterator[Finding]:
    about = curve.about.fillna({"group_size": 0, "nodes": 0})
    # Other reductions and types cannot be done in the switch, and are slower when all is well.
    usual = about["reduction"] == "sum" and about["dtype"] in _FLOATS
    for figure in PUBLISHED if curve.collective == "all_reduce" and usual else ():
        if (
            re.search(rf"\b{figure.gpu}", about["gpu"])
            and about["group_size"] == figure.ranks
            and figure.nodes == about["nodes"]
        ):
            yield _judge(curve, name, figure)


def _judge(curve: Curve, name: str, figure: Published) -> Finding:
    busbw = curve.by_size["busbw_gb_s"]
    size = min(busbw.index, key=lambda size: max(size / figure.bytes, figure.bytes / size))
    share = busbw[size] / figure.busbw_gb_s
    text = (
        f"{name} reaches {format_number(busbw[size])} GB/s at {format_size(size)}: {share:.0%} of "
        f"the {figure.busbw_gb_s} GB/s {'pass mark' if figure.pass_mark else 'measured'} for "
        f"{figure.system} at {format_size(figure.bytes)} ({figure.source})."
    )
    level: Level = "info"
    rising = curve.end.shape in ("rising", "short")
    # The further a sweep stops short of the figure's size, the more of a shortfall that explains.
    is_too_small = (
        (size < figure.bytes * 0.99 and share > 0.97)
        or (size < figure.bytes / 4.1 and rising)
        or (size < figure.bytes / 16.1 and share > 0.8)
    )
    if share >= (1 if figure.pass_mark else _LOW_SHARE_OF_MEASURED):
        verdict = "It passes." if figure.pass_mark else "That is normal."
    elif is_too_small:
        verdict = f"Inconclusive at this size: measure up to {figure.bytes // _GIB}G."
    else:
        broken = figure.pass_mark and share < _BROKEN_SHARE_OF_MARK and size >= _GIB
        level = "problem" if broken else "warning"
        suspects = "the GPUs' links and NCCL's settings" if figure.nodes == 1 else "the network"
        verdict = f"That is low, if yours is the same kind of system. Check {suspects}."
    code = "published" if level == "info" else "below-published"
    return Finding(level, code, f"{text} {verdict}", [curve.series])


def against_link(curve: Curve, name: str) -> Iterator[Finding]:
    """A ring sends all its data over each link. The others do so only with one rank a node."""
    about, end = curve.about.fillna({"group_size": 0, "nodes": -1}), curve.end
    ring = curve.collective in _RING or about["group_size"] == about["nodes"]
    if pd.isna(about["link_gbit_s"]) or not ring:
        return
    share = end.busbw_gb_s * 8 / about["link_gbit_s"]
    text = (
        f"{name} reaches {format_number(end.busbw_gb_s)} GB/s: {share:.0%} of the links' "
        f"{about['link_gbit_s']:,g} Gbit/s."
    )
    if share > 1:
        text += " Tree algorithms, in-switch reduction and faster links inside a node allow that."
    elif share < _LOW_SHARE_OF_LINK and end.shape in ("rising", "short"):
        text += " Inconclusive, as the curve has not levelled off: measure larger sizes."
    elif share < _LOW_SHARE_OF_LINK:
        text += " That is low. Check the transport, and look for a slow node or link."
        text += " If that is not the links' rate, set link_gbit_s."
        # Gloo on a fast network is bound by the CPU, which is no fault of the links.
        broken = share < _BROKEN_SHARE_OF_LINK and about["gpu"] != "CPU"
        yield Finding("problem" if broken else "warning", "below-link-rate", text, [curve.series])
        return
    yield Finding("info", "link-rate", text, [curve.series])
