"""Loading runs, and deciding which of them repeat the same measurement."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from rackbook.errors import UsageError
from rackbook.history.spec import Period
from rackbook.inputs.units import label
from rackbook.prose import count, listing
from rackbook.record.collection import collect
from rackbook.record.result import Result
from rackbook.report import environment

if TYPE_CHECKING:
    from rackbook.run import Run

# These do not define the work. The resolved device and number of nodes are used instead.
_INCIDENTAL = {"launches", "seed", "timeout", "launcher", "python", "device", "nodes"}
_INCIDENTAL |= {"ranks_per_node"}
_IMPORTED_FILES = {"logs", "files", "captures", "before", "baseline", "results"}  # new every night


@dataclass
class History:
    period: Period
    results: dict[str, Result]  # by folder
    runs: pd.DataFrame  # indexed by folder
    metrics: pd.DataFrame
    skipped: dict[str, str]
    hardware: str


def read_history(period: Period, run: "Run | None" = None) -> History:
    """Load the runs of a period. If `run` is given, its report says which runs were read.

    The result has these DataFrames:
    - `runs`: one row per run, with the columns that `rackbook.load_metrics` adds.
    - `metrics`: the rows of all `metrics` tables, with their `run`, `date`, `notebook` and
      `settings`. `settings` names the values that distinguish the series of one notebook.
    """
    found = collect(period.runs or ())
    runs = found.runs.set_index("run")
    if period.since and len(runs):
        runs = runs[runs["date"] >= pd.Timestamp(period.since, tz="UTC")]
    metrics = found.metrics[found.metrics["run"].isin(runs.index)]
    if metrics.empty:
        since = f" since {period.since}" if period.since else ""
        reasons = "".join(f" Skipped {run}: {why}" for run, why in list(found.skipped.items())[:1])
        raise UsageError(
            f"{listing(period.runs or ())} has no finished run with metrics{since}.{reasons}"
        )
    results = {name: found.results[name] for name in runs.index}
    by_notebook = (own.index for _, own in runs.groupby("notebook"))
    runs["settings"] = pd.concat(_settings({n: results[n] for n in own}) for own in by_notebook)

    # The results of one command share a parent folder. A folder that is used again has several.
    parents = [str(result.folder.path.resolve().parent) for result in results.values()]
    places = pd.Series(parents, runs.index)
    turns = runs.groupby([places, "notebook", "settings", "node"], dropna=False).cumcount()
    runs["command"] = runs.groupby([places, turns, runs["date"].dt.date]).ngroup()

    metrics = metrics.join(runs[["date", "notebook", "settings", "node"]], on="run")
    node, subject = metrics.pop("node").astype("string").fillna(""), metrics["subject"].fillna("")
    metrics["subject"] = (node + " " + subject.where(subject != node, "")).str.strip()
    labels = (environment.hardware(result.environment) for result in results.values())
    hardware = listing(dict.fromkeys(filter(None, labels)))
    if run:
        source = f"{count(runs['command'].nunique(), 'run')} in {listing(period.runs or (), 3)}"
        run.environment["imported"] = " · ".join(filter(None, [source, hardware]))
    return History(period, results, runs, metrics, found.skipped, hardware)


def _settings(results: dict[str, Result]) -> pd.Series:
    """Label the runs of one notebook with the settings in which they differ."""
    table = pd.DataFrame(map(_definition, results.values()), list(results))
    # A parameter that a later version added must not start a new series.
    table = table.bfill().ffill()
    varying = table.loc[:, table.nunique() > 1]
    labels = [", ".join(f"{k}={v}" for k, v in row.items()) for _, row in varying.iterrows()]
    return pd.Series(labels, table.index, dtype="string")


def _definition(result: Result) -> dict[str, str]:
    recorded = result.environment
    ignored = (_INCIDENTAL | _IMPORTED_FILES if "imported" in recorded else _INCIDENTAL) - {
        *result.point
    }
    values = {
        "nodes": len(recorded.get("nodes", [])) or result.parameters.get("nodes"),
        "ranks": len(recorded.get("ranks", [])) or None,
        "hardware": environment.hardware(recorded) or None,
        **{name: value for name, value in result.parameters.items() if name not in ignored},
        **recorded.get("conditions", {}),
    }
    if isinstance(env := values.get("env", ""), dict | None):
        values["env"] = dict(sorted((env or {}).items())) or None
    return {name: label(name, value) for name, value in values.items()}
