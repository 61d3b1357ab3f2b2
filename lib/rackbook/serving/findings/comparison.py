"""Findings that compare deployments, and warnings about comparisons that are not fair."""

import shlex
from collections.abc import Iterator

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import listing
from rackbook.record.findings import Finding
from rackbook.record.shared_findings import few_launches
from rackbook.serving.analysis import frontier
from rackbook.serving.analysis.points import valid
from rackbook.serving.findings.phrases import loads
from rackbook.stats.variation import MIN_LAUNCHES

_LENGTHS = ["input_tokens", "output_tokens"]
_MAX_LENGTH_RATIO = 1.25  # between deployments that run the same workload
_MAX_LENGTH_RATIO_OF_LOADS = 2  # wider, because a low load may sample few prompts of a dataset
_MIN_SPEED_RATIO = 1.03  # a narrower range of speeds is not reported


def comparison(summary: pd.DataFrame, has_limits: bool) -> Iterator[Finding]:
    points = valid(summary).dropna(subset=frontier.SPEED)
    if points["deployment"].nunique() < 2:
        return
    by, unit = frontier.throughput_column(summary)
    if unknown := list(summary.loc[summary["gpus"].isna(), "deployment"].unique()):
        example = ",".join(f"{name}=8" for name in unknown[:2])
        example = example if shlex.quote(example) == example else "NAME=8,OTHER=16"
        text = (
            f"The GPU count of {listing(unknown)} is unknown. Deployments are therefore compared "
            "by total throughput, which favours those with more GPUs. Set every count, as in "
            f"`-p gpus={example}`."
        )
        yield Finding("warning", "gpus-unknown", text, unknown)
    yield from _unlike_deployments(points)

    margin = frontier.margin(summary)
    verdicts = list(_within_limits(points, by, unit, margin)) if has_limits else []
    verdicts += _by_speed(points, by, unit, margin)
    yield from verdicts
    if points["launches"].min() < MIN_LAUNCHES and any(v.code != "level" for v in verdicts):
        yield few_launches()


def _within_limits(points: pd.DataFrame, by: str, unit: str, margin: float) -> Iterator[Finding]:
    if (best := frontier.ranking(points[points["meets_limits"].fillna(False)], by, margin)).empty:
        return
    names = list(best.loc[best["leads"], "deployment"])
    text, top = f"Within the latency limits, {listing(names)}", format_number(best[by].iloc[0])
    if names[1:]:
        yield Finding("info", "level", f"{text} are tied, at about {top} {unit}.", names)
        return
    others = [f"{format_number(row[by])} for {row['deployment']}" for _, row in best[1:].iterrows()]
    text += f" has the highest throughput: {top} {unit} at {loads(best.head(1))}"
    if others:
        text += f", compared with {listing(others, 3)}."
    else:
        text += ". No other deployment is known to meet the limits."
    yield Finding("info", "best-within-limits", text, names)


def _by_speed(points: pd.DataFrame, by: str, unit: str, margin: float) -> Iterator[Finding]:
    leads = list(frontier.leads(points, by, margin))
    for lead in [lead for lead in leads if lead.high > _MIN_SPEED_RATIO * lead.low] or leads[:1]:
        low, high, speed, best = map(format_number, (lead.low, lead.high, lead.speed, lead.best))
        text = f"At {low}" if low == high else f"From {low} to {high}"
        text += f" tokens/s per user, {listing(lead.names)}"
        if lead.names[1:]:
            yield Finding("info", "level", f"{text} are tied.", lead.names)
            continue
        text += f" has the highest throughput. At {speed} tokens/s per user it serves {best} {unit}"
        if lead.runner_up:
            text += f", compared with {format_number(lead.runner_up)} for the next best deployment."
        else:
            text += ". No other deployment reaches that speed."
        yield Finding("info", "wins", text, lead.names)


def _unlike_deployments(points: pd.DataFrame) -> Iterator[Finding]:
    lengths = points.groupby("deployment", sort=False)[_LENGTHS].median()
    differences = _ranges(lengths, _MAX_LENGTH_RATIO)
    if len(models := points["model"].dropna().unique()) > 1:
        differences.append(f"the models {listing(models, 4)}")
    if differences:
        text = (
            f"The deployments ran different workloads ({'; '.join(differences)}), so their "
            "results are not directly comparable."
        )
        yield Finding("warning", "unlike-workloads", text, lengths.index)


def unlike_loads(name: str, summary: pd.DataFrame) -> Iterator[Finding]:
    if differences := _ranges(valid(summary)[_LENGTHS], _MAX_LENGTH_RATIO_OF_LOADS):
        text = (
            f"{name}: its loads ran different workloads ({'; '.join(differences)}), so its curve "
            "and conclusions mix them. Put the files of each workload in a separate folder."
        )
        yield Finding("warning", "unlike-workloads", text, [name])


def _ranges(lengths: pd.DataFrame, factor: float) -> list[str]:
    return [
        f"{column.min():,.0f} to {column.max():,.0f} {name.replace('_', ' ')}"
        for name, column in lengths.items()
        if column.max() > factor * column.min()
    ]
