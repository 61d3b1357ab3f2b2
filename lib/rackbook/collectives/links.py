"""The rate of the links that a ring runs over, from what the probe saw."""

from typing import Any

_RDMA = ("infiniband", "roce", "rdma", "slingshot")


def has_rdma(environment: dict[str, Any]) -> bool:
    """A port that is down counts: that may be just why NCCL fell back to sockets."""
    links = [link for node in environment["nodes"] for link in node["links"]]
    return any(link["kind"] in _RDMA for link in links)


def ring_gbit_s(environment: dict[str, Any], groups: str) -> float:
    """What one group's ring can carry through its slowest node, or NaN where that is unknown."""
    nodes = environment["nodes"]
    on_gpus = environment["device"] == "cuda"
    if len(nodes) == 1 or groups == "node":
        rates = [rate for node in nodes for rate in node["nvlink_gbit_s"]] if on_gpus else []
    else:
        ranks = len(environment["ranks"]) // len(nodes)
        rates = [_network(node, ranks, on_gpus) for node in nodes]
        rates = [rate / ranks for rate in rates] if groups == "rail" else rates
    return float(min(rates, default=0) or "nan")


def _network(node: dict[str, Any], ranks: int, on_gpus: bool) -> float:
    up = [link for link in node["links"] if link["up"] and link["gbit_s"]]
    rdma = sorted((link["gbit_s"] for link in up if link["kind"] in _RDMA), reverse=True)
    if on_gpus and rdma:
        # Each GPU has its share of the ports. Those left over are for storage and management.
        return float(sum(rdma[: ranks * max(1, len(rdma) // (len(node["gpus"]) or ranks))]))
    # Sockets use one port, and with several of different rates we cannot tell which.
    rates = {link["gbit_s"] for link in up if link["kind"] == "ethernet"}
    return float(rates.pop()) if len(rates) == 1 and not rdma else 0
