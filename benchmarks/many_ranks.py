"""Collecting and drawing the samples of 4,096 simulated ranks, with the real notebook.

Target: under 30 s and 1 GB, and a report under 5 MB. The samples are those of the `full` preset
(nine collectives, 1 KiB to 8 GiB, five launches). Only the start of the ranks is replaced: their
sample files are written beforehand, in the real format, with simulated times.
"""

import json
import random
import tempfile
from pathlib import Path

import nbformat

import rackbook
from measuring import RACKBOOK, ROOT, cost
from rackbook.collectives import Sweep

RANKS, PER_NODE, LAUNCHES = 4096, 8, 5

SIMULATE = f"""
import os
from rackbook.launch.cluster import Cluster

def probe(self):
    links = [dict(name=f"mlx5_{{i}}", kind="infiniband", up=True, gbit_s=400) for i in range(8)]
    node = dict(cpu="simulated", cores=96, gpus=[], gpus_on_bus=0, gpu_errors=[], links=links)
    node |= dict(nvlink_gbit_s=[], nccl_conf={{}}, gpus_given=0, address="", port=0)
    node |= dict(versions=dict.fromkeys(["torch", "cuda", "nccl", "driver"]))
    return [dict(node, host=f"simulated{{n}}") for n in range({RANKS // PER_NODE})]

def launch(self, task, progress):
    self._result.environment["ranks"] = [
        dict(rank=r, host=f"simulated{{r // {PER_NODE}}}", cpu="simulated", cpus="0-11", gpu=None)
        for r in range({RANKS})
    ]
    if task.launch == 0:
        os.rename("samples", self._result.folder.samples)

Cluster._probe, Cluster.launch = probe, launch
"""


def write_samples(folder: Path) -> int:
    sweep, draw = Sweep(max_bytes="8G"), random.Random(0)
    cases = [
        {"collective": name, "bytes": size, "in_place": sweep.placements_of(name)[0]}
        for name in sweep.collectives
        for size in sweep.sizes_of(name, RANKS)
        if size
    ]
    folder.mkdir(parents=True)
    for launch in range(LAUNCHES):
        for rank in range(RANKS):
            who = {"launch": launch, "rank": rank, "host": f"simulated{rank // PER_NODE}"}
            with (folder / f"{launch}-{rank}.jsonl").open("w") as samples:
                for case in cases:
                    time_us = (300 + case["bytes"] / 1.5e5) * draw.uniform(1, 1.03)
                    timing = {"time_us": time_us, "host_us": draw.uniform(10, 20)}
                    print(
                        json.dumps(who | case | timing | {"wrong": 0, "ranks": RANKS}), file=samples
                    )
    return len(cases) * LAUNCHES * RANKS


with tempfile.TemporaryDirectory() as folder:
    written = write_samples(Path(folder, "samples", "samples"))
    notebook = nbformat.read(ROOT / "notebooks/collectives.ipynb", as_version=4)
    notebook.cells.insert(1, nbformat.v4.new_code_cell(SIMULATE))
    nbformat.write(notebook, f"{folder}/simulated.ipynb")
    took = cost([*RACKBOOK, "run", "simulated.ipynb", "--preset", "full", "--out", "o"], cwd=folder)
    result = rackbook.load(f"{folder}/o/simulated")
    assert result.tables["summary"]["complete"].all()
    report_mb = result.folder.report.stat().st_size / 1e6
print(f"{written:,} simulated samples: {took.seconds:.1f} s, {took.peak_mb:.0f} MB at the peak")
print(f"report: {report_mb:.2f} MB")
