"""Findings from the probe: GPUs that do not respond, and nodes that differ from the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rackbook.launch import torch_builds
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level

Node = dict[str, Any]


def silent_gpus(nodes: list[Node], asked: int) -> Iterator[Finding]:
    """Nodes with fewer working GPUs than they have, were asked for, or their peers have."""
    most = max(len(node["gpus"]) for node in nodes)
    short = defaultdict(list)
    for node in nodes:
        working = len(node["gpus"])
        # A job may be given only some of a node's cards, so the bus counts only against none.
        own = max(working + len(node["gpu_errors"]), node["gpus_given"] if working else 0)
        expected = max(asked, most, own) or node["gpus_on_bus"]
        if working < expected:
            short[working, expected, _cause(node)].append(node["host"])
    for (working, expected, cause), hosts in short.items():
        remedy = "To measure CPUs instead, set `-p device=cpu`."
        if len(hosts) < len(nodes):
            remedy = f"To run without these nodes, add `{exclude(hosts)}`."
        text = f"On {listing(hosts)}, {working} of {count(expected, 'GPU')} respond."
        yield Finding("problem", "gpu-missing", f"{text} {cause} {remedy}", hosts)


def _cause(node: Node) -> str:
    """Why a node's GPUs may not respond, and what to do about it."""
    versions, vendor = node["versions"], node.get("gpu_vendor", "nvidia")
    wrong_torch = torch_builds.mismatch(
        versions["torch"], versions["cuda"], vendor, versions["driver"]
    )
    if wrong_torch and not node["gpus"]:
        return wrong_torch
    errors = "".join(f"{error.rstrip('.')}. " for error in node["gpu_errors"][:2])
    return f"{errors}Check `{vendor}-smi` and the driver there, and that the job was given GPUs."


def weak_nvlinks(nodes: list[Node]) -> Iterator[Finding]:
    """GPUs with fewer NVLinks than their neighbours. One with none may simply be unbridged."""
    for node in nodes:
        rates = node["nvlink_gbit_s"]
        if len(set(rates)) > 1 and (all(rates) or len(rates) >= 8):
            weak = [f"GPU {at} has {it:g} Gbit/s" for at, it in enumerate(rates) if it < max(rates)]
            yield Finding(
                "problem",
                "nvlink-down",
                f"NVLinks are down on {node['host']}: {listing(weak)}, and the other GPUs have "
                f"{max(rates):g} Gbit/s. Check `nvidia-smi nvlink --status` there.",
                [node["host"]],
            )


def exclude(hosts: list[str]) -> str:
    return f"--sbatch=--exclude={','.join(hosts) if len(hosts) <= 16 else 'THOSE_NODES'}"


def _ports(node: Node, *, rdma: bool) -> str:
    # Names differ between nodes that are alike, so ports are compared by kind and rate.
    ports = Counter(
        f"{link['kind']}" + (f" at {link['gbit_s']:g} Gbit/s" if link["gbit_s"] else "")
        for link in node["links"]
        if link["up"] and (link["kind"] != "ethernet") == rdma
    )
    return ", ".join(f"{n} × {port}" for port, n in sorted(ports.items())) or "none"


def _set_of(values: list[Any]) -> str:
    return ", ".join(map(str, sorted(set(values)))) or "none"


_TRAITS: dict[str, tuple[Level, Callable[[Node], object]]] = {
    "active RDMA ports": ("problem", lambda node: _ports(node, rdma=True)),
    "active Ethernet ports": ("problem", lambda node: _ports(node, rdma=False)),
    "NVLink rate in Gbit/s": ("problem", lambda node: max(node["nvlink_gbit_s"], default="none")),
    "GPU model": ("problem", lambda node: _set_of([gpu["name"] for gpu in node["gpus"]])),
    "driver": ("problem", lambda node: node["versions"]["driver"]),
    "NCCL version": ("problem", lambda node: node["versions"]["nccl"]),
    "torch version": ("problem", lambda node: node["versions"]["torch"]),
    "nccl.conf": ("warning", lambda node: node["nccl_conf"] or "none"),
    "CPU model": ("warning", lambda node: node["cpu"]),
}


def differences(nodes: list[Node], traits: Iterable[str] = _TRAITS) -> Iterator[Finding]:
    """Nodes that differ from the majority. A node needs only the fields that `traits` read."""
    on_rdma = any(_ports(node, rdma=True) != "none" for node in nodes)
    for trait in traits:
        level, value_of = _TRAITS[trait]
        groups = defaultdict(list)
        for node in nodes:
            groups[str(value_of(node))].append(node)
        (usual, most), *others = sorted(groups.items(), key=lambda group: -len(group[1]))
        if on_rdma and "Ethernet" in trait:
            level = "warning"  # it carries no collectives there
        for value, odd in others:
            hosts, rest = ([node["host"] for node in group] for group in (odd, most))
            text = (
                f"Nodes differ in their {trait}: {value} on {listing(hosts)}, compared with "
                f"{usual} on {listing(rest, 3)}."
            )
            if "ports" in trait and (ports := _odd_ports(odd[0], most[0])):
                text += f" On {hosts[0]}, {listing(ports)}."
            if len(odd) == len(most):
                text += " Neither group is the majority, so check both."
                yield Finding(level, "node-differs", text, hosts + rest)
            else:
                text += f" Fix the difference, or exclude the nodes with `{exclude(hosts)}`."
                yield Finding(level, "node-differs", text, hosts)


def _odd_ports(node: Node, usual: Node) -> list[str]:
    def state(link: dict[str, Any] | None) -> str:
        if link is None or not link["up"]:
            return "down" if link else "missing"
        return f"at {link['gbit_s']:g} Gbit/s" if link["gbit_s"] else "up"

    own = {link["name"]: link for link in node["links"]}
    return [
        f"{link['name']} is {state(own.get(link['name']))}"
        for link in usual["links"]
        if link["up"] and own.get(link["name"]) != link
    ]
