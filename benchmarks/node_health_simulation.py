"""8,192 simulated GPUs with a standard deviation of 2%, 10 of them 10% slow.

Target: find 99% of the slow GPUs, and accuse a healthy one in at most 1% of the runs.
The baseline is SuperBench's rule: one measurement, and a GPU fails at 5% below the healthy value.
Usage: node_health_simulation.py [RUNS]
"""

import sys

import numpy as np
import pandas as pd

from measuring import ROOT
from rackbook.node_health import speed

sys.path.insert(0, str(ROOT / "tests"))
from simulated_gpus import rounds_of

RUNS, GPUS, SLOW = int(sys.argv[1]) if sys.argv[1:] else 1000, 8192, 10

# The deviation between GPUs, that between two passes of one GPU, and whether a slow GPU is exactly
# at 90% of the median, or at 90% of what it would otherwise reach.
CASES = {
    "2% between measurements": (0, 0.02, False),
    "2% between GPUs, slow ones at 90% of the median": (0.02, 0, True),
    "2% between GPUs, slow ones at 90% of their own speed": (0.02, 0, False),
}

for name, (between_gpus, between_passes, is_exact) in CASES.items():
    found, accused = np.zeros((2, RUNS, 3))  # per run and method
    for seed in range(RUNS):
        draw = np.random.default_rng([seed, 1, 2])
        true = draw.normal(1, between_gpus, GPUS)
        true[:SLOW] = 0.9 if is_exact else 0.9 * true[:SLOW]
        test, retest = true * draw.normal(1, between_passes, (2, GPUS))
        options = {"rounds": 2, "noise": 0.001, "seed": seed, "seconds": 20}
        passes = [rounds_of(test, **options), rounds_of(retest, retest=True, **options)]
        rounds = pd.concat(passes).assign(host_to_device_gb_s=np.nan, device_to_host_gb_s=np.nan)
        speeds = speed.compare(rounds, speed.GPU_TOLERANCE)
        ours = speeds.loc[speeds["state"] == "slow", "rank"].unique()
        warned = speeds.loc[speeds["state"].isin(["slow", "borderline"]), "rank"].unique()
        for method, ranks in enumerate([ours, warned, np.flatnonzero(test < 0.95)]):
            found[seed, method], accused[seed, method] = sum(ranks < SLOW), sum(ranks >= SLOW)
    print(name)
    for method, label in enumerate(["node_health", "with its warnings", "fixed 5%"]):
        print(
            f"  {label}: found {found[:, method].mean() / SLOW:.1%}, accused a healthy GPU in "
            f"{(accused[:, method] > 0).mean():.1%} of {RUNS} runs "
            f"({accused[:, method].mean():.2f} per run)",
            flush=True,
        )
