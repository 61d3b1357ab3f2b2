"""Training forecasts on the Slurm test bed, compared with the steps that are then measured.

Targets: each forecast is within 15%, no healthy run has a problem, and `quick` takes under 90 s on
links of 200 Mbit/s.
Usage, as root, with the test bed up: training_testbed.py PATH/slurm-testbed [ROUNDS]
"""

import subprocess
import sys
import tempfile
import time

import pandas as pd

import rackbook
from measuring import RACKBOOK

testbed = sys.argv[1]
rounds = int(sys.argv[2]) if sys.argv[2:] else 3


def cap(rate: str) -> None:
    for node in range(1, 5):
        subprocess.run([testbed, "limit", f"node{node}", rate], check=True)


def train(nodes: int, mbit_s: int) -> dict[str, pd.DataFrame]:
    cap(f"{mbit_s}mbit")
    with tempfile.TemporaryDirectory() as out:
        run = [*RACKBOOK, "run", "training", "--slurm", "--nodes", str(nodes), "--wait"]
        start = time.perf_counter()
        subprocess.run([testbed, "run", *run, "--out", out], capture_output=True)
        seconds = time.perf_counter() - start
        result = rackbook.load(f"{out}/training")
        problems = [found.code for found in result.findings if found.level == "problem"]
        print(f"{nodes} nodes, {mbit_s} Mbit/s: {result.status} in {seconds:.0f} s", *problems)
        return {name: result.tables[name] for name in ("summary", "forecast")}


def compare(before: dict, after: dict, bandwidth_scale: float) -> pd.DataFrame:
    """The forecast of the run `before`, beside the step that the run `after` measured."""
    forecast = before["forecast"][before["forecast"]["bandwidth_scale"] == bandwidth_scale]
    rows = forecast.merge(after["summary"], on=["parallelism", "nodes"], suffixes=("", "_after"))
    return rows.assign(
        error_percent=100 * (rows["step_ms"] / rows["step_ms_after"] - 1),
        in_range=rows["step_ms_after"].between(rows["low_ms"], rows["high_ms"]),
    )


results = []
try:
    for _ in range(rounds):
        two, four, halved = train(2, 200), train(4, 200), train(4, 100)
        results += [
            compare(four, four, 1).assign(forecast="the same run"),
            compare(four, halved, 0.5).assign(forecast="200 to 100 Mbit/s"),
            compare(two, four, 1).assign(forecast="2 to 4 nodes"),
        ]
finally:
    cap("off")
cases = pd.concat(results).groupby(["forecast", "parallelism"])
columns = {"step_ms_after": "median", "error_percent": ["min", "max"], "in_range": "all"}
print(cases.agg(columns).round(1).to_string())
