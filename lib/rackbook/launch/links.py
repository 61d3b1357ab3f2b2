"""The rate of the links between ranks, from what the probe saw."""

import re
import statistics
from collections.abc import Collection
from typing import Any

_RDMA = ("infiniband", "slingshot", "rdma", "roce")


def has_rdma(environment: dict[str, Any]) -> bool:
    """A port that is down counts: that may be just why NCCL fell back to sockets."""
    links = [link for node in environment["nodes"] for link in node["links"]]
    return any(link["kind"] in _RDMA for link in links)


def nvlink_domains(environment: dict[str, Any], groups: str) -> int:
    """The number of nodes that a group spans. Nodes that NCCL joins by NVLink count as one."""
    nodes = environment["nodes"]
    if groups == "node":
        return 1
    is_off = environment.get("variables", {}).get("NCCL_MNNVL_ENABLE") == "0"
    if is_off or environment["device"] != "cuda":
        return len(nodes)
    return len({node.get("nvlink_domain") or at for at, node in enumerate(nodes)})


def ring_gbit_s(environment: dict[str, Any], groups: str) -> float:
    """What one group's ring can carry through its slowest node, or NaN where that is unknown."""
    nodes = environment["nodes"]
    ranks = len(environment["ranks"]) // len(nodes)
    if nvlink_domains(environment, groups) > 1:
        rate = sum(_slowest_ports(environment)) / (ranks if groups == "rail" else 1)
    else:
        rate = min(_nvlink(node, ranks) for node in nodes) * (environment["device"] == "cuda")
    return float(rate or "nan")


def ring_nics(environment: dict[str, Any], groups: str) -> int | None:
    """The number of NICs that `ring_gbit_s` adds up, if it is the rate of whole NICs."""
    is_whole = groups == "all" and nvlink_domains(environment, groups) > 1
    return len(_slowest_ports(environment)) or None if is_whole else None


def rail_gbit_s(environment: dict[str, Any]) -> float | None:
    """What one rank can send to another node while the others are silent, if that is known."""
    on_gpus = environment["device"] == "cuda"
    return statistics.median_high(sum(_ports(n, 1, on_gpus)) for n in environment["nodes"]) or None


def _slowest_ports(environment: dict[str, Any]) -> list[float]:
    nodes, on_gpus = environment["nodes"], environment["device"] == "cuda"
    ranks = len(environment["ranks"]) // len(nodes)
    return min((_ports(node, ranks, on_gpus) for node in nodes), key=sum)


def node_gbit_s(environment: dict[str, Any]) -> float | None:
    """What the ranks of the slowest node can send to other nodes together, if that is known."""
    return sum(_slowest_ports(environment)) or None


def _nvlink(node: dict[str, Any], ranks: int) -> float:
    """A ring can use all of a GPU's links only where they all lead to other ranks."""
    bridged = any(re.search("PCIe|NVL|RTX", gpu["name"], re.I) for gpu in node["gpus"])
    every = ranks >= max(len(node["nvlink_gbit_s"]), node["gpus_on_bus"])
    return float(max(node["nvlink_gbit_s"], default=0)) if every and not bridged else 0


def _ports(node: dict[str, Any], ranks: int, on_gpus: bool) -> list[float]:
    """The rates of the ports that this many ranks use. Empty if that is unknown."""
    up = [link for link in node["links"] if link["up"] and link["gbit_s"]]
    gpus = max(len(node["gpus"]), node["gpus_on_bus"]) or ranks  # a job may see only some
    if rdma := rdma_ports([(link["kind"], link["gbit_s"]) for link in up], gpus, ranks):
        return rdma if on_gpus else []
    # Sockets use one port, and with several of different rates we cannot tell which.
    rates = {link["gbit_s"] for link in up if link["kind"] == "ethernet"}
    return list(rates) if len(rates) == 1 else []


def rdma_ports(ports: Collection[tuple[str, float]], gpus: int, ranks: int) -> list[float]:
    """The rates of the RDMA ports that `ranks` GPUs use, from each port's kind and rate."""
    # One job uses one kind of network. Beside InfiniBand, RoCE ports are the front end's.
    used = next((kind for kind in _RDMA if any(own == kind for own, _ in ports)), None)
    rates = sorted((rate for kind, rate in ports if kind == used), reverse=True)
    # Each GPU has its share of the ports. Those left over are for storage and management.
    return rates[: ranks * max(1, len(rates) // gpus)]
