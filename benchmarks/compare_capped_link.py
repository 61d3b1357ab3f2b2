"""An all_reduce on two nodes of the Slurm test bed, before and after a link is capped 20% lower.

Target: the change is found, and a repeat without it is not called one.
Usage, as root, with the test bed up: compare_capped_link.py PATH/slurm-testbed
"""

import subprocess
import sys
import tempfile

import rackbook
from measuring import RACKBOOK

testbed = sys.argv[1]
values = ["collectives=all_reduce", "sizes=2M,4M,8M", "iterations=3", "warmup=0", "launches=5"]


def cap(*rates: str) -> None:
    for number, rate in enumerate(rates, 1):
        subprocess.run([testbed, "limit", f"node{number}", rate], check=True)


with tempfile.TemporaryDirectory() as out:
    try:
        for name, rate in {"before": "200mbit", "repeat": "200mbit", "capped": "160mbit"}.items():
            cap("200mbit", rate)
            run = [*RACKBOOK, "run", "collectives", "--slurm", "--nodelist", "node[1-2]", "--wait"]
            run += ["--out", f"{out}/{name}", *(f"-p{value}" for value in values)]
            subprocess.run([testbed, "run", *run], check=True, capture_output=True)
    finally:
        cap("off", "off")
    first = rackbook.load(f"{out}/before/collectives").tables["metrics"].query("launch == 0")
    for name in ("repeat", "capped"):
        compare = [*RACKBOOK, "compare", f"{out}/before", f"{out}/{name}", "--out", f"{out}/c"]
        status = subprocess.run(compare, capture_output=True).returncode
        cases = rackbook.load(f"{out}/c/compare").tables["cases"].query("unit == 'GB/s'")
        ratios = f"{cases['ratio'].min():.2f} to {cases['ratio'].max():.2f}"
        print(
            f"{name}: exit {status}, {cases['verdict'].value_counts().to_dict()}, ratios {ratios}"
        )
        other = rackbook.load(f"{out}/{name}/collectives").tables["metrics"].query("launch == 0")
        both = first.merge(other, on=["case", "x", "metric", "unit"]).query("unit == 'GB/s'")
        flagged = ((both["value_y"] / both["value_x"] - 1).abs() > 0.05).sum()
        print(f"  a 5% threshold on the first launch flags {flagged} of {len(both)}")
