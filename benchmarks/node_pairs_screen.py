"""A screen of 1,024 simulated nodes with 3% noise, 10 of them at 80% of the rate.

Target: find 99% of the slow nodes in 3 rounds, and blame no healthy node in 99 of 100 runs.
The baseline is the two-round method of Google's cluster health scanner and DLRover, with the same
10% threshold.
"""

import random
import sys
from statistics import median

from measuring import ROOT

sys.path.insert(0, str(ROOT / "tests"))
from fabric import names, simulate, slow_nodes

RUNS, NODES, SLOW = 300, 1024, 10

found = wrong_runs = their_found = their_wrong_runs = 0
rounds, retests = [], []
for seed in range(RUNS):
    slow = set(random.Random(-seed).sample(names(NODES), SLOW))
    verdicts = simulate(NODES, slow_nodes(slow, 0.8), mode="screen", noise=0.03, seed=seed)
    blamed, samples = set(verdicts.excluded), verdicts.samples
    found += len(blamed & slow)
    wrong_runs += bool(blamed - slow)
    rounds.append(samples.loc[~samples["alone"], "round"].nunique())
    retests.append(samples["alone"].sum())

    low = samples[samples["busbw_gb_s"] < 0.9 * samples["busbw_gb_s"].median()]
    first, second = (
        {*rows["node_a"], *rows["node_b"]} for rows in (low[low["round"] == n] for n in (1, 2))
    )
    their_found += len(first & second & slow)
    their_wrong_runs += bool(first & second - slow)

print(f"simulated, {RUNS} runs; all pairs would take {NODES - 1:,} rounds")
print(f"screen: {found / RUNS / SLOW:.2%} found, a healthy node blamed in {wrong_runs} runs")
print(f"  {max(rounds)} rounds, then a median of {median(retests):g} retests (max: {max(retests)})")
print(
    f"two rounds: {their_found / RUNS / SLOW:.2%} found, a healthy node in {their_wrong_runs} runs"
)
