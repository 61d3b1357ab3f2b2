"""The GPUs that a Slurm job holds.

A step that names no GPUs gets a copy of the job's request. That can be one GPU per node, none, or
more than its nodes have. So every step requests its GPUs explicitly.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from rackbook.launch.slurm.queue import hostnames
from rackbook.record.provenance import output_of

# `gres:gpu:4` up to Slurm 22.05, then `gres/gpu:h100:8` or `cpu=4,gres/gpu=1`. No count means 1.
_REQUEST = re.compile(r"(?:gres[:/])?gpu(?::(?P<kind>(?!\d+$)[\w.-]+))?(?:[:=](?P<count>\d+))?")
_NODES = re.compile(r"^\s+Nodes=(\S+) .*GRES=(.*)", re.M)
_HELD = re.compile(r"(?:^|,)gpu(?::[^:,]+)?:(\d+)\(")


@dataclass(frozen=True)
class Gpus:
    held: dict[str, int]  # by node; `--exclusive` holds GPUs that nobody asked for
    requested: bool = False
    kind: str | None = None  # such as h100, if the request named it

    def per_node(self, hosts: list[str]) -> int:
        """How many GPUs each of these nodes can give to a step."""
        return min(self.held.get(host, 0) for host in hosts)

    def request(self, hosts: list[str]) -> str | None:
        """The value of `--gpus-per-node` for a step on these nodes, if they have GPUs."""
        count = self.per_node(hosts)
        return (f"{self.kind}:{count}" if self.kind else str(count)) if count else None


def of_job(job: str) -> Gpus:
    return parse(output_of("scontrol", "--details", "show", "job", job), job)


def parse(details: str, job: str) -> Gpus:
    """Read `scontrol --details show job`, which also lists the job's array tasks or components."""
    records = re.split(r"^JobId=", details, flags=re.M)
    record = next((record for record in records if record.startswith(f"{job} ")), "")
    requests = [
        (per, request["kind"], int(request["count"] or 1))
        for per, resources in re.findall(r"\bTresPer(\w+)=(\S+)", record)
        for request in map(_REQUEST.fullmatch, resources.split(","))
        if request and request["count"] != "0"
    ]
    # An exclusive job holds every GPU of its nodes, even if it asked for fewer per node.
    asked = sum(count for per, _, count in requests if per == "Node")
    lists = defaultdict(list)
    for nodes, resources in _NODES.findall(record):
        count = sum(map(int, _HELD.findall(resources)))
        lists[min(count, asked) if asked else count].append(nodes)
    held = {host: count for count, nodes in lists.items() for host in hostnames(",".join(nodes))}
    kinds = {kind for _, kind, _ in requests}
    return Gpus(held, bool(requests), kinds.pop() if len(kinds) == 1 else None)
