"""The metrics of many runs, as one table."""

import warnings
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from rackbook.errors import UsageError, one_line
from rackbook.inputs.paths import Paths
from rackbook.inputs.units import label
from rackbook.record.folder import damaged
from rackbook.record.result import Result, load
from rackbook.record.search import find_results
from rackbook.record.tables import METRICS

_SCHEMA = pa.schema({name: pa.type_for_alias(kind) for name, kind in METRICS.items()})
_RUN = ["run", "date", "notebook", "node", "nodes", "ranks", "hosts"]


@dataclass
class Collection:
    results: dict[str, Result]  # by folder, the oldest first
    runs: pd.DataFrame  # one row per result
    metrics: pd.DataFrame  # with the column `run`
    skipped: dict[str, str]  # the reason, by folder


def load_metrics(paths: Paths) -> pd.DataFrame:
    """Load the `metrics` of every run below some folders into one DataFrame, the oldest first.

    paths: a folder, a glob or a list of them: `outputs`, a sweep's folder or a notebook's folder.

    Besides the columns of `metrics`, each row has:
    - `run` (the folder), `date` (when it started, in UTC) and `notebook`
    - `nodes`, `ranks` and `hosts`, and with --each-node also `node`
    - `parameter_<name>`, `version_<name>` and `variable_<NAME>`, such as `version_nccl`

    A run that is damaged or did not finish is skipped, with a warning that names it.
    """
    found = collect(paths)
    for folder, reason in found.skipped.items():
        warnings.warn(f"skipped {folder}: {reason}", stacklevel=2)
    # A year of runs has millions of rows, which would each hold a copy of the run's text.
    text = [name for name, column in found.runs.items() if column.dtype.kind == "O"]
    runs = found.runs.astype(dict.fromkeys(text, "category"))
    repeated = runs.iloc[found.metrics["run"].cat.codes].reset_index(drop=True)
    return pd.concat(
        [repeated[_RUN], found.metrics[list(METRICS)], repeated.drop(columns=_RUN)], axis=1
    )


def collect(paths: Paths) -> Collection:
    """Read each finished run once, even if its folder was copied."""
    loaded: dict[str, tuple[dict[str, Any], Result, pa.Table]] = {}
    skipped, without_metrics = {}, []
    for folder in find_results(paths):
        try:
            result = load(folder.path)
            if "confirms" in result.environment:  # part of a sweep, not a run of its own
                continue
            if not result.has_metrics:
                without_metrics.append(result)
            elif result.status != "passed":
                skipped[str(folder.path)] = _unfinished(result)
            else:
                identity = f"{result.notebook} {result.started} {result.point} {result.parameters}"
                loaded.setdefault(identity, (_describe(result), result, _read_metrics(result)))
        except (UsageError, OSError) as error:
            skipped[str(folder.path)] = one_line(error)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            skipped[str(folder.path)] = str(damaged(folder.result, error))
    entries = sorted(loaded.values(), key=lambda entry: entry[0]["date"])
    measuring = [result.notebook for _, result, _ in entries]
    for result in without_metrics:  # some notebooks, such as compare, never save metrics
        if result.notebook in measuring or result.status in ("failed", "interrupted"):
            skipped[str(result.folder.path)] = _unfinished(result)

    runs = pd.DataFrame([row for row, _, _ in entries] or None, columns=None if entries else _RUN)
    tables = [table for _, _, table in entries]
    metrics = pa.concat_tables([_SCHEMA.empty_table(), *tables]).to_pandas().astype(METRICS)
    codes = runs.index.repeat([len(table) for table in tables])
    metrics["run"] = pd.Categorical.from_codes(codes, runs["run"])
    return Collection({row["run"]: result for row, result, _ in entries}, runs, metrics, skipped)


def _unfinished(result: Result) -> str:
    if result.status == "passed":
        return "its table of metrics is missing."
    return f"its status is {result.status}. {result.error or ''}".strip()


def _read_metrics(result: Result) -> pa.Table:
    """Read with pyarrow alone, which is several times faster than pandas for a small file."""
    path = result.folder.tables / "metrics.parquet"
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return file.read(use_threads=False).select(_SCHEMA.names).cast(_SCHEMA)
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise damaged(path, error) from None


def _describe(result: Result) -> dict[str, Any]:
    recorded = result.environment
    hosts = [node["host"] for node in recorded.get("nodes", [])]
    if pd.isna(date := pd.to_datetime(result.started, utc=True, format="ISO8601")):
        raise ValueError("it has no start time")
    row = {
        "run": str(result.folder.path),
        "date": date,
        "notebook": result.notebook,
        "node": result.point.get("node"),
        "nodes": len(hosts) or None,
        "ranks": len(recorded.get("ranks", [])) or None,
        "hosts": ",".join(hosts) or None,
    }
    groups = {
        "parameter": result.parameters,
        "version": recorded.get("versions", {}),
        "variable": recorded.get("variables", {}),
    }
    for kind, values in groups.items():
        for name, value in values.items():
            row[f"{kind}_{name}"] = label(name, value) if isinstance(value, list | dict) else value
    return row
