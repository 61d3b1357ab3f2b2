"""Measuring the training steps on a run's ranks, or estimating their compute without a GPU."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.gpu_models import find_model
from rackbook.launch import links
from rackbook.launch.rank.hardware import free_memory
from rackbook.record.findings import Finding
from rackbook.record.tables import typed
from rackbook.run import Run
from rackbook.training import analysis, findings
from rackbook.training.memory import fitting
from rackbook.training.spec import Training
from rackbook.training.workload import Workload

_USUAL_LINK_GBIT_S = 400  # per rank
_OPTIMIZER_BYTES = 28  # per parameter, AdamW reads four float32 values and writes three
_COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter"]


@dataclass
class Measurement:
    tables: dict[str, pd.DataFrame]
    findings: list[Finding]


def measure(spec: Training, run: Run, baseline: pd.DataFrame | None = None) -> Measurement:
    """Train on the ranks of `run`. If `spec.gpu` is set, estimate the compute time instead.

    baseline: times of collectives from `read_baseline`. Default: measure them.

    The result has the `findings` of the correctness checks, and these `tables`:

    workload: one row, with the model, the batch, the ranks and the hardware.
    summary: one row per parallelism, with `step_ms`, `compute_ms`, `tokens_per_s` and `mfu`.
    steps: the time and the loss of each step.
    ranks: the compute time of each rank.
    collectives: the time of each collective, by layout and message size.
    metrics: the values that comparisons and rules read.
    """
    if spec.baseline and baseline is None:
        raise UsageError("pass the result of `read_baseline` as the argument `baseline`.")
    if baseline is None:
        return _train(spec, run, None)
    baseline = _usable(baseline)
    return _estimate(spec, run, baseline) if spec.gpu else _train(spec, run, baseline)


def _usable(baseline: pd.DataFrame) -> pd.DataFrame:
    rows = baseline[baseline["collective"].isin(_COLLECTIVES)].query("ranks > 1 and nodes > 0")
    if rows.empty:
        raise UsageError(
            f"baseline: it has no result of {', '.join(_COLLECTIVES)} with all ranks in one group. "
            "Measure one of them on at least two ranks."
        )
    if rows["on_cpu"].nunique() > 1:
        raise UsageError("baseline: it mixes results from CPUs and GPUs. Use only one kind.")
    return rows


def _train(spec: Training, run: Run, baseline: pd.DataFrame | None) -> Measurement:
    with run.measuring():
        cluster = run.cluster()
        nodes, per_node = len(cluster.nodes), cluster.per_node
        work = spec.workload(cluster.device, per_node)
        gpus = [gpu for node in cluster.nodes for gpu in node["gpus"][:per_node]]
        on_gpu = work.device == "cuda"
        memory = min(gpu["memory_bytes"] for gpu in gpus) if on_gpu else free_memory() // per_node
        parallelisms = fitting(spec, work.device, nodes, per_node, memory)
    run.raise_if_failed()

    arguments = {
        "workload": vars(work),
        "parallelisms": parallelisms,
        "collectives": _cases(work, parallelisms, nodes) if baseline is None else [],
        "warmup": spec.warmup,
        "iterations": spec.iterations,
    }
    # With several threads per rank, the step time would depend on how they share the cores.
    env = {} if on_gpu else {"OMP_NUM_THREADS": "1"}
    samples = run.launch("rackbook.training.worker:main", arguments, env=env)
    if analysis.of_kind(samples, "compute").empty:
        run.raise_if_failed()

    models = {find_model(gpu["name"]) for gpu in gpus}
    model = models.pop() if on_gpu and len(models) == 1 and work.dtype == "bfloat16" else None
    setup = _setup(spec, work, nodes, links.node_gbit_s(run.environment))
    setup |= {"hardware": run.hardware, "memory_bytes": memory}
    setup["peak_tflop_s"] = model.peak_tflop_s if model else float("nan")
    collectives = analysis.collective_table(samples) if baseline is None else baseline
    tables = _tables(setup, samples, collectives)
    found = list(findings.of_samples(samples, tables["steps"], run.job.launches))
    return Measurement(tables, [*found, *findings.of_inputs(spec, work, parallelisms, baseline)])


def _cases(work: Workload, parallelisms: list[str], nodes: int) -> list[dict[str, Any]]:
    """The distinct collectives of a step, and a small message of each kind."""
    sent = [message for name in parallelisms for message in work.messages(name, nodes)]
    small = [message._replace(bytes=analysis.LATENCY_BYTES) for message in sent]
    distinct = {(it.collective, it.ranks, it.nodes, it.bytes): it for it in [*small, *sent]}
    names = ("collective", "group", "ranks", "nodes", "bytes")
    return [{name: getattr(message, name) for name in names} for message in distinct.values()]


def _estimate(spec: Training, run: Run, baseline: pd.DataFrame) -> Measurement:
    gpu = find_model(str(spec.gpu))
    assert gpu  # the spec has checked it
    largest = baseline.sort_values(["nodes", "ranks"]).iloc[-1]
    nodes = run.job.nodes or int(largest["nodes"])
    per_node = run.job.ranks_per_node or int(largest["ranks"] // largest["nodes"])
    work = spec.workload("cuda", per_node)
    run.environment["imported"] = f"a forecast for {gpu.name} GPUs"

    flops = work.flops_per_token * work.tokens_per_rank
    forward_ms = flops / 3 / (spec.efficiency * gpu.peak_tflop_s * 1e9)
    rows = []
    for name in spec.parallelisms:
        moved = _OPTIMIZER_BYTES * work.parameters / work.shards(name, nodes)
        phases = {
            "forward_ms": forward_ms,
            "backward_ms": forward_ms * (3 if work.checkpointing else 2),
            "optimizer_ms": moved / (gpu.peak_memory_gb_s * 1e6),
        }
        rows.append({"parallelism": name, **phases, "compute_ms": sum(phases.values())})
    unmeasured = dict.fromkeys(["step_ms", "peak_memory_bytes"], float("nan"))
    launches = pd.DataFrame(rows).assign(launch=0, complete=True, **unmeasured)

    setup = _setup(spec, work, nodes, None)
    setup |= {"hardware": gpu.name, "memory_bytes": gpu.memory_gb << 30}
    setup["peak_tflop_s"] = gpu.peak_tflop_s
    tables = _tables(setup, pd.DataFrame(), baseline, launches)
    return Measurement(tables, list(findings.of_inputs(spec, work, spec.parallelisms, baseline)))


def _setup(spec: Training, work: Workload, nodes: int, detected: float | None) -> dict[str, Any]:
    return {
        "model": spec.model if isinstance(spec.model, str) else "custom",
        "parameters": work.parameters,
        **vars(work),
        "nodes": nodes,
        "tokens_per_rank": work.tokens_per_rank,
        "tokens_per_step": work.tokens_per_rank * work.ranks_per_node * nodes,
        "flops_per_token": float(work.flops_per_token),
        "link_gbit_s": spec.link_gbit_s or detected or _USUAL_LINK_GBIT_S * work.ranks_per_node,
        "measured": not spec.gpu,
    }


def _tables(
    setup: dict[str, Any],
    samples: pd.DataFrame,
    collectives: pd.DataFrame,
    estimated: pd.DataFrame | None = None,
) -> dict[str, pd.DataFrame]:
    steps = analysis.step_table(samples)
    launches = analysis.launch_table(samples, steps) if estimated is None else estimated
    return {
        "workload": pd.DataFrame([setup]),
        "summary": analysis.summary_table(launches, setup),
        "steps": steps,
        "ranks": analysis.rank_table(samples, setup["device"]),
        "collectives": typed(collectives, analysis.COLLECTIVE_COLUMNS),
        "metrics": analysis.metric_table(launches, setup),
    }
