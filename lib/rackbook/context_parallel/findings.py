"""The answer and the findings: which plan to use, and whether the timings confirm the counts."""

from collections.abc import Iterator

import pandas as pd

from rackbook.context_parallel.analysis.counting import Counts, summary_of
from rackbook.context_parallel.analysis.summary import best_plan
from rackbook.context_parallel.measuring import Timings
from rackbook.context_parallel.spec import BASELINE
from rackbook.errors import UsageError
from rackbook.inputs.units import format_number
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level
from rackbook.record.shared_findings import measured_on_cpu
from rackbook.stats.comparison import compare
from rackbook.stats.variation import MIN_LAUNCHES, stragglers

_PREDICTION_TOLERANCE = 0.1
_MAX_FINE_IMBALANCE = 1.02
_MAX_PADDING_SHARE = 0.05
_MORE_WORK = "Increase `batch_size`, `heads` or `tokens`."
_VERDICTS = {  # "worse" means that the baseline was slower than the best plan
    "worse": "and it ran faster",
    "same": "and the two ran about equally fast",
    "inconclusive": "but the timing is inconclusive",
}


def answer(counts: Counts | pd.DataFrame, timings: Timings | None = None) -> str:
    """Say in one sentence which plan to use. The arguments are those of `explain`."""
    _check_pair(counts, timings)
    name, advice = _advice(summary_of(counts))
    if timings and timings.wrong:
        plans, error = listing(timings.wrong), max(timings.errors.values())
        return f"Sharded attention gave wrong output with {plans} (an error of up to {error:.1%})."
    if timings and timings.ended_early:
        return f"The timing did not finish, but the block counts are complete and favour `{name}`."
    times = _times(timings) if timings else {}
    if not timings or name == BASELINE or not {name, BASELINE} <= times.keys():
        return f"{advice}."
    assert isinstance(counts, Counts)
    verdict = compare(times[name], times[BASELINE]).verdict
    medians = f"{_median(times[name])} compared with {_median(times[BASELINE])}"
    speedups = "{:.2f}× measured and {:.2f}× predicted".format(*_speedups(counts, times))
    measured = f"on the typical batch ({speedups} for that batch; {medians}; {timings.hardware})"
    if verdict == "better":
        return f"Block counts favour `{name}`, but it ran slower than `{BASELINE}` {measured}."
    if (batches := counts.study.batch_count) > 1:
        advice += f" over all {batches:,} batches"
    return f"{advice}, {_VERDICTS[verdict]} {measured}."


def explain(counts: Counts | pd.DataFrame, timings: Timings | None = None) -> list[Finding]:
    """Return the findings: the plan to use, and whether the measured times confirm the counts.

    counts: the result of `count`. Its `summary` or `batches` table also works, but gives only the
        `best-plan` finding.
    timings: the result of `measure`, if any.
    """
    _check_pair(counts, timings)
    if not isinstance(counts, Counts):
        return [_best_plan(summary_of(counts))]
    findings = [_best_plan(counts.summary), *_padding(counts), *_coarse_blocks(counts)]
    if timings and timings.skipped:
        level: Level = "info" if counts.study.timing == "never" else "warning"
        findings.append(Finding(level, "count-only", timings.why_empty))
    elif timings:
        rows = _valid_launches(timings)
        findings += [*_wrong_output(timings), *_launch_bound(rows)]
        if len(rows := rows[~rows["launch_bound"]]):
            findings += [*_measured_time(counts, timings, rows), _prediction(counts, timings, rows)]
        findings += _conditions(counts, timings)
    return findings


def _check_pair(counts: object, timings: object) -> None:
    if timings is not None and not (isinstance(counts, Counts) and isinstance(timings, Timings)):
        raise UsageError(
            "to explain timings, pass the results of `count` and `measure`, not tables."
        )


def _valid_launches(timings: Timings) -> pd.DataFrame:
    return timings.launches.query("complete and correct_output")


def _times(timings: Timings) -> dict[str, pd.Series]:
    """Each plan's attention times in ms, from the launches that can be used to compare plans."""
    rows = _valid_launches(timings).query("not launch_bound")
    return {str(name): times for name, times in rows.groupby("plan")["attention_ms"]}


def _speedups(counts: Counts, times: dict[str, pd.Series]) -> tuple[float, float]:
    """The best plan's measured and predicted speedups, both on the typical batch."""
    measured = times[BASELINE].median() / times[counts.best].median()
    return measured, counts.plans[BASELINE].imbalance / counts.plans[counts.best].imbalance


def _median(times_ms: pd.Series) -> str:
    return f"{format_number(times_ms.median())} ms"


def _advice(summary: pd.DataFrame) -> tuple[str, str]:
    """The best plan's name, and a sentence without its full stop that recommends it."""
    name = best_plan(summary)
    best, baseline = (summary.set_index("plan").loc[plan] for plan in (name, BASELINE))
    if name == BASELINE:
        reason = f"no plan is clearly better by block count (imbalance {best['imbalance']:.2f})"
        return name, f"Keep `{name}`, PyTorch's default: {reason}"
    gain = f"its predicted speedup over `{BASELINE}` (PyTorch's default) is {best['speedup']:.2f}×"
    if best["speedup"] <= 1.01:
        gain = f"it is predicted to be about as fast as `{BASELINE}` (PyTorch's default)"
        if best["remote_share"] < baseline["remote_share"]:
            gain += " with less communication"
    return name, f"Use the `{name}` plan: {gain}"


def _best_plan(summary: pd.DataFrame) -> Finding:
    name, advice = _advice(summary)
    best, baseline = (summary.set_index("plan").loc[plan] for plan in (name, BASELINE))
    text = (
        f"{advice}. Its imbalance is {best['imbalance']:.2f} (lower bound: {best['bound']:.2f}), "
        f"and a rank needs {best['remote_share']:.1%} of the remote keys and values."
    )
    if name != BASELINE:
        values = f"{baseline['imbalance']:.2f} and {baseline['remote_share']:.1%}"
        text += f" For `{BASELINE}`, these values are {values}."
    return Finding("info", "best-plan", text, [name])


def _padding(counts: Counts) -> Iterator[Finding]:
    batches = counts.batches.drop_duplicates("batch")
    if len(padded := batches[batches["padding"] > 0]):
        most, study = padded.loc[padded["padding"].idxmax()], counts.study
        which = f"{len(padded):,} of the {len(batches):,} batches are padded, in the worst case"
        is_large = batches["padding"].sum() > _MAX_PADDING_SHARE * batches["tokens"].sum()
        yield Finding(
            "warning" if is_large else "info",
            "padded",
            f"{which if len(batches) > 1 else 'The sequence is padded'} from {most['tokens']:,} to "
            f"{most['tokens'] + most['padding']:,} tokens, so that each rank has the same number "
            "of blocks. Padding is not counted as work. To avoid it, use a multiple of "
            f"{study.ranks * study.block:,} tokens.",
            padded["batch"].tolist(),
        )


def _coarse_blocks(counts: Counts) -> Iterator[Finding]:
    lowest, plan = counts.summary["imbalance"].min(), counts.plans.get("balanced")
    if plan and lowest > _MAX_FINE_IMBALANCE:
        text = (
            f"Even the best plan has an imbalance of {lowest:.2f}, because each rank has only "
            f"{count(plan.mask.blocks // plan.ranks, 'query block')}. Use fewer ranks, smaller "
            "blocks or longer sequences."
        )
        yield Finding("info", "coarse-blocks", text)


def _wrong_output(timings: Timings) -> Iterator[Finding]:
    if wrong := timings.wrong:
        text = (
            f"With {listing(wrong)}, the output differs from unsharded attention by up to "
            f"{max(timings.errors[name] for name in wrong):.1%} in one block. Ignore those times. "
            "Try `-p dtype=float32`, other nodes or another version of torch, and report the fault."
        )
        yield Finding("problem", "wrong-output", text, wrong)


def _launch_bound(rows: pd.DataFrame) -> Iterator[Finding]:
    if plans := rows.loc[rows["launch_bound"], "plan"].unique().tolist():
        text = (
            f"With {listing(plans)}, the GPUs waited for the CPU to launch kernels, so those times "
            f"cannot be used to compare plans. {_MORE_WORK}"
        )
        yield Finding("warning", "launch-bound", text, plans)


def _measured_time(counts: Counts, timings: Timings, rows: pd.DataFrame) -> Iterator[Finding]:
    name, times = counts.best, _times(timings)
    if not {name, BASELINE} <= times.keys():
        return
    level: Level = "info"
    text = f"With `{name}`, attention on the typical batch takes {_median(times[name])}"
    text += f" ({timings.label})."
    if name != BASELINE:
        change = compare(times[name], times[BASELINE])
        measured, predicted = _speedups(counts, times)
        low, high = change.interval
        certainty = f"95% interval of the mean: {low:.2f} to {high:.2f}"
        if min(len(times[name]), len(times[BASELINE])) < MIN_LAUNCHES:
            certainty = f"inconclusive with fewer than {MIN_LAUNCHES} launches"
        elif change.verdict == "inconclusive":
            certainty += ", which is inconclusive"
        elif change.verdict == "better":
            level, certainty = "warning", f"{certainty}, so `{BASELINE}` is faster here"
        text += (
            f" Its speedup over `{BASELINE}` is {measured:.2f}× ({certainty}). "
            f"The block counts of this batch predict {predicted:.2f}×."
        )
    if timings.processes > 1:
        nodes = timings.shares["host"].nunique()
        where = f"across {nodes:,} nodes" if nodes > 1 else "within one node"
        text += f" Gathering the keys and values {where} adds {_median(rows['gather_ms'])} with"
        text += " any plan."
    yield Finding(level, "measured-time", text, [name])


def _prediction(counts: Counts, timings: Timings, rows: pd.DataFrame) -> Finding:
    plans = rows.groupby("plan")[["imbalance", "measured_imbalance"]].median()
    error = (plans["measured_imbalance"] / plans["imbalance"] - 1).abs()
    if error.max() <= _PREDICTION_TOLERANCE:
        text = (
            f"For {listing(rows['plan'].unique(), 9)}, the measured imbalance is within "
            f"{error.max():.1%} of the prediction, and the output matches unsharded attention."
        )
        return Finding("info", "as-predicted", text)
    name = error.idxmax()
    text = (
        f"With `{name}`, the measured imbalance is {plans['measured_imbalance'][name]:.2f}, but "
        f"the block counts predict {plans['imbalance'][name]:.2f}. "
    )
    if timings.shares["launch_bound"].any():
        text += f"GPUs with little work waited for the CPU to launch kernels. {_MORE_WORK}"
    elif slow := _slow_ranks(counts, timings):
        text += (
            f"In every launch, {listing(slow)} took longer than the other ranks for the same work "
            f"(up to {max(slow.values()):.2f} times as long). Look for a slow or busy device."
        )
    else:
        text += (
            "The timings do not indicate a slow rank. The counts ignore noise, the fixed cost per "
            "call and the extra cost of partly masked blocks, which all matter when ranks have "
            f"little work. {_MORE_WORK}"
        )
    subjects = error.index[error > _PREDICTION_TOLERANCE].tolist()
    return Finding("warning", "off-prediction", text, subjects)


def _slow_ranks(counts: Counts, timings: Timings) -> dict[str, float]:
    """Compare the ranks under `ptrr`, the only plan that gives them the same mix of blocks."""
    plan = counts.plans.get("ptrr")
    if plan is None or plan.work.max() > (1 + _PREDICTION_TOLERANCE) * plan.work.min():
        return {}
    shares = timings.shares.query("plan == 'ptrr' and complete")
    ms_per_block = {
        f"rank {rank} on {host}": list(rows["attention_ms"] / rows["work_blocks"])
        for (rank, host), rows in shares.groupby(["rank", "host"])
    }
    return stragglers(ms_per_block, "lower")


def _conditions(counts: Counts, timings: Timings) -> Iterator[Finding]:
    if timings.processes < (ranks := counts.study.ranks):
        text = (
            f"There were fewer processes ({timings.processes}) than ranks ({ranks:,}), so each "
            "process timed the shards of several ranks, one after another. The gather time does "
            f"not apply to {ranks:,} ranks."
        )
        yield Finding("info", "stand-ins", text)
    if timings.device == "cpu":
        detail = "Only the forward pass was timed."
        if timings.in_turn:
            detail += " With so few cores, attention was timed one rank at a time."
        yield measured_on_cpu(detail)
