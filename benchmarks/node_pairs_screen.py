"""A screen of 1,024 simulated nodes with 3% noise, 10 of them at 80% of the rate.

Target: 99% of the slow nodes found, no healthy one accused in 99 runs of 100, and 3 rounds.
The peer is the two rounds of Google's cluster health scanner and DLRover, at the same 10% limit.
"""

import random
import sys
from statistics import median

from measuring import ROOT

sys.path.insert(0, str(ROOT / "tests"))
from fabric import names, simulate, slow_nodes

RUNS, NODES, SLOW = 300, 1024, 10

found = wrong_runs = their_found = their_wrong_runs = 0
rounds, looks = [], []
for seed in range(RUNS):
    slow = set(random.Random(-seed).sample(names(NODES), SLOW))
    verdicts = simulate(NODES, slow_nodes(slow, 0.8), mode="screen", noise=0.03, seed=seed)
    accused, samples = set(verdicts.excluded), verdicts.samples
    found += len(accused & slow)
    wrong_runs += bool(accused - slow)
    rounds.append(samples.loc[~samples["alone"], "round"].nunique())
    looks.append(samples["alone"].sum())

    low = samples[samples["busbw_gb_s"] < 0.9 * samples["busbw_gb_s"].median()]
    first, second = (
        {*rows["node_a"], *rows["node_b"]} for rows in (low[low["round"] == n] for n in (1, 2))
    )
    their_found += len(first & second & slow)
    their_wrong_runs += bool(first & second - slow)

print(f"simulated, {RUNS} runs; all pairs would take {NODES - 1:,} rounds")
print(f"screen: {found / RUNS / SLOW:.2%} found, a healthy node accused in {wrong_runs} runs")
print(
    f"  {max(rounds)} rounds, then a median of {median(looks):g} pairs alone (most: {max(looks)})"
)
print(
    f"two rounds: {their_found / RUNS / SLOW:.2%} found, a healthy node in {their_wrong_runs} runs"
)
