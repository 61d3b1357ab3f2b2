"""How well history dates a change, how often it raises a false alarm, and how fast it loads.

Targets, on 30 simulated nights with 3% noise: a 12% drop is dated to the right night in 90% of
trials, and 100 steady cases raise an alarm in at most 1%. A year of nightly runs loads in 10 s.
Usage: history_changes.py [accuracy|loading] [TRIALS|NIGHTS]
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import rackbook
from measuring import ROOT, interleaved
from rackbook.history import Period, explain, find_changes, read_history

sys.path.append(str(ROOT / "tests"))
from nights import date_of, node, write_night

NIGHTS, CASES = 30, 100


def accuracy(folder, trials=1000):
    """Each trial puts new values into the same 30 runs. The peer is a 5% threshold per night."""
    for night in range(NIGHTS):
        write_night(folder / f"{night}", night, {f"case {n}": 1 for n in range(CASES)})
    history = read_history(Period(runs=folder))
    draw = np.random.default_rng(0)

    def judge(values):
        found = find_changes(history.metrics.assign(value=values.ravel()), history)
        jumps = values[1:] / values[:-1] < 0.95
        return found, jumps

    steady = {
        "3% noise": lambda: draw.normal(1, 0.03, (NIGHTS, CASES)),
        "10% noise": lambda: draw.lognormal(0, 0.1, (NIGHTS, CASES)),
        "3% noise, and 2% of the values 30% lower": lambda: (
            draw.normal(1, 0.03, (NIGHTS, CASES)) - 0.3 * (draw.random((NIGHTS, CASES)) < 0.02)
        ),
    }
    for name, simulate in steady.items():
        tally, repeats = Counter(), trials if name == "3% noise" else trials // 4
        for _ in range(repeats):
            found, jumps = judge(simulate())
            tally["any change"] += len(found.changes) > 0
            tally["the threshold"] += int(jumps.any())
            tally.update({finding.code for finding in explain(found)})
        print(f"steady, {name}, {repeats} trials: {dict(tally)}", flush=True)

    for moved, repeats in ((1, trials // 2), (CASES, trials // 4)):
        tally = Counter()
        for _ in range(repeats):
            values, night = draw.normal(1, 0.03, (NIGHTS, CASES)), int(draw.integers(3, NIGHTS - 2))
            values[night:, :moved] *= 0.88
            found, _ = judge(values)
            dates = set(found.changes.query("verdict == 'worse' and status == 'lasting'")["date"])
            tally["found"] += bool(dates)
            tally["one finding, on the right night"] += dates == {date_of(night)}
        print(f"12% drop in {moved} of {CASES} cases, {repeats} trials: {dict(tally)}", flush=True)


def loading(folder, nights=365):
    """Six notebooks per night, on 16 nodes, each with 400 cases and 5 launches."""
    rows = pd.MultiIndex.from_product(
        [[f"case {n}" for n in range(20)], [np.nan, *2.0 ** np.arange(10, 29)], range(5)],
        names=["case", "x", "launch"],
    ).to_frame(index=False)
    draw, nodes = np.random.default_rng(0), [node(f"node{n}") for n in range(16)]
    for night in range(nights):
        for name in "abcdef":
            rates = rows.assign(value=draw.normal(100, 3, len(rows)))
            write_night(folder / f"{night}" / name, night, rates, notebook=name, nodes=nodes)

    def timed(load):
        start = time.perf_counter(), time.process_time()
        assert len(load()) == nights * 6 * len(rows)
        return time.perf_counter() - start[0], time.process_time() - start[1]

    def with_pandas():
        return pd.concat(map(pd.read_parquet, folder.glob("*/*/tables/metrics.parquet")))

    contenders = {
        "load_metrics": lambda: timed(lambda: rackbook.load_metrics(folder)),
        "pandas.read_parquet, tables only": lambda: timed(with_pandas),
    }
    for name, times in interleaved(contenders, 3).items():
        wall, cpu = np.median(times, axis=0)
        print(f"{name}: {nights * 6:,} results in {wall:.1f} s ({cpu:.1f} s of CPU time)")


for part in [globals()[name] for name in sys.argv[1:2] or ["accuracy", "loading"]]:
    with tempfile.TemporaryDirectory() as scratch:
        part(Path(scratch), *map(int, sys.argv[2:]))
