"""Findings that several topics report, so that each has one threshold and one wording."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rackbook.prose import listing
from rackbook.record.findings import Finding, Level
from rackbook.stats.variation import MIN_LAUNCHES

# Twice the default tolerance of `rackbook compare`. Such a spread hides a change of that size.
UNSTABLE_SPREAD = 0.1


def unstable(
    spreads: Mapping[str, float], quantity: str, remedy: str, subjects: Sequence[Any] | None = None
) -> Iterator[Finding]:
    """Warn about cases whose launches disagree.

    `spreads` maps the name of each case to its `stats.variation.spread`. `quantity` starts the
    sentence, as in "Throughput". The subjects are the unstable cases, unless others are given.
    """
    cases = [case for case, spread in spreads.items() if spread > UNSTABLE_SPREAD]
    if cases:
        worst = max(spreads[case] for case in cases)
        amount = f"up to {worst:.0%}" if cases[1:] else f"{worst:.0%}"
        text = f"{quantity} varies between launches by {amount} ({listing(cases)})."
        yield Finding(
            "warning", "unstable", f"{text} {remedy}", cases if subjects is None else subjects
        )


def measured_on_cpu(detail: str = "") -> Finding:
    text = f"These results were measured on CPUs, and do not predict GPU performance. {detail}"
    return Finding("info", "cpu", text.strip())


def incomplete(level: Level, detail: str = "") -> Finding:
    text = f"A launch ended early. Its results are kept and marked as incomplete. {detail}"
    return Finding(level, "incomplete", text.strip())


def few_launches() -> Finding:
    text = (
        f"Some results come from fewer than {MIN_LAUNCHES} launches, so their repeatability is "
        "unknown. Small differences between them may be noise."
    )
    return Finding("info", "few-launches", text)
