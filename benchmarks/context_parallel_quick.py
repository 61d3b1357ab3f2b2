"""The context_parallel notebook with its defaults and a cold compile cache, on two cores.

Targets: under two minutes, and each plan's measured imbalance within 10% of the predicted one.
"""

import os
import tempfile

import rackbook
from measuring import RACKBOOK, cost

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
with tempfile.TemporaryDirectory() as folder:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/cache"
    command = [*RACKBOOK, "run", "context_parallel", "-p", "device=cpu", "--out", "o"]
    print(f"on two cores, cold: {cost(command, cwd=folder).seconds:.0f} s")
    launches = rackbook.load(f"{folder}/o/context_parallel").tables["launches"]
plans = launches.groupby("plan", sort=False)[["imbalance", "measured_imbalance"]].median()
print(plans.round(3))
print(f"at most {(plans['measured_imbalance'] / plans['imbalance'] - 1).abs().max():.1%} apart")
