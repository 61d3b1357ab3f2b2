"""The range of bus bandwidth that a healthy system reaches at large sizes."""

from typing import Literal, NamedTuple

from rackbook.collectives.analysis.curves import Curve, Setup
from rackbook.collectives.analysis.references import find_system, is_pcie_card
from rackbook.inputs.nccl_conventions import COLLECTIVES, REDUCING

RINGS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_FLOATS = ("half", "bfloat16", "float", "double")

# The lower end of each range, as a share of its reference. docs/collectives.md gives the sources.
_RING_ON_RDMA = 0.9
_OTHER_ON_NETWORK = 0.8
_RING_ON_NVLINK = 0.7
_GLOO = 0.7
_OF_SAME_RESULT = 0.9
_OF_RING_RESULT = 0.85
_POINT_TO_POINT_OF_RING_RESULT = 0.7

_RDMA_GBIT_S = 100  # slower links usually carry TCP
_FASTEST_TREE = 2  # times the link rate, on two nodes or with reduction in the switches


class Expectation(NamedTuple):
    kind: Literal["published", "link"]
    low_gb_s: float
    high_gb_s: float
    reference_gb_s: float
    basis: str  # describes the reference, and follows "79% of"
    caveat: str = ""  # why a healthy system may stay below the range, if it may
    nics: int = 0  # that the reference adds up, if known
    limit_gb_s: float = float("inf")  # no algorithm can exceed this


def expectation_of(curve: Curve) -> Expectation | None:
    """The range for the curve's own hardware, if that is known."""
    setup = curve.setup
    if setup.collective not in COLLECTIVES or curve.has_one_rank:
        return None
    if curve.on_cpu:
        return _on_cpus(setup)
    if not setup.group_size:
        return None
    if _domains(setup) == 1:
        return _published(setup) or _on_nvlink(setup)
    return _on_known_network(setup) if setup.link_gbit_s else None


def usual_expectations(curve: Curve) -> list[Expectation]:
    """A range for each usual network of the curve's GPU model that could give its result."""
    setup, system = curve.setup, find_system(curve.setup.gpu)
    if not (system and setup.group_size and _domains(setup) > 1):
        return []
    if setup.collective not in COLLECTIVES:
        return []
    per_node = _ranks_per_node(setup)
    used = dict.fromkeys((min(nics, per_node), gbit_s) for nics, gbit_s in system.networks)
    options = [_on_network(setup, n * gbit_s, f"{n} × {gbit_s} Gbit/s", n) for n, gbit_s in used]
    if system.spans_nodes and not setup.nvlink_domains and (inside := _published(setup)):
        options.insert(0, inside)
    possible = [option for option in options if curve.end.busbw_gb_s <= 1.05 * option.high_gb_s]
    return possible or options[:1]


def may_hide_slow_network(setup: Setup) -> bool:
    """Between two nodes, a tree sends half as much data over the network as a ring does."""
    is_two_nodes = _domains(setup) == 2 and setup.group_size > 2 and setup.gpu != "CPU"
    return is_two_nodes and setup.collective == "all_reduce" and setup.algorithm != "ring"


def _domains(setup: Setup) -> int:
    return setup.nvlink_domains or setup.nodes


def _ranks_per_node(setup: Setup) -> int:
    """Of one group."""
    return max(1, min(setup.group_size // _domains(setup), setup.ranks // setup.nodes))


def _call_caveat(setup: Setup) -> str:
    """Why this call may be slow on any link."""
    if setup.algorithm not in ("", "ring") and setup.collective in RINGS:
        return f"NCCL_ALGO was set to {setup.algorithm}"
    if setup.collective in REDUCING and (setup.reduction != "sum" or setup.dtype not in _FLOATS):
        return "only sums of floating-point values are known to reach it"
    if setup.collective in ("sendrecv", "gather", "scatter"):
        return "NCCL uses only a few channels between two GPUs"
    return ""


def _published(setup: Setup) -> Expectation | None:
    if not (system := find_system(setup.gpu)):
        return None
    caveat, best = _call_caveat(setup), system.best
    is_default = setup.collective == "all_reduce" and not caveat and not setup.algorithm
    if best and best.ranks == setup.group_size and is_default:
        result, high = best, best.typical_gb_s or best.busbw_gb_s
        low = best.busbw_gb_s * (1 if best.typical_gb_s else _OF_SAME_RESULT)
        kind = "pass mark" if best.typical_gb_s else "result"
    elif system.ring:
        result, high, kind = system.ring, system.ring.busbw_gb_s, "ring result"
        share = _OF_RING_RESULT if setup.collective in RINGS else _POINT_TO_POINT_OF_RING_RESULT
        low = share * result.busbw_gb_s
        if setup.group_size < (4 if system.has_switch else result.ranks):
            caveat = "so few GPUs may use only some of their links"
    else:
        return None
    basis = f"the {result.busbw_gb_s} GB/s {kind} for {result.ranks} × {system.name}"
    basis, limit = f"{basis} ({result.source})", _FASTEST_TREE * high
    return Expectation("published", low, high, result.busbw_gb_s, basis, caveat, limit_gb_s=limit)


def _on_nvlink(setup: Setup) -> Expectation | None:
    if not (rate := setup.link_gbit_s / 8):
        return None
    caveat = _call_caveat(setup)
    if not setup.link_detected and is_pcie_card(setup.gpu):
        caveat = "the given rate may be that of the network, which one node does not use"
    low, limit = _RING_ON_NVLINK * rate, _FASTEST_TREE * rate
    return Expectation("link", low, rate, rate, _link_name(setup), caveat, limit_gb_s=limit)


def _on_cpus(setup: Setup) -> Expectation | None:
    # A port's rate says little about Gloo, which the CPU often limits. A given rate is a target.
    if setup.link_detected or not (rate := setup.link_gbit_s / 8):
        return None
    caveat = "" if setup.collective == "all_reduce" else "Gloo fills a link only with all_reduce"
    low, limit = _GLOO * rate, _FASTEST_TREE * rate
    return Expectation("link", low, rate, rate, _link_name(setup), caveat, limit_gb_s=limit)


def _link_name(setup: Setup) -> str:
    origin = "detected" if setup.link_detected else "given"
    return f"the {origin} link rate of {setup.link_gbit_s:,g} Gbit/s"


def _on_known_network(setup: Setup) -> Expectation:
    gbit_s, nics, name = setup.link_gbit_s, setup.nics, _link_name(setup)
    if not setup.link_detected and (system := find_system(setup.gpu)):
        fitting = [each for count, each in system.networks if count * each == gbit_s]
        nics = round(gbit_s / fitting[0]) if len(fitting) == 1 else 0
        # A job that uses only some GPUs of a node can fill only the NICs of those GPUs.
        per_node, each = _ranks_per_node(setup), min(fitting, default=system.gbit_s_per_gpu)
        if per_node * each < gbit_s:
            name = f"the {per_node} × {each} Gbit/s that these GPUs can use of {name}"
            limit = _on_network(setup, gbit_s, name, nics).limit_gb_s
            return _on_network(setup, per_node * each, name, per_node)._replace(limit_gb_s=limit)
    name += f" ({nics} × {gbit_s / nics:,g} Gbit/s)" if nics > 1 else ""
    return _on_network(setup, gbit_s, name, nics)


def _on_network(setup: Setup, gbit_s: float, name: str, nics: int) -> Expectation:
    rate, per_node, ranks = gbit_s / 8, _ranks_per_node(setup), setup.group_size
    system, domains = find_system(setup.gpu), _domains(setup)
    caveat, remote = _call_caveat(setup), ranks - ranks // domains
    if per_node > 1 and is_pcie_card(setup.gpu):
        caveat = "PCIe between the GPUs of a node may be slower than the network"
    # A rack that is joined by NVLink can use the NICs of all its nodes.
    nodes_per_domain = max(1, ranks // domains // per_node)
    if setup.collective in RINGS:
        is_rdma = gbit_s >= _RDMA_GBIT_S and setup.collective not in ("broadcast", "reduce")
        low = rate * (_RING_ON_RDMA if is_rdma else _OTHER_ON_NETWORK)
        high = limit = rate * nodes_per_domain
        if setup.collective == "all_reduce":
            limit *= _FASTEST_TREE
            # A tree first reduces inside each node, so less data crosses the network.
            high *= 1 if setup.algorithm == "ring" else (ranks - 1) / max(1, remote)
        if system and system.ring:
            low = min(low, system.ring.busbw_gb_s)
        if system and system.best and system.best.typical_gb_s and nodes_per_domain == 1:
            high = min(high, max(rate, 1.02 * system.best.typical_gb_s))
        return Expectation("link", low, high, rate, name, caveat, nics, limit)
    # Each GPU sends its own data, so the bus bandwidth is that of one GPU's share of the NICs.
    own = rate / per_node
    high = own * (ranks - 1) / max(1, remote)
    if remote < 8:
        caveat = caveat or "NCCL uses only a few channels between two GPUs"
    basis = name if per_node == 1 else f"one GPU's share of {name}"
    limit = _FASTEST_TREE * rate * nodes_per_domain
    return Expectation("link", _OTHER_ON_NETWORK * own, high, own, basis, caveat, 0, limit)
