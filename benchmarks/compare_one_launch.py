"""False alarms when each run has one launch, so that only very large changes get a verdict.

Usage: compare_one_launch.py RUN     compare every two launches of one notebook's folder
       compare_one_launch.py LOG...  compare each healthy nccl-tests log with the next one
"""

import sys
import tempfile
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path

import rackbook
from rackbook import collectives
from rackbook.change.analysis import Change
from rackbook.change.spec import Match
from rackbook.record import tables
from rackbook.record.folder import Folder
from rackbook.record.result import Result
from rackbook.record.secrets import Secrets

with tempfile.TemporaryDirectory() as scratch:
    if Path(sys.argv[1]).is_dir():
        model, pairs_of = rackbook.load(sys.argv[1]), lambda runs: combinations(runs, 2)
        launches = [rows for _, rows in model.tables["metrics"].groupby("launch")]
    else:
        model = Result(Folder(Path(scratch)), "collectives", environment={"imported": "logs"})
        pairs_of = pairwise
        launches = [collectives.metrics(collectives.read_logs(path)) for path in sys.argv[1:]]
    runs = [replace(model, folder=Folder(Path(scratch, str(at)))) for at in range(len(launches))]
    for run, rows in zip(runs, launches, strict=True):
        tables.save(run.folder, "metrics", rows, Secrets({}))
    found = [Change([Match("run", *pair)]).cases for pair in pairs_of(runs)]

alarms = sum(cases["verdict"].isin(["better", "worse"]).any() for cases in found)
theirs = sum(((cases["ratio"] - 1).abs() > 0.05).any() for cases in found)
largest = max(max(cases["ratio"].max(), 1 / cases["ratio"].min()) for cases in found)
print(f"{len(found)} comparisons, with a false alarm: {alarms}; by a 5% threshold: {theirs}")
print(f"the largest factor between two launches: {largest:.2f}")
