"""What the counts and the times say, in sentences."""

from collections.abc import Iterator

import pandas as pd

from rackbook.context_parallel.counting import Counts
from rackbook.context_parallel.measuring import Timings
from rackbook.context_parallel.spec import BASELINE
from rackbook.inputs.units import format_time
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level
from rackbook.stats.comparison import compare
from rackbook.stats.variation import MIN_LAUNCHES, stragglers

_AS_PREDICTED = 0.1
_NEAR_BOUND = 1.02
_MUCH_PADDING = 0.05
_MORE_WORK = "Raise batch_size, heads or tokens."


def explain(counts: Counts, timings: Timings | None = None) -> list[Finding]:
    """The plan to use and what it gains, and with timings whether the ranks bear that out."""
    findings = [_best_plan(counts), *_padding(counts), *_coarse_blocks(counts)]
    if timings and timings.skipped:
        level: Level = "info" if counts.study.timing == "never" else "warning"
        text = f"Attention was counted and not run: {timings.skipped}"
        findings.append(Finding(level, "count-only", text))
    elif timings:
        findings += _wrong_results(timings)
        rows = timings.launches.astype({"complete": bool, "launch_bound": bool})
        rows = rows[rows["complete"] & ~rows["plan"].isin(timings.wrong)]
        findings += _launch_bound(rows)
        if len(rows := rows[~rows["launch_bound"]]):
            findings += [*_measured_gain(counts, timings, rows), _prediction(counts, timings, rows)]
        findings += _conditions(counts, timings)
    return findings


def _best_plan(counts: Counts) -> Finding:
    summary, name = counts.summary.set_index("plan"), counts.best
    best, usual = summary.loc[name], summary.loc[BASELINE]
    batches = counts.batches["batch"].nunique()
    setting = counts.setting + (f", over {batches:,} batches" if batches > 1 else "")
    if name == BASELINE:
        text = (
            f"Keep {name} for {setting}: no other plan gains on it. Its imbalance is "
            f"{best['imbalance']:.2f}, where the lower bound is {best['bound']:.2f}, and a rank "
            f"needs {best['remote_share']:.1%} of the remote keys and values."
        )
    else:
        speed = f"{best['speedup']:.2f} × as fast as" if best["speedup"] > 1.01 else "as fast as"
        text = (
            f"Use {name} for {setting}. By count its attention is {speed} {BASELINE}'s: imbalance "
            f"{best['imbalance']:.2f} against {usual['imbalance']:.2f}, where the lower bound is "
            f"{best['bound']:.2f}. A rank needs {best['remote_share']:.1%} of the remote keys and "
            f"values, against {usual['remote_share']:.1%}."
        )
    return Finding("info", "best-plan", text, [name])


def _padding(counts: Counts) -> Iterator[Finding]:
    batches = counts.batches.drop_duplicates("batch")
    if len(padded := batches[batches["padding"] > 0]):
        most, study = padded.loc[padded["padding"].idxmax()], counts.study
        which = f"{len(padded):,} of the {len(batches):,} batches are padded, the most"
        much = batches["padding"].sum() > _MUCH_PADDING * batches["tokens"].sum()
        yield Finding(
            "warning" if much else "info",
            "padded",
            f"{which if len(batches) > 1 else 'The sequence is padded'} from {most['tokens']:,} to "
            f"{most['tokens'] + most['padding']:,} tokens, so that each rank has the same number "
            f"of blocks. Padding counts as no work; a multiple of {study.ranks * study.block:,} "
            "tokens needs none.",
            padded["batch"].tolist(),
        )


def _coarse_blocks(counts: Counts) -> Iterator[Finding]:
    if "balanced" not in counts.plans:
        return
    least, plan = counts.summary["imbalance"].min(), counts.plans["balanced"]
    if least > _NEAR_BOUND:
        share = count(plan.mask.blocks // plan.ranks, "block")
        yield Finding(
            "info",
            "coarse-blocks",
            f"The best imbalance is still {least:.2f}: with {share} of queries a rank, the pieces "
            "are too coarse. Use fewer ranks, smaller blocks or longer sequences.",
        )


def _wrong_results(timings: Timings) -> Iterator[Finding]:
    if wrong := timings.wrong:
        yield Finding(
            "problem",
            "wrong-output",
            f"Under {listing(wrong)} the result, put back in order, is not the unsharded one: a "
            f"block is off by {max(timings.errors[name] for name in wrong):.1%}. Those times mean "
            "nothing. Try dtype=float32, other nodes or another torch, and report it.",
            wrong,
        )


def _launch_bound(rows: pd.DataFrame) -> Iterator[Finding]:
    if plans := rows.loc[rows["launch_bound"], "plan"].unique().tolist():
        text = f"Under {listing(plans)} the GPUs waited for the host to launch their work, so "
        text += f"those times say nothing of the plan. {_MORE_WORK}"
        yield Finding("warning", "launch-bound", text, plans)


def _measured_gain(counts: Counts, timings: Timings, rows: pd.DataFrame) -> Iterator[Finding]:
    name = counts.best
    usual, best = (rows[rows["plan"] == plan] for plan in (BASELINE, name))
    if usual.empty or best.empty:
        return
    level: Level = "info"
    attention = format_time(best["attention_ms"].median() * 1e3)
    text = f"On the typical batch ({timings.label}) attention takes {attention} under {name}"
    if name != BASELINE:
        change = compare(best["attention_ms"], usual["attention_ms"])
        predicted = counts.plans[BASELINE].imbalance / counts.plans[name].imbalance
        low, high = change.interval
        doubt = f"95% interval {low:.2f} to {high:.2f}"
        if min(len(best), len(usual)) < MIN_LAUNCHES:
            doubt = f"inconclusive below {MIN_LAUNCHES} launches"
        elif change.verdict == "inconclusive":
            doubt += ", so inconclusive"
        elif change.verdict == "better":
            level, doubt = "warning", f"{doubt}, so {BASELINE} is the faster here"
        text += f": {change.ratio:.2f} × as fast as {BASELINE} ({doubt}), where counting predicts"
        text += f" {predicted:.2f}"
    if timings.processes > 1:
        gather = format_time(rows["gather_ms"].median() * 1e3)
        text += f". Gathering all keys and values, the same under any plan, takes {gather} more"
    yield Finding(level, "measured-time", f"{text}.", [name])


def _prediction(counts: Counts, timings: Timings, rows: pd.DataFrame) -> Finding:
    plans = rows.groupby("plan")[["imbalance", "measured_imbalance"]].median()
    miss = (plans["measured_imbalance"] / plans["imbalance"] - 1).abs()
    if miss.max() <= _AS_PREDICTED:
        text = f"Measured imbalance is within {miss.max():.1%} of the counted one, and the result"
        text += f" equals the unsharded one, for {listing(rows['plan'].unique(), 9)}."
        return Finding("info", "as-predicted", text)
    name = miss.idxmax()
    text = (
        f"Under {name} the measured imbalance is {plans['measured_imbalance'][name]:.2f}, where "
        f"counting predicts {plans['imbalance'][name]:.2f}. "
    )
    if timings.shares["launch_bound"].any():
        text += f"GPUs with little work waited for the host to launch it. {_MORE_WORK}"
    elif slow := _slow_ranks(counts, timings):
        text += (
            f"Given the same work as the others, {listing(slow)} took up to "
            f"{max(slow.values()):.2f} × as long, and longer in every launch. Look for a slow or "
            "busy device."
        )
    else:
        text += (
            "No rank was shown to be slow. Counting leaves out noise, a call's fixed cost and the "
            f"dearer, partly masked blocks, which matter with little work a rank. {_MORE_WORK}"
        )
    return Finding("warning", "off-prediction", text, miss.index[miss > _AS_PREDICTED].tolist())


def _slow_ranks(counts: Counts, timings: Timings) -> dict[str, float]:
    """Only round-robin gives every rank as much work, and of one kind, so only it can tell."""
    plan = counts.plans.get("ptrr")
    if plan is None or plan.work.max() > (1 + _AS_PREDICTED) * plan.work.min():
        return {}
    shares = timings.shares.query("plan == 'ptrr' and complete")
    paces = {
        f"rank {rank} on {host}": list(own["attention_ms"] / own["work_blocks"])
        for (rank, host), own in shares.groupby(["rank", "host"])
    }
    return stragglers(paces, "lower")


def _conditions(counts: Counts, timings: Timings) -> Iterator[Finding]:
    ranks = counts.study.ranks
    if timings.processes < ranks:
        who = f"{timings.processes} processes" if timings.processes > 1 else "One process"
        text = f"{who} stood in for the {ranks:,} ranks, and timed their shares one after another."
        text += f" The time of gathering is not that of {ranks:,} ranks."
        yield Finding("info", "stand-ins", text)
    if timings.device == "cpu":
        text = "These times are a CPU's, forward only. They test the counts, and say nothing about"
        text += (
            " GPUs."
            + " Ranks outnumber cores: attention was timed in turn, and gathering was not."
            * timings.in_turn
        )
        yield Finding("info", "cpu", text)
