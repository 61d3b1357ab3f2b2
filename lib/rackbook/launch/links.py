"""The rate of the links between ranks, from what the probe saw."""

import re
import statistics
from typing import Any

_RDMA = ("infiniband", "slingshot", "rdma", "roce")


def has_rdma(environment: dict[str, Any]) -> bool:
    """A port that is down counts: that may be just why NCCL fell back to sockets."""
    links = [link for node in environment["nodes"] for link in node["links"]]
    return any(link["kind"] in _RDMA for link in links)


def ring_gbit_s(environment: dict[str, Any], groups: str) -> float:
    """What one group's ring can carry through its slowest node, or NaN where that is unknown."""
    nodes = environment["nodes"]
    on_gpus = environment["device"] == "cuda"
    ranks = len(environment["ranks"]) // len(nodes)
    if len(nodes) == 1 or groups == "node":
        rates = [_nvlink(node, ranks) for node in nodes] if on_gpus else []
    else:
        rates = [_network(node, ranks, on_gpus) for node in nodes]
        rates = [rate / ranks for rate in rates] if groups == "rail" else rates
    return float(min(rates, default=0) or "nan")


def rail_gbit_s(environment: dict[str, Any]) -> float | None:
    """What one rank can send to another node while the others are silent, if that is known."""
    rates = [_network(node, 1, environment["device"] == "cuda") for node in environment["nodes"]]
    return statistics.median_high(rates) or None


def node_gbit_s(environment: dict[str, Any]) -> float | None:
    """What the ranks of the slowest node can send to other nodes together, if that is known."""
    nodes, on_gpus = environment["nodes"], environment["device"] == "cuda"
    ranks = len(environment["ranks"]) // len(nodes)
    return min(_network(node, ranks, on_gpus) for node in nodes) or None


def _nvlink(node: dict[str, Any], ranks: int) -> float:
    """A ring can use all of a GPU's links only where they all lead to other ranks."""
    bridged = any(re.search("PCIe|NVL|RTX", gpu["name"], re.I) for gpu in node["gpus"])
    every = ranks >= max(len(node["nvlink_gbit_s"]), node["gpus_on_bus"])
    return float(max(node["nvlink_gbit_s"], default=0)) if every and not bridged else 0


def _network(node: dict[str, Any], ranks: int, on_gpus: bool) -> float:
    up = [link for link in node["links"] if link["up"] and link["gbit_s"]]
    # One job uses one kind of network. Beside InfiniBand, RoCE ports are the front end's.
    kind = next((kind for kind in _RDMA if any(link["kind"] == kind for link in up)), None)
    rdma = sorted((link["gbit_s"] for link in up if link["kind"] == kind), reverse=True)
    if on_gpus and rdma:
        # Each GPU has its share of the ports. Those left over are for storage and management.
        gpus = max(len(node["gpus"]), node["gpus_on_bus"]) or ranks  # a job may see only some
        return float(sum(rdma[: ranks * max(1, len(rdma) // gpus)]))
    # Sockets use one port, and with several of different rates we cannot tell which.
    rates = {link["gbit_s"] for link in up if link["kind"] == "ethernet"}
    return float(rates.pop()) if len(rates) == 1 and not rdma else 0
