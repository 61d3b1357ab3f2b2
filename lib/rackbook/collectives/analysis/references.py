"""Comparing a curve with the link rate and with published results."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import pandas as pd

from rackbook.collectives.analysis.curves import Curve

_GIB = 1 << 30
_RING = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_FLOATS = ("half", "bfloat16", "float", "double")
_LOW_SHARE_OF_LINK = 0.6
_FAULTY_SHARE_OF_LINK = 0.25
_FAULTY_SHARE_OF_MARK = 0.7
_LOW_SHARE_OF_MEASURED = 0.9

Verdict = Literal["normal", "inconclusive", "low", "faulty"]


class Comparison(NamedTuple):
    verdict: Verdict
    busbw_gb_s: float
    share: float  # of the reference
    bytes: int  # the largest size that `busbw_gb_s` is taken from


class Published(NamedTuple):
    """A published bus bandwidth of all_reduce: either a pass mark or a measured result."""

    gpu: str  # a regular expression for the device name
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


def compare_with_published(curve: Curve) -> Iterator[tuple[Published, Comparison]]:
    """Compare a curve with each result for the same GPU model, ranks and nodes."""
    setup = curve.setup.fillna({"group_size": 0, "nodes": 0})
    # The switch cannot compute other reductions and types, so they are slower on healthy systems.
    is_float_sum = setup["reduction"] == "sum" and setup["dtype"] in _FLOATS
    for published in PUBLISHED if curve.collective == "all_reduce" and is_float_sum else ():
        same_layout = (setup["group_size"], setup["nodes"]) == (published.ranks, published.nodes)
        if same_layout and re.search(rf"\b{published.gpu}", setup["gpu"]):
            yield published, _compare(curve, published)


def _compare(curve: Curve, published: Published) -> Comparison:
    busbw = curve.by_size["busbw_gb_s"]
    size = min(busbw.index, key=lambda size: max(size / published.bytes, published.bytes / size))
    share = busbw[size] / published.busbw_gb_s
    # The further a sweep stops below the published size, the larger the shortfall that it explains.
    is_too_small = (
        (size < published.bytes * 0.99 and share > 0.97)
        or (size < published.bytes / 4.1 and curve.end.trend in ("rising", "unknown"))
        or (size < published.bytes / 16.1 and share > 0.8)
    )
    verdict: Verdict = "low"
    if share >= (1 if published.pass_mark else _LOW_SHARE_OF_MEASURED):
        verdict = "normal"
    elif is_too_small:
        verdict = "inconclusive"
    elif published.pass_mark and share < _FAULTY_SHARE_OF_MARK and size >= _GIB:
        verdict = "faulty"
    return Comparison(verdict, busbw[size], share, size)


def compare_with_link(curve: Curve) -> Comparison | None:
    """Compare a curve with the link rate, if the rate is known and limits the collective."""
    setup, end = curve.setup.fillna({"group_size": 0, "nodes": -1}), curve.end
    # A ring sends all of its data over each link. Others do so only with one rank per node.
    is_ring = curve.collective in _RING or setup["group_size"] == setup["nodes"]
    if pd.isna(setup["link_gbit_s"]) or not is_ring:
        return None
    share = end.busbw_gb_s * 8 / setup["link_gbit_s"]
    verdict: Verdict = "low"
    if not share < _LOW_SHARE_OF_LINK:
        verdict = "normal"
    elif end.trend in ("rising", "unknown"):
        verdict = "inconclusive"
    elif share < _FAULTY_SHARE_OF_LINK and not curve.on_cpu:  # the CPU can limit Gloo
        verdict = "faulty"
    return Comparison(verdict, end.busbw_gb_s, share, end.sizes[-1])
