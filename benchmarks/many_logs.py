"""`rackbook run collectives` on 500 logs from two unrelated clusters, with its report.

Target: 15 CPU seconds. node_pairs reads the same logs for comparison, and a run on one log shows
the fixed cost of the kernel and the plots. Usage: many_logs.py [LOGS [ROUNDS]]
"""

import random
import resource
import subprocess
import sys
import tempfile
from functools import partial
from itertools import combinations, islice
from pathlib import Path
from statistics import median

import rackbook
from measuring import RACKBOOK, interleaved

LOGS = int(sys.argv[1]) if sys.argv[1:] else 500
ROUNDS = int(sys.argv[2]) if sys.argv[2:] else 3
CLUSTERS = {"east": 48.0, "west": 24.0}  # GB/s. The first log of each has half of that.


def write_log(path: Path, hosts: list[str], plateau: float) -> None:
    """Two collectives between two GPUs, at 16 sizes each."""
    lines = []
    for collective, redop, factor in [("all_reduce", "sum", 1), ("all_gather", "none", 0.5)]:
        lines += [f"# Collective test starting: {collective}_perf", "# nThread 1 nGpus 1"]
        lines += [
            f"#  Rank {rank} Group 0 Pid 1 on {host} device 0 [0000:1b:00] NVIDIA H100 80GB HBM3"
            for rank, host in enumerate(hosts)
        ]
        lines.append("#  size  count  type  redop  root" + "  time  algbw  busbw #wrong" * 2)
        for size in (1 << power for power in range(19, 35)):
            time_us = 20 + size * factor / plateau / 1e3 * random.uniform(1, 1.02)
            algbw = size / time_us / 1e3
            half = f"  {time_us:.1f}  {algbw:.2f}  {algbw * factor:.2f}  0"
            lines.append(f"{size}  {size // 4}  float  {redop}  -1{half}{half}")
        lines += ["# Out of bounds values : 0 OK", f"# Avg bus bandwidth : {plateau}"]
    path.write_text("\n".join(lines) + "\n")


def cpu_seconds(notebook: str, logs: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [*RACKBOOK, "run", notebook, "-p", f"logs={logs}", "--out", out]
        status = subprocess.run(command, capture_output=True, check=False).returncode
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert status in (0, 3), command
        if notebook == "collectives" and logs.is_dir():
            findings = rackbook.load(f"{out}/collectives").findings
            slow = {name for it in findings if it.code == "slower-run" for name in it.subjects}
            assert slow == {f"{cluster}-0-1.log" for cluster in CLUSTERS}, slow
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


with tempfile.TemporaryDirectory() as folder:
    random.seed(0)
    for cluster, rate in CLUSTERS.items():
        for a, b in islice(combinations(range(23 + LOGS // 500), 2), LOGS // 2):
            hosts = [f"{cluster}{a}", f"{cluster}{b}"]
            write_log(Path(folder, f"{cluster}-{a}-{b}.log"), hosts, rate / (2 if b == 1 else 1))
    total = len(list(Path(folder).iterdir()))
    contenders = {
        f"collectives, {total} logs": partial(cpu_seconds, "collectives", Path(folder)),
        "collectives, 1 log": partial(cpu_seconds, "collectives", Path(folder, "east-0-2.log")),
        f"node_pairs, {total} logs": partial(cpu_seconds, "node_pairs", Path(folder)),
    }
    for name, seconds in interleaved(contenders, ROUNDS).items():
        print(f"{name}: {median(seconds):.1f} CPU s")
