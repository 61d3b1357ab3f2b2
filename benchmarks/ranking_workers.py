"""Two real sweeps on one CPU rank: one whose best setting is known, and one without differences.

Targets: the first recommends PAUSE_MS=20, and the second recommends nothing.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import RACKBOOK, ROOT

sys.path.append(str(ROOT / "tests"))
from support import write_notebook

NOTEBOOK = """
def worker(rank):
    import os, time
    pause = int(os.environ.get("PAUSE_MS", 40)) / 1000
    rank.record(value=rank.time(lambda: time.sleep(pause), iterations=10, warmup=1))

import rackbook
run = rackbook.start("pause", device="cpu", ranks_per_node=1)
samples = run.launch(worker)
run.save("metrics", samples.assign(case="pause", metric="time_us", unit="µs", better="lower"))
"""
SWEEPS = {
    "known best": "[{}, {PAUSE_MS: 60}, {PAUSE_MS: 20}, {PAUSE_MS: 30}]",
    "all alike": "[{}, {UNUSED: 1}, {UNUSED: 2}, {UNUSED: 3}]",
}

for name, values in SWEEPS.items():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_notebook(folder / "pause.ipynb", NOTEBOOK, parameters="env = {}\nlaunches = 3")
        (folder / "sweep.yaml").write_text(f"sweep:\n  env: {values}\n")
        command = [*RACKBOOK, "run", "pause", "-f", "sweep.yaml", "--out", "o"]
        output = subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.DEVNULL)
        exported = re.findall(r"export \w+=\w+", (folder / "o/index.html").read_text())
        print(f"{name}: {exported or 'nothing to export'}", *re.findall(r" pause: .*", output))
