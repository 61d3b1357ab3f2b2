"""False alarms and power of the verdicts, beside a 5% threshold on one launch.

Targets: of 40 real interleaved comparisons of a benchmark with itself, at most 2 hold a false
verdict; in simulation one case 20% slower among 400 is found 9 times in 10.
Usage: compare_verdicts.py [FOLDER], where FOLDER is a notebook's, of a run with launches=400.
Without it, a benchmark of numpy on a CPU is run.
"""

import contextlib
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence

import rackbook
from rackbook.record.tables import per_launch
from rackbook.stats.comparison import compare_many

Case = tuple[Sequence[float], Sequence[float], str]
TURNS = "ABBAABBAAB"  # as --interleave takes them


def worker(rank):
    import time

    import numpy

    for size in (1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18):
        data = numpy.random.default_rng(0).random(size)
        for call in (numpy.sort, numpy.sum, numpy.exp, numpy.copy, numpy.cumsum, numpy.argmax):
            times = []
            for _ in range(11):
                start = time.perf_counter()
                call(data)
                times.append(time.perf_counter() - start)
            rank.record(case=call.__name__, x=size, value=sorted(times)[5] * 1e6)


def real_metrics():
    if sys.argv[1:]:
        return rackbook.load(sys.argv[1]).tables["metrics"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run = rackbook.start("numpy", launches=40 * len(TURNS), ranks_per_node=1, device="cpu")
        samples = run.launch(worker).assign(metric="time_us", unit="µs", better="lower")
        run.save("metrics", samples)
        run.finish()
        return rackbook.load(run.folder).tables["metrics"]


def threshold(case: Case) -> bool:
    return abs(case[1][0] / case[0][0] - 1) > 0.05


metrics = per_launch(real_metrics())
metrics["side"] = [TURNS[launch % len(TURNS)] for launch in metrics["launch"]]
ours = theirs = 0
verdicts: Counter[str] = Counter()
comparisons = metrics.groupby(metrics["launch"] // len(TURNS))
for _, rows in comparisons:
    cases = [
        (*(list(own["value"][own["side"] == side]) for side in "AB"), key[-1])
        for key, own in rows.groupby(["case", "x", "metric", "better"], dropna=False)
    ]
    found = [comparison.verdict for comparison in compare_many(cases)]
    verdicts.update(found)
    ours += bool({"better", "worse"} & set(found))
    theirs += any(map(threshold, cases))
print(f"real, {len(comparisons)} comparisons of {len(cases)} cases: {dict(verdicts)}")
print(f"  with a false alarm: {ours}; by the threshold: {theirs}")

TRIALS = 200
for noise in (0.03, 0.1):
    tally: Counter[str] = Counter()
    for seed in range(TRIALS):
        draw = random.Random(seed)
        cases = [
            (*([at * draw.gauss(1, noise) for _ in range(5)] for at in (1, level)), "lower")
            for level in [1.2] + [1] * 399
        ]
        slow, *rest = (comparison.verdict for comparison in compare_many(cases))
        tally.update([slow] + ["alarm"] * bool({"better", "worse"} & set(rest)))
        tally["their find"] += cases[0][1][0] / cases[0][0][0] > 1.05
        tally["their alarms"] += sum(map(threshold, cases[1:]))
    print(
        f"simulated, {noise:.0%} noise, {TRIALS} trials: the slow case is worse in "
        f"{tally['worse']}, inconclusive in {tally['inconclusive']} and same in {tally['same']}; "
        f"a false alarm in {tally['alarm']}.\n"
        f"  The threshold finds it in {tally['their find']}, among "
        f"{tally['their alarms'] / TRIALS:.0f} false alarms a trial."
    )
