"""An 8 MiB all_reduce on four nodes whose links are capped, over the cap.

Target: from 0.7 to 1.0.
Usage, as root, with the bed up: capped_links.py PATH/slurm-testbed|PATH/k8s-testbed
"""

import subprocess
import sys
import tempfile

import rackbook
from measuring import on_four_nodes

testbed = sys.argv[1]
values = ["collectives=all_reduce", "sizes=8M", "iterations=3", "warmup=0", "device=cpu"]


def cap(rate: str) -> None:
    for node in range(1, 5):
        subprocess.run([testbed, "limit", f"node{node}", rate], check=True)


try:
    for mbit_s in (200, 50):
        cap(f"{mbit_s}mbit")
        with tempfile.TemporaryDirectory() as out:
            run = ["run", "collectives", "--out", out]
            run += [word for value in values for word in ("-p", value)]
            subprocess.run(on_four_nodes(testbed, *run), check=True, capture_output=True)
            launches = rackbook.load(f"{out}/collectives").tables["launches"]
        shares = sorted(launches["busbw_gb_s"] * 8000 / mbit_s)
        print(f"{mbit_s} Mbit/s, each launch:", ", ".join(f"{share:.3f}" for share in shares))
finally:
    cap("off")
