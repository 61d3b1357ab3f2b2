"""Launching the ranks, and collecting their samples into a `Measurement`."""

import uuid
from typing import Any

import pandas as pd

from rackbook.errors import Error
from rackbook.prose import listing
from rackbook.qebc import analysis
from rackbook.qebc.analysis import Measurement
from rackbook.qebc.spec import Lookups
from rackbook.record.findings import Finding
from rackbook.record.folder import whole
from rackbook.run import Run


def measure(spec: Lookups, run: Run) -> Measurement:
    """Time every case of `spec` on the ranks of `run`. Without TorchRec, the run is skipped.

    A case is a `variant`, `dtype`, `batch`, `pooling`, `threads` and `replicas`. The result has:

    summary: one row per case, with the medians over launches of `p50_us`, `p99_us`,
        `lookups_per_s` and `gb_s`, the `speedup` over eager, and the quantization `error`.
    launches: the same measurements, with one row per case, `launch` and `host`.
    per_launch: one row per case and `launch`, with the median over nodes. Use it for plots.
    variants: one row per variant and dtype, with its `status`, memory and build time.
    """
    samples = _launch(spec, run)
    kinds = dict(list(samples.groupby("kind")))
    findings, install = [], f"`rackbook install qebc --build {run.environment['device']}`"
    if (absent := kinds.get("absent")) is not None:
        cause, hosts = absent["reason"].iloc[0], list(absent["host"].unique())
        if "node" not in kinds:
            run.skip(f"TorchRec cannot be imported ({cause}). Install it with {install}.")
        text = f"TorchRec cannot be imported on {listing(hosts)} ({cause}). Run {install} there."
        findings.append(Finding("problem", "no-torchrec", text, hosts))
    node = _node_facts(kinds)
    run.environment["versions"] |= {name: node[name] for name in ("torchrec", "fbgemm")}
    if node["device"] != run.environment["device"]:
        run.environment["device"] = node["device"]
        text = f"The GPU was not used, because FBGEMM's CPU build is installed. Run {install}."
        if run.job.device == "cuda":
            raise Error(text)
        findings.append(Finding("warning", "cpu-build", text))
    node["hardware"] = run.hardware
    node["ranks"] = len(run.environment["ranks"]) // len(run.environment["nodes"])
    node["ended_early"] = samples.loc[samples["complete"], "launch"].nunique() < run.job.launches
    variants = analysis.worst_status(kinds.get("variant", samples[:0]))
    if "timing" in kinds:
        launches = analysis.combine_replicas(kinds["timing"], kinds["limit"], variants)
        if launches["valid"].any():
            tables = analysis.summarize(launches), launches
            summary, launches = (table.assign(hardware=run.hardware) for table in tables)
            return Measurement(spec, summary, launches, variants, node, findings)
    run.raise_if_failed()
    eager = variants[variants["variant"] == "eager"]
    hosts, causes = analysis.hosts_of(eager), eager["reason"].fillna("its output is wrong").unique()
    raise Error(f"the stock module (eager) fails on {listing(hosts)}: {listing(causes, 2)}")


def _launch(spec: Lookups, run: Run) -> pd.DataFrame:
    """The workload goes through a file, because it can be too large for a worker's arguments."""
    run_id = uuid.uuid4().hex
    path = run.folder.resolve() / f"workload-{run_id}.npz"
    try:
        with run.measuring(), whole(path) as temporary:
            spec.workload().save(temporary)
        arguments = {"workload_file": str(path), "run_id": run_id}
        return run.launch("rackbook.qebc.worker.main:main", arguments)
    finally:
        path.unlink(missing_ok=True)


def _node_facts(kinds: dict[str, pd.DataFrame]) -> dict[str, Any]:
    nodes, ids = kinds["node"], kinds.get("ids")
    facts = {name: nodes[name].iloc[0] for name in ("device", "torchrec", "fbgemm")}
    facts |= {name: int(nodes[name].min()) for name in ("cores", "cache_bytes")}
    return facts | {name: 0 if ids is None else ids[name].max() for name in ("folded", "passes")}
