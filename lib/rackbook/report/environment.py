"""A result's environment, put into words and small tables."""

from collections import Counter, defaultdict
from typing import Any

from rackbook.prose import count, listing


def hardware(environment: dict[str, Any]) -> str:
    """The device that was measured, so that CPU results are never mistaken for GPU results."""
    nodes = environment.get("nodes", [])
    match environment.get("device"):
        case "cuda":
            return listing(sorted({gpu["name"] for node in nodes for gpu in node["gpus"]}), 3)
        case "cpu":
            return "CPU, not GPU"
        case _:
            return ""


def backend(environment: dict[str, Any]) -> str:
    """What carried torch.distributed's messages."""
    return "Gloo on CPU" if environment["device"] == "cpu" else f"NCCL on {hardware(environment)}"


def where(environment: dict[str, Any]) -> str:
    if not (hosts := [node["host"] for node in environment.get("nodes", [])]):
        return str(environment.get("imported", ""))
    place = hosts[0] if len(hosts) == 1 else f"{count(len(hosts), 'node')} ({listing(hosts, 4)})"
    ranks = len(environment.get("ranks", []))
    parts = [f"{count(ranks, 'rank')} on {place}" if ranks else place, hardware(environment)]
    if job := environment.get("slurm_job"):
        parts.append(f"Slurm job {job}")
    return " · ".join(filter(None, parts))


def node_rows(environment: dict[str, Any]) -> list[list[str]]:
    """One row for each kind of node: hosts, CPU, GPUs and links."""
    kinds = defaultdict(list)
    for node in environment.get("nodes", []):
        gpus = _tally([gpu["name"] for gpu in node["gpus"]])
        links = [f"NVLink {rate:g} Gbit/s per GPU" for rate in node["nvlink_gbit_s"] if rate]
        links += map(_link, node["links"])
        kinds[f"{node['cpu']}, {count(node['cores'], 'core')}", gpus, _tally(links)].append(
            node["host"]
        )
    return [[listing(hosts, 8), *kind] for kind, hosts in kinds.items()]


def rank_rows(environment: dict[str, Any]) -> list[list[Any]]:
    return [
        [rank["rank"], rank["host"], rank["cpus"], (rank["gpu"] or {}).get("index", "none")]
        for rank in environment.get("ranks", [])
    ]


def _link(link: dict[str, Any]) -> str:
    rate = f"{link['gbit_s']:g} Gbit/s" if link["gbit_s"] else "(rate unknown)"
    return f"{link['kind']} {rate if link['up'] else '(down)'}"


def _tally(items: list[str]) -> str:
    return ", ".join(f"{number} × {item}" for item, number in Counter(items).items()) or "none"
