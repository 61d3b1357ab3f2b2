"""The page of a check of 1,024 simulated nodes, with two faulty GPUs and two slow links.

Target: under 5 MB. The notebooks are the real ones, and only their measurements are simulated.
Usage: check_large.py OUT
"""

import subprocess
import sys
from pathlib import Path

import rackbook
from measuring import RACKBOOK, ROOT

sys.path.append(str(ROOT / "tests"))
import fabric
import simulated_gpus
from support import nccl_log, saturating

out = Path(sys.argv[1]).resolve()
out.mkdir(parents=True, exist_ok=True)
simulated_gpus.write_simulated_notebook(out / "node_health.ipynb", "example(1024)")
links = "simulate(1024, slow_nodes({'node100', 'node700'}, 0.1), mode='screen')"
fabric.write_simulated_notebook(out / "node_pairs.ipynb", links)
names = ("all_reduce", "all_gather", "reduce_scatter")
curves = [nccl_log(saturating(385), it, 64, 8, simulated_gpus.H100) for it in names]
(out / "nccl.log").write_text("".join(curves))

for arguments in [
    "node_health.ipynb node_pairs.ipynb",
    "collectives -p logs=nccl.log -p link_gbit_s=3200",
    "training -p gpu=H100 -p model=8B -p parallelism=hsdp -p baseline=nccl.log -p nodes=1024",
]:
    subprocess.run([*RACKBOOK, "run", *arguments.split(), "--out", "stages"], cwd=out)
subprocess.run([*RACKBOOK, "check", "--from", "stages", "--out", "page"], cwd=out)
page = rackbook.load(out / "page/check")
print(f"{page.folder.report.stat().st_size / 1e6:.2f} MB, written in {page.seconds:.0f} s")
print("bad nodes:", *page.tables["nodes"].query("verdict == 'bad'")["node"])
