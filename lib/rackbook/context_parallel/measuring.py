"""Timing attention for the typical batch on real ranks."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from rackbook.context_parallel.analysis.counting import Counts, require_counts
from rackbook.context_parallel.planning import plan_file
from rackbook.launch.cluster import Cluster
from rackbook.prose import count
from rackbook.record.folder import explained
from rackbook.run import Run

# Probing the instruction sets, precompiling headers and starting a compiler pool only help with
# many kernels. For a single kernel they more than double the compile time.
QUICK_COMPILE = {
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# For a rough estimate of the run time: the FLOP/s of one core, and the overhead per timed shard.
_CPU_FLOPS, _SHARD_OVERHEAD_S = 3.5e10, 0.01
_MAX_CPU_S = 300
_MIN_CPU_PROCESSES, _MAX_CPU_PROCESSES = 2, 16  # per node

_SHARES = ["launch", "plan", "rank", "host", "work_blocks", "attention_ms", "gather_ms"]
_SHARES += ["launch_bound", "complete"]


@dataclass(frozen=True)
class Timings:
    """The times that the ranks measured. See `measure` for the tables."""

    shares: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=_SHARES))
    errors: dict[str, float] = field(default_factory=dict)  # the largest relative error per plan
    skipped: str | None = None  # the reason, if nothing was timed
    device: str = ""
    hardware: str = ""
    dtype: str = ""
    processes: int = 0
    in_turn: bool = False  # whether ranks were timed one at a time because they share cores
    ended_early: bool = False

    @property
    def wrong(self) -> list[str]:
        """The plans whose output differs from unsharded attention."""
        tolerance = 0.005 if self.dtype == "float32" else 0.05
        return [name for name, error in self.errors.items() if not error <= tolerance]

    @property
    def launches(self) -> pd.DataFrame:
        """One row per launch and plan, with the times of the slowest rank."""
        rows = self.shares.groupby(["launch", "plan"], sort=False).agg(
            attention_ms=("attention_ms", "max"),
            mean_attention_ms=("attention_ms", "mean"),
            gather_ms=("gather_ms", "max"),
            busiest_blocks=("work_blocks", "max"),
            mean_blocks=("work_blocks", "mean"),
            launch_bound=("launch_bound", "all"),  # even the busiest rank waited for the CPU
            complete=("complete", "all"),
        )
        rows["imbalance"] = rows.pop("busiest_blocks") / rows.pop("mean_blocks")
        rows["measured_imbalance"] = rows["attention_ms"] / rows["mean_attention_ms"]
        rows = rows.reset_index().astype({"launch_bound": bool, "complete": bool})
        rows["error"] = rows["plan"].map(self.errors).astype(float)
        return rows.assign(correct_output=~rows["plan"].isin(self.wrong))

    @property
    def label(self) -> str:
        """A label for the hardware and for what was timed."""
        passes = "forward and backward" if self.device == "cuda" else "forward only"
        label = f"{self.hardware}; {passes}, {self.dtype}"
        if self.processes < (ranks := self.shares["rank"].nunique()):
            label += f"; {ranks:,} ranks timed by {count(self.processes, 'process')}"
        return label if self.shares["complete"].all() else f"{label}; some launches are incomplete"

    @property
    def why_empty(self) -> str:
        """A sentence to show if the tables have no rows."""
        return f"Attention was not timed: {self.skipped or 'the ranks stopped too early.'}"


def measure(counts: Counts, run: Run) -> Timings:
    """Time compiled flex_attention with every plan, on the typical batch of `counts`.

    The result has two tables. If nothing could be timed, they are empty and `skipped` says why.

    shares: per `launch`, `plan` and `rank`, the `host`, `work_blocks`, `attention_ms`,
        `gather_ms`, `launch_bound` (the GPU waited for the CPU) and `complete`.
    launches: per launch and plan, the slowest rank's times, the predicted `imbalance`, the
        `measured_imbalance`, the output's relative `error`, and `correct_output`.
    """
    require_counts(counts, "measure")
    study = counts.study
    if study.timing == "never":
        return Timings(skipped="`timing` is set to `never`.")
    with run.measuring():
        _fit_ranks(run.cluster(), study.ranks)
    run.raise_if_failed()
    cluster = run.cluster()
    if reason := _reason_to_skip(counts, cluster):
        return Timings(skipped=reason)
    processes = _largest_divisor(study.ranks, cluster.per_node * len(cluster.nodes))
    default_dtype = "bfloat16" if cluster.device == "cuda" else "float32"
    dtype = default_dtype if study.dtype == "auto" else study.dtype
    path = run.folder.resolve() / "plans.npz"
    arguments: dict[str, Any] = {"plans": str(path), "processes": processes, "dtype": dtype}
    arguments |= {n: getattr(study, n) for n in ("batch_size", "heads", "head_dim", "iterations")}
    try:
        with explained(path):
            plan_file.write(path, counts.plans)
        samples = run.launch(
            "rackbook.context_parallel.worker.main:main", arguments, env=QUICK_COMPILE
        )
    finally:
        path.unlink(missing_ok=True)
    ended_early = samples.query("complete")["launch"].nunique() < run.job.launches
    if "skipped" in samples and "plan" not in samples:  # else only some launches lacked memory
        return Timings(skipped=samples["skipped"].dropna().iloc[0], ended_early=ended_early)
    samples = samples.reindex(columns=samples.columns.union(["plan", "error", "in_turn", "share"]))
    if processes == 1:
        samples["gather_us"] = float("nan")  # with one process, the gather is only a copy
    return Timings(
        shares=times_per_rank(samples, counts),
        errors=samples.groupby("plan")["error"].max().dropna().to_dict(),
        device=cluster.device,
        hardware=run.hardware,
        dtype=dtype,
        processes=processes,
        in_turn=bool(samples["in_turn"].any()),
        ended_early=ended_early,
    )


def _fit_ranks(cluster: Cluster, ranks: int) -> None:
    """Unless `ranks_per_node` is set, start one process per rank, or as many as the nodes fit.

    As in a training job, the ranks fill one node before they use the next.
    """
    if not cluster.job.ranks_per_node:
        cores = cluster.launcher.cpus_per_node
        on_cpu = min(max(cores, _MIN_CPU_PROCESSES), _MAX_CPU_PROCESSES)
        capacity = cluster.per_node if cluster.device == "cuda" else on_cpu
        cluster.per_node = min(capacity, _largest_divisor(ranks, capacity * len(cluster.nodes)))


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0)


def _reason_to_skip(counts: Counts, cluster: Cluster) -> str | None:
    if hosts := [node["host"] for node in cluster.nodes if not node["versions"]["torch"]]:
        return f"the ranks cannot import torch on {hosts[0]}. Install it, or set `python`."
    study, blocks = counts.study, sum(int(plan.work.sum()) for plan in counts.plans.values())
    flops = 4 * blocks * study.block**2 * study.head_dim * study.heads * study.batch_size
    seconds = flops / _CPU_FLOPS + _SHARD_OVERHEAD_S * study.ranks * len(counts.plans)
    seconds *= (study.iterations + 1) * cluster.job.launches
    if cluster.device == "cpu" and study.timing == "auto" and seconds > _MAX_CPU_S:
        minutes = count(round(seconds / 60), "minute")
        return f"it would take about {minutes} on a CPU core. Use GPUs, or set `-p timing=always`."
    return None


def times_per_rank(samples: pd.DataFrame, counts: Counts) -> pd.DataFrame:
    """One row per launch, plan and rank. Noise only adds time, so the fastest iteration is used."""
    timed = samples.dropna(subset="share")
    if timed.empty:
        return Timings().shares
    iterations = timed.groupby(["launch", "plan", "share"], sort=False)
    best = timed.loc[iterations["time_us"].idxmin()]
    rows = best.assign(
        rank=best["share"].astype(int),
        attention_ms=best["time_us"] / 1e3,
        gather_ms=iterations["gather_us"].median().to_numpy() / 1e3,
        launch_bound=best["launch_bound"].astype(bool),
    )
    # Drop a plan's launch if a rank is missing, because that rank may have been the slowest.
    has_all_ranks = rows.groupby(["launch", "plan"])["rank"].transform("size") == counts.study.ranks
    return counts.shares.merge(rows[has_all_ranks], on=["plan", "rank"])[_SHARES]
