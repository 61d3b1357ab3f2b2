"""The findings of a training run, and its one-sentence answer."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.inputs.units import format_number, format_time
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level, at_most
from rackbook.record.shared_findings import incomplete, measured_on_cpu, unstable
from rackbook.stats.variation import spread
from rackbook.training.analysis import of_kind, with_rates
from rackbook.training.forecast import MARGIN, Tables, predict_step, setup_of
from rackbook.training.spec import Training
from rackbook.training.workload import Workload

_FAULTY_SLOWDOWN = 1.1  # healthy GPUs of one model can differ by several percent
_MAX_ERROR = 0.15
_TIE = 1.02  # parallelisms whose steps are this close count as equally fast
# The finding for each `basis` of the forecast that rests on an assumption.
_ASSUMPTIONS: dict[str, tuple[Level, str, str]] = {
    "link rate": (
        "warning",
        "assumed-network",
        "No collective between nodes was measured. The forecast for several nodes assumes links of "
        "{link_gbit_s:,.10g} Gbit/s per node, and no more speed than inside a node. Measure on two "
        "nodes, or set `baseline` or `link_gbit_s`.",
    ),
    "other sizes": (
        "warning",
        "unmeasured-sizes",
        "Some messages of this model are far outside the sizes that were measured, so their times "
        "are uncertain. Use a baseline that covers the sizes in the `messages` table.",
    ),
    "other collective": (
        "info",
        "missing-collective",
        "Not all of all_reduce, all_gather and reduce_scatter were measured. A missing one is "
        "assumed to reach the bus bandwidth of another.",
    ),
    "network only": (
        "info",
        "no-single-node",
        "No collective inside a node was measured, so it is assumed to be as slow as between "
        "nodes. The forecasts for one node and for hsdp may be too slow.",
    ),
}


def _time(milliseconds: float) -> str:
    return format_time(milliseconds * 1e3)


def of_samples(samples: pd.DataFrame, steps: pd.DataFrame, launches: int) -> Iterator[Finding]:
    """Check that the model really trained."""
    if samples.loc[samples["complete"], "launch"].nunique() < launches:
        yield incomplete("warning")
    for (name, _), own in steps.groupby(["parallelism", "launch"]):
        first, *later = own.sort_values("step")["loss"]
        if not np.isfinite([first, *later]).all():
            text = (
                f"The loss under {name} is not finite, so its times are not those of real "
                "training. Check the GPUs with node_health, and the network with collectives."
            )
            yield Finding("problem", "loss-not-finite", text, [name])
        elif later and min(later) >= first:
            text = (
                f"The loss under {name} did not fall on a repeated batch, so the gradients or the "
                "updates are wrong. Check the network with collectives."
            )
            yield Finding("problem", "loss-not-falling", text, [name])
    for (name, _), own in of_kind(samples, "state").groupby(["parallelism", "launch"]):
        if own["checksum"].nunique() > 1:
            agreeing = own.groupby("checksum")["rank"].transform("size")
            odd = own[agreeing <= len(own) / 2]  # without a majority, any rank may be wrong
            hosts = sorted(set(odd["host"]), key=natural)
            text = (
                f"After training under {name}, the ranks have different weights. Data was "
                f"corrupted in a collective or in memory. Check {listing(hosts)} "
                f"({count(len(odd), 'rank')}: {listing(odd['rank'])})."
            )
            yield Finding("problem", "replicas-differ", text, hosts)


def of_inputs(
    spec: Training, work: Workload, measured: Sequence[str], baseline: pd.DataFrame | None
) -> Iterator[Finding]:
    """Say what was left out or assumed."""
    if skipped := [name for name in spec.parallelisms if name not in measured]:
        text = f"The model does not fit in memory under {listing(skipped)}, so that was not run."
        yield Finding("info", "does-not-fit", text, skipped)
    if baseline is not None and baseline["on_cpu"].any() != (work.device == "cpu"):
        kinds = ("GPUs", "CPUs") if work.device == "cpu" else ("CPUs", "GPUs")
        text = (
            f"The baseline is from {kinds[0]}, but the compute time is from {kinds[1]}, so the "
            "forecast describes no real cluster. To forecast for GPUs without having one, use "
            "nccl-tests logs and `-p gpu=H100`."
        )
        yield Finding("warning", "baseline-mismatch", text)
    if spec.gpu:
        text = (
            f"No step was measured. The compute time assumes {spec.efficiency:.0%} of the "
            f"{spec.gpu}'s peak. If you know the model's MFU on one node without "
            "checkpointing, set `efficiency` to it."
        )
        yield Finding("warning", "forecast-only", text)
    if work.device == "cpu":
        yield measured_on_cpu("Each rank uses one thread, and the collectives use Gloo.")
    elif spec.model == "tiny":
        text = (
            "The tiny model is limited by launch overhead on a GPU, so its MFU and forecast say "
            "little about a real job. Use `-p model=8B`."
        )
        yield Finding("warning", "tiny-model", text)


def _with_forecast(tables: Tables, setup: dict[str, Any]) -> Tables:
    """Only the notebook makes a full forecast. Without one, predict just the run's own nodes."""
    if "forecast" in tables:
        return tables
    summary = tables["summary"].dropna(subset="compute_ms", ignore_index=True)
    steps = (predict_step(tables, name, setup["nodes"]) for name in summary["parallelism"])
    forecast = with_rates(pd.DataFrame(steps), setup)
    summary = summary.assign(error_share=forecast["step_ms"] / summary["step_ms"] - 1)
    return {**tables, "summary": summary, "forecast": forecast}


def explain(tables: Tables) -> list[Finding]:
    """Name slow ranks and the fastest parallelism, and say how far the forecast can be trusted.

    `tables` is `measure(...).tables`, or `rackbook.load(folder).tables` for a saved run.
    """
    setup = setup_of(tables)
    tables = _with_forecast(tables, setup)
    summary, forecast = tables["summary"], tables["forecast"].query("bandwidth_scale == 1")
    launches = tables["metrics"].query("metric == 'step_ms'").groupby("case")["value"]
    spreads = {name: spread(list(values)) for name, values in launches}
    return at_most(
        [
            *_slow_ranks(tables["ranks"], setup),
            *_errors(summary),
            *unstable(spreads, "The step time", "Measure on idle nodes, or raise `iterations`."),
            *_assumptions(forecast, setup),
            *_fastest_measured(tables, setup["nodes"]),
            *_fastest_forecast(forecast),
        ]
    )


def _slow_ranks(ranks: pd.DataFrame, setup: dict[str, Any]) -> Iterator[Finding]:
    slow = ranks.loc[ranks["is_slow"].astype(bool)].drop_duplicates("rank")
    for host, own in slow.sort_values("slowdown", ascending=False).groupby("host", sort=False):
        worst, names = own["slowdown"].max(), [f"rank {rank}" for rank in sorted(own["rank"])]
        level: Level = "problem" if worst >= _FAULTY_SLOWDOWN else "warning"
        causes = "other processes" if setup["device"] == "cpu" else "GPU throttling"
        text = (
            f"Compute on {host} ({listing(names)}) takes {worst - 1:.0%} longer than on a typical "
            f"rank, and all ranks wait for the slowest one. Check the node for {causes}."
        )
        yield Finding(level, "slow-rank", text, [host, *names])


def _errors(summary: pd.DataFrame) -> Iterator[Finding]:
    wrong = summary[summary["error_share"].abs() > _MAX_ERROR]
    if len(wrong):
        errors = listing(f"{it.error_share:+.0%} for {it.parallelism}" for it in wrong.itertuples())
        text = (
            f"The predicted step differs from the measured one by {errors}, so expect a similar "
            "error in the forecast. Usual causes are other load on the nodes, very short steps, "
            "and a baseline that no longer describes this network."
        )
        yield Finding("warning", "prediction-error", text, list(wrong["parallelism"]))


def _assumptions(forecast: pd.DataFrame, setup: dict[str, Any]) -> Iterator[Finding]:
    for basis, (level, code, text) in _ASSUMPTIONS.items():
        if basis in set(forecast["basis"]):
            yield Finding(level, code, text.format(**setup))
    fits = forecast.groupby("parallelism")["fits"].any()
    if names := list(fits.index[~fits]):
        text = (
            f"Under {listing(names)}, the model does not fit in memory on up to "
            f"{count(forecast['nodes'].max(), 'node')}. fsdp with checkpointing needs the least."
        )
        yield Finding("info" if fits.any() else "warning", "does-not-fit", text, names)


def _fastest(code: str, place: str, times: pd.Series, close: pd.Series) -> Iterator[Finding]:
    """`times` has the step of each parallelism. `close` marks those that may be the fastest."""
    if len(times := times.sort_values()) > 1:
        best = [name for name in times.index if close[name]]
        verdict = "are about equally fast" if best[1:] else "is fastest"
        steps = listing(f"{name} {_time(step_ms)}" for name, step_ms in times.items())
        yield Finding("info", code, f"{place}: {listing(best)} {verdict} ({steps}).", best)


def _fastest_measured(tables: Tables, nodes: int) -> Iterator[Finding]:
    steps = tables["steps"].query("step >= 0").groupby("parallelism")["step_ms"]
    close = steps.quantile(0.25) <= _TIE * steps.quantile(0.75).min()
    times = tables["summary"].set_index("parallelism")["step_ms"].dropna()
    return _fastest("fastest-measured", f"Measured on {count(nodes, 'node')}", times, close)


def _fastest_forecast(forecast: pd.DataFrame) -> Iterator[Finding]:
    nodes = forecast["nodes"].max()
    largest = forecast[forecast["fits"] & (forecast["nodes"] == nodes)]
    times = largest.set_index("parallelism")["step_ms"]
    close = times <= (1 + MARGIN) * times.min()
    return _fastest("fastest-forecast", f"Forecast for {count(nodes, 'node')}", times, close)


def answer(tables: Tables, checks: Sequence[Finding] = ()) -> str:
    """Say in one sentence how long the fastest step takes, and what limits it.

    `tables` is as for `explain`. `checks` are the findings of `measure`.
    """
    if any(finding.level == "problem" for finding in checks):
        return "The model did not train correctly, so do not rely on its step time."
    setup = setup_of(tables)
    tables = _with_forecast(tables, setup)
    forecast = tables["forecast"].query("bandwidth_scale == 1")
    here = forecast[forecast["nodes"] == setup["nodes"]]
    if setup["measured"]:
        rows = tables["summary"].merge(here[["parallelism", "limit"]])
        # The measured step overrules a prediction from a baseline that is too fast.
        rows.loc[rows["exposed_ms"] > rows["compute_ms"], "limit"] = "network"
    elif (fitting := forecast[forecast["fits"]]).empty:
        return f"The {setup['model']} model does not fit on any of the forecast node counts."
    else:
        distance = (fitting["nodes"] - setup["nodes"]).abs()
        rows = fitting[fitting["nodes"] == fitting.loc[distance.idxmin(), "nodes"]]
    best = rows.loc[rows["step_ms"].idxmin()]
    unit = "CPU rank" if setup["device"] == "cpu" else "GPU"
    rates = f"{format_number(best['tokens_per_s'] / best['ranks'])} tokens/s per {unit}"
    if pd.notna(best["mfu"]):
        rates += f", {best['mfu']:.0%} MFU"
    limit = "compute" if best["limit"] == "compute" else "the network"
    if limit != "compute" and best["nodes"] == 1:
        limit = "communication inside the node"
    slow = tables["ranks"].loc[tables["ranks"]["is_slow"].astype(bool), "host"].unique()
    return (
        f"A step of the {setup['model']} model on {count(best['ranks'], unit)} "
        f"{'takes' if setup['measured'] else 'is forecast to take'} {_time(best['step_ms'])} under "
        f"{best['parallelism']} ({rates}), and is limited by {limit}"
        + (f"; compute is also slow on {listing(slow, 3)}." if len(slow) else ".")
    )
