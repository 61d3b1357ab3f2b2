"""Findings that say why a launch may be noisy, from what each rank observed of its node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rackbook.prose import count, listing
from rackbook.record.findings import Finding

_OTHER_LOAD = 0.25  # of the ranks' CPUs
_SHORTEST_S = 1  # the kernel counts in hundredths of a second


def causes(nodes: Sequence[dict[str, Any]], ranks: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    """`ranks` has each rank's `host`, `cpus` and `gpu`, with what its meter read."""
    by_host = defaultdict(list)
    for rank in ranks:
        by_host[rank["host"]].append(rank)
    tight = [node for node in nodes if len(by_host[node["host"]]) > node["cores"]]
    if tight and not any(rank.get("in_turn") for rank in ranks):
        hosts = [node["host"] for node in tight]
        text = (
            f"{len(by_host[hosts[0]])} ranks share {count(tight[0]['cores'], 'core')} on "
            f"{listing(hosts)}, so they wait for each other. Lower "
            "`ranks_per_node`, or request more CPUs."
        )
        yield Finding("warning", "noise-few-cores", text, hosts)
    loads = {host: _other_load(own) for host, own in by_host.items() if own}
    if hosts := [host for host, load in loads.items() if load >= _OTHER_LOAD]:
        text = (
            f"Other processes used up to {max(loads.values()):.0%} of the ranks' CPUs on "
            f"{listing(hosts)}, which adds noise to the timings. Measure on idle nodes."
        )
        yield Finding("info", "noise-other-load", text, hosts)
    if scaled := {
        r["host"]: r["governor"] for r in ranks if r["governor"] not in ("", "performance")
    }:
        text = (
            f"The CPU frequency of {listing(scaled)} changes with the load (governor "
            f"{listing(sorted(set(scaled.values())))}), which adds noise to short timings. To keep "
            "the frequency constant, run `cpupower frequency-set -g performance`."
        )
        yield Finding("info", "noise-cpu-frequency", text, list(scaled))
    if slowed := [rank for rank in ranks if rank["throttled"]]:
        cards = (
            f"GPU {r['gpu']['index']} of {r['host']} by {listing(r['throttled'])}" for r in slowed
        )
        text = (
            f"GPUs were throttled at the end of a launch: {listing(cards, 4)}. Check "
            "`nvidia-smi -q -d PERFORMANCE`."
        )
        hosts = list(dict.fromkeys(rank["host"] for rank in slowed))
        yield Finding("warning", "noise-gpu-throttled", text, hosts)


def _other_load(ranks: list[dict[str, Any]]) -> float:
    """Ranks with the same CPUs all see the same busy time, and each knows its own part in it."""
    alike = defaultdict(list)
    for rank in ranks:
        alike[rank["cpus"]].append(rank)
    longest = [max(group, key=lambda rank: rank["wall_s"]) for group in alike.values()]
    other = sum(rank["busy_s"] for rank in longest) - sum(rank["own_s"] for rank in ranks)
    if max(rank["wall_s"] for rank in longest) < _SHORTEST_S:
        return 0
    return float(min(1, other / sum(rank["wall_s"] * rank["cores"] for rank in longest)))
