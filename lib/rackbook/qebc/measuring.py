"""From a spec to its tables."""

import uuid
from typing import Any, NamedTuple

import pandas as pd

from rackbook.errors import Error
from rackbook.prose import listing
from rackbook.qebc.spec import Lookups
from rackbook.record.findings import Finding
from rackbook.report.environment import hardware
from rackbook.run import Run
from rackbook.stats.comparison import Comparison, compare
from rackbook.stats.variation import spread

CASE = ["variant", "dtype", "batch", "pooling", "threads", "replicas"]
FIGURES = ["p50_us", "p99_us", "lookups_per_s", "gb_s", "limit_gb_s"]
FIGURES += ["python_share", "memory_share", "preempted"]
INSTALL = "rackbook install qebc"

_COUNTS = {"batch": "int64", "threads": "int64", "replicas": "int64"}
_OF_VARIANTS = ["variant", "dtype", "status", "reason", "error", "difference", "model_bytes"]
_OF_VARIANTS += ["added_bytes", "build_s", "engine", "huge_pages", "host"]


class Measurement(NamedTuple):
    spec: Lookups
    summary: pd.DataFrame  # one row a case
    launches: pd.DataFrame  # the same for each launch and node
    variants: pd.DataFrame  # one row a variant and dtype, built or refused
    node: dict[str, Any]  # what the ranks said of their nodes and their ids
    findings: list[Finding]  # about how the figures came about


def measure(spec: Lookups, run: Run) -> Measurement:
    """Time the spec on the run's ranks. Without TorchRec the run is skipped."""
    samples = run.launch("rackbook.qebc.worker:main", {**vars(spec), "meeting": uuid.uuid4().hex})
    kinds = dict(list(samples.groupby("kind")))
    findings = []
    if (absent := kinds.get("absent")) is not None:
        cause, hosts = absent["reason"].iloc[0], list(absent["host"].unique())
        if "node" not in kinds:
            run.skip(f"TorchRec cannot be imported ({cause}). Install it: {INSTALL}")
        text = f"TorchRec cannot be imported on {listing(hosts)} ({cause}). Run `{INSTALL}` there."
        findings.append(Finding("problem", "no-torchrec", text, hosts))
    node = _node(kinds)
    run.environment["versions"] |= {name: node[name] for name in ("torchrec", "fbgemm")}
    if node["device"] != run.environment["device"]:
        run.environment["device"] = node["device"]
        text = f"This FBGEMM is the CPU build, so the GPU was not used. `{INSTALL}` replaces it."
        if run.job.device == "cuda":
            raise Error(text)
        findings.append(Finding("warning", "cpu-build", text))
    node["hardware"] = hardware(run.environment)
    node["ranks"] = len(run.environment["ranks"]) // len(run.environment["nodes"])
    variants = variants_of(kinds.get("variant", samples[:0]))
    eager = variants[variants["variant"] == "eager"]
    if "timing" not in kinds or not (eager["status"] == "ok").any():
        run.raise_if_failed()
        causes = eager["reason"].fillna("its output is wrong").unique()
        raise Error(f"eager fails on {listing(hosts_of(eager))}: {listing(causes, 2)}")
    launches = replicas_together(kinds["timing"], kinds["limit"])
    return Measurement(spec, summarize(launches, variants), launches, variants, node, findings)


def _node(kinds: dict[str, pd.DataFrame]) -> dict[str, Any]:
    nodes, ids = kinds["node"], kinds.get("ids")
    about = {name: nodes[name].iloc[0] for name in ("device", "torchrec", "fbgemm")}
    about |= {name: int(nodes[name].min()) for name in ("cores", "cache_bytes")}
    return about | {name: 0 if ids is None else ids[name].max() for name in ("folded", "passes")}


def variants_of(samples: pd.DataFrame) -> pd.DataFrame:
    """Each variant at its worst over launches and ranks, and the hosts on which it was so."""
    rows, keys = samples.reindex(columns=_OF_VARIANTS), ["variant", "dtype"]
    rows["reason"] = rows["reason"].astype(object).where(rows["reason"] != "")
    rows["trouble"] = rows["status"].map({"ok": 0, "refused": 2, "wrong": 4})
    rows["trouble"] += rows["reason"].notna()
    rows = rows[rows["trouble"] == rows.groupby(keys)["trouble"].transform("max")]
    how: dict[str, Any] = dict.fromkeys(_OF_VARIANTS[2:], "first")
    how |= dict.fromkeys(["error", "difference", "build_s"], "max")  # later builds find caches full
    how |= {"huge_pages": "min", "added_bytes": "median", "host": lambda it: " ".join(it.unique())}
    rows = rows.groupby(keys, sort=False).agg(how).reset_index()
    return rows.rename(columns={"host": "hosts"})


def hosts_of(variants: pd.DataFrame) -> list[str]:
    return list(dict.fromkeys(" ".join(variants["hosts"]).split()))


def replicas_together(timings: pd.DataFrame, limits: pd.DataFrame) -> pd.DataFrame:
    """One row a launch, node and case. Rates add up over the replicas; p99 is the worst one's."""
    rows = timings.reindex(columns=[*{*timings, *FIGURES}]).astype({"p99_us": float})
    rows["lookups_per_s"] = rows["lookups"] / rows["mean_us"] * 1e6
    rows["gb_s"] = rows["bytes"] / rows["mean_us"] / 1e3
    rows = rows.groupby(["launch", "host", *CASE], sort=False, as_index=False).agg(
        p50_us=("p50_us", "median"),
        p99_us=("p99_us", "max"),
        lookups_per_s=("lookups_per_s", "sum"),
        gb_s=("gb_s", "sum"),
        python_share=("python_share", "median"),
        memory_share=("memory_share", "median"),
        preempted=("preempted", "max"),
        complete=("complete", "all"),
        heard=("rank", "size"),
    )
    keys = ["launch", "host", "threads", "replicas"]
    rows = rows.merge(limits.groupby(keys)["limit_gb_s"].sum(), how="left", on=keys)
    whole = rows[rows["heard"] == rows["replicas"]]  # a launch can break off between two records
    return whole[["launch", "host", *CASE, *FIGURES, "complete"]].astype(_COUNTS)


def like_the_first(rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The rows that agree with the first in these columns. The usual case is measured first."""
    return rows[(rows[list(columns)] == rows[list(columns)].iloc[0]).all(axis=1)]


def by_launch(launches: pd.DataFrame) -> pd.DataFrame:
    """Each launch's figures as the middle node had them."""
    return launches.groupby([*CASE, "launch"], sort=False, as_index=False)[FIGURES].median()


def gain(above: pd.Series, below: pd.Series) -> Comparison:
    """The ratio of two figures by launch. A launch measured both in turns, so they are paired."""
    ratios = (above / below).dropna()
    return compare([1.0] * len(ratios), ratios, "higher")


def summarize(launches: pd.DataFrame, variants: pd.DataFrame) -> pd.DataFrame:
    """The median of the launches, and the speed-up over eager in the same case."""
    each = by_launch(launches)
    p50 = {case: rows.set_index("launch")["p50_us"] for case, rows in each.groupby(CASE)}
    rows = each.groupby(CASE, sort=False, as_index=False)[FIGURES].median()
    cases = list(rows[CASE].itertuples(index=False, name=None))
    gains = [gain(p50[("eager", *case[1:])], p50[case]) for case in cases]
    complete = launches.groupby(CASE)["complete"].all()
    rows = rows.assign(
        speedup=[found.ratio for found in gains],
        speedup_low=[found.interval[0] for found in gains],
        speedup_high=[found.interval[1] for found in gains],
        verdict=[found.verdict for found in gains],
        spread=[spread(list(p50[case])) for case in cases],
        launches=[len(p50[case]) for case in cases],
        complete=[complete[case] for case in cases],
    )
    rows.loc[rows["launches"] < 2, ["speedup_low", "speedup_high"]] = float("nan")
    right = variants[variants["status"] == "ok"]  # wrong in one launch is wrong
    eager = right.loc[right["variant"] == "eager", ["dtype", "model_bytes", "error"]]
    return rows.merge(eager).merge(right[["variant", "dtype"]])


def metrics(measured: Measurement) -> pd.DataFrame:
    """Curves against the batch size, and as headlines their two ends for the first dtype."""
    rows = measured.launches.merge(measured.summary[CASE])
    load = rows["threads"].map(", {} threads".format).where(rows["threads"] > 1, "")
    load += rows["replicas"].map(", {} replicas".format).where(rows["replicas"] > 1, "")
    pooling = rows["pooling"].map(" × {:.4g}".format).astype(str)
    rows = rows.assign(
        case=rows["variant"] + " " + rows["dtype"] + pooling + load.astype(str),
        x=rows["batch"].astype(float),
        subject=rows["host"] if rows["host"].nunique() > 1 else None,
    )
    usual = like_the_first(rows, "dtype", "threads", "replicas").assign(x=float("nan"))
    parts = [
        (rows, "p50_us", "p50_us", "µs"),
        (rows, "p99_us", "p99_us", "µs"),
        (rows, "lookups_per_s", "lookups_per_s", "1/s"),
        (usual[usual["batch"] == usual["batch"].min()], "p50_us", "smallest_batch_p50_us", "µs"),
        (usual[usual["batch"] == usual["batch"].max()], "p50_us", "largest_batch_p50_us", "µs"),
    ]
    table = pd.concat(
        part.assign(
            metric=metric,
            unit=unit,
            better="lower" if unit == "µs" else "higher",
            value=part[column],
        )
        for part, column, metric, unit in parts
    )
    return table.dropna(subset="value").reset_index(drop=True)
