"""Real faults on 4, 5 and 8 nodes of the Slurm test bed, whose links are capped at 200 Mbit/s.

Target: each fault is reported and nothing else, and equal caps give no problem in 10 of 10 runs.
Usage, as root, with the test bed down: node_pairs_testbed.py PATH/slurm-testbed [NODES]...
"""

import subprocess
import sys
import tempfile

import rackbook
from measuring import RACKBOOK

testbed = sys.argv[1]


def admin(*words: str) -> str:
    return subprocess.run([testbed, *words], check=True, capture_output=True, text=True).stdout


def problems(nodes: int, halved: tuple[str, ...] = ()) -> list[str]:
    for node in (f"node{number}" for number in range(1, nodes + 1)):
        admin("limit", node, "100mbit" if node in halved else "200mbit")
    with tempfile.TemporaryDirectory() as out:
        run = [*RACKBOOK, "run", "node_pairs", "--slurm", "--nodes", str(nodes), "--wait"]
        subprocess.run([testbed, "run", *run, "--out", out, "-ptimeout=15"], capture_output=True)
        result = rackbook.load(f"{out}/node_pairs")
    if result.status != "passed":
        return [f"{result.status}: {result.error}"]
    return [f"{f.code} {','.join(f.subjects)}" for f in result.findings if f.level == "problem"]


for nodes in list(map(int, sys.argv[2:])) or [4, 5, 8]:
    try:
        admin("up", str(nodes))
        print(f"{nodes} nodes, node3 halved:", problems(nodes, ("node3",)), flush=True)
        print("  node1 and node3 halved:", problems(nodes, ("node1", "node3")), flush=True)
        alarms = [found for _ in range(10) if (found := problems(nodes))]
        print(f"  equal caps: a problem in {len(alarms)} runs of 10", *alarms, flush=True)
        address = admin("run", "getent", "hosts", "node4").split()[0]
        admin("on", "node3", "ip", "route", "add", "blackhole", address)
        print("  node3 cut off from node4:", problems(nodes), flush=True)
    finally:
        admin("down")
