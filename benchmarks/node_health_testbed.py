"""A real fault on 4 nodes of the Slurm test bed: one node is stopped for half of the time.

Target: that node is reported and no other, and healthy runs accuse nobody in 10 of 10 runs.
Usage, as root, with the test bed up: node_health_testbed.py PATH/slurm-testbed [HEALTHY_RUNS]
"""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress

import psutil

import rackbook
from measuring import RACKBOOK

testbed, healthy_runs = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 10


def stop_half_of_the_time(
    job: subprocess.Popen[bytes], marks: dict[str, str], period: float
) -> None:
    """Stop and continue the Python processes that have `marks` in their environment."""
    ranks, searched = [], 0.0
    while job.poll() is None:
        if time.monotonic() - searched > 0.5:
            everyone = psutil.process_iter(["environ", "cmdline"])
            ours = [p for p in everyone if marks.items() <= (p.info["environ"] or {}).items()]
            ranks = [p for p in ours if "boot.py" in " ".join(p.info["cmdline"] or [])]
            searched = time.monotonic()
        for action in (psutil.Process.suspend, psutil.Process.resume):
            for rank in ranks:
                with suppress(psutil.Error):
                    action(rank)
            time.sleep(period / 2)


def outcome(period: float = 0) -> str:
    marks = {"BENCHMARK_MARK": uuid.uuid4().hex}
    with tempfile.TemporaryDirectory() as out:
        run = [*RACKBOOK, "run", "node_health", "--slurm", "--nodes", "4", "--wait", "--out", out]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([testbed, "run", *run], env=os.environ | marks, **quiet) as job:
            if period:
                stop_half_of_the_time(job, marks | {"SLURMD_NODENAME": "node3"}, period)
        result = rackbook.load(f"{out}/node_health")
        if result.status != "passed":
            return f"{result.status}: {result.error}"
        rows = result.tables["devices"].itertuples()
        devices = [
            f"{it.host} {it.verdict} {it.gemm_ratio:.2f}/{it.memory_ratio:.2f}" for it in rows
        ]
        return ", ".join(devices) + (", retested" if "samples_2" in result.tables else "")


print("verdict, and the ratios of matrix multiplication and memory bandwidth")
for seconds in (0.02, 0.2, 2):
    print(f"node3 stopped every {seconds} s:", outcome(seconds), flush=True)
for _ in range(healthy_runs):
    print("healthy:", outcome(), flush=True)
