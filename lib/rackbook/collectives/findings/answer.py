"""The one-sentence answer to "How fast are the collectives?"."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from rackbook.collectives.analysis.curves import curves_of, grouped
from rackbook.collectives.analysis.expectations import may_hide_slow_network
from rackbook.collectives.analysis.verdicts import ORDER, Judgement, Verdict, judge
from rackbook.collectives.findings.verdicts import range_text, result_text, usual_text
from rackbook.prose import listing
from rackbook.record.findings import Finding

# Findings that decide the verdict although the table of results does not show them, worst first.
_LEADS: dict[str, tuple[Verdict, str]] = {
    "wrong-values": ("broken", "a collective returned wrong values"),
    "run-died": ("broken", "at least one run stopped early"),
    "transport-sockets": ("degraded", "NCCL used TCP sockets between nodes"),
    "network-error": ("degraded", "NCCL reported network errors"),
    "slow-group": ("degraded", "at least one node or rail is slower than the others"),
    "transport-detour": ("degraded", "NCCL sent data through host memory"),
    "separate-copies": ("cannot tell", "the ranks ran separate tests instead of one"),
    "unreadable-run": ("cannot tell", "at least one run could not be read"),
    "damaged-log": ("cannot tell", "at least one log is damaged"),
    "shared-gpu": ("cannot tell", "several ranks shared a GPU"),
}
# These are normal on some hardware, such as a cluster without RDMA.
_NEED_A_REFERENCE = ("transport-sockets", "transport-detour")


def answer(launches: pd.DataFrame, findings: Sequence[Finding]) -> str:
    """Give the verdict in one sentence, with the bandwidth, its expected range and the basis.

    The sentence starts with "Healthy", "Degraded", "Broken" or "Cannot tell".

    launches: a `launches`, `summary` or `read_logs` table.
    findings: those of `measure` and of `explain`.
    """
    judgements = judge(curves_of(launches))
    series = grouped(judgements, lambda it: it.curve.setup.series)
    leaders = list(map(_leader, series.values()))
    worst = max(leaders, key=_severity, default=None)
    verdict: Verdict = worst.verdict if worst else "cannot tell"
    parts = []
    if lead := _lead(findings, worst):
        verdict = max(verdict, lead[0], key=ORDER.index)
        parts.append(lead[1])
    if leaders[1:]:
        counts = Counter(leader.verdict for leader in leaders)
        tally = listing(f"{counts[it]:,} {it}" for it in reversed(ORDER) if counts[it])
        tally = tally.replace("cannot tell", "inconclusive")
        parts.append(f"{len(leaders):,} runs were judged ({tally})")
    opening = verdict.capitalize()
    is_explained = bool(lead and lead[0] == verdict)
    if verdict == "cannot tell" and worst and worst.likely and not lead and worst.curve.is_complete:
        opening += f" without the link rate, but probably {worst.likely}"
        is_explained = True
    parts.append(_result(worst, bool(lead), is_explained) if worst else "no size has a result")
    return f"{opening}: {'; '.join(parts)}."


def _severity(judgement: Judgement) -> tuple[int, int, float]:
    shown = judgement.shown
    likely = ORDER.index(judgement.likely or "cannot tell")
    return ORDER.index(judgement.verdict), likely, -shown.margin if shown else 0


def _leader(own: list[Judgement]) -> Judgement:
    """The curve that represents a series. One that cannot be judged does not hide the others."""

    def priority(it: Judgement) -> tuple[int, int, bool]:
        order = [None, "cannot tell", "healthy", "degraded", "broken"]
        is_usual_benchmark = it.curve.setup.collective == "all_reduce"
        return order.index(it.verdict), order.index(it.likely), is_usual_benchmark

    leader = max(own, key=priority)
    unfinished = (it for it in own if not it.curve.is_complete)
    return next(unfinished, leader) if leader.verdict == "healthy" else leader


def _lead(findings: Sequence[Finding], worst: Judgement | None) -> tuple[Verdict, str] | None:
    problems = {finding.code for finding in findings if finding.level == "problem"}
    warnings = {finding.code for finding in findings if finding.level == "warning"}
    for code, (verdict, text) in _LEADS.items():
        if code in problems:
            return verdict, text
    for code, (verdict, text) in _LEADS.items():
        if code in warnings:
            return "cannot tell" if code in _NEED_A_REFERENCE else verdict, text
    is_explained = worst and worst.verdict in ("degraded", "broken")
    return ("degraded", "a problem was found") if problems and not is_explained else None


def _result(judgement: Judgement, has_lead: bool, is_explained: bool) -> str:
    curve, setup = judgement.curve, judgement.curve.setup
    rating = judgement.shown if judgement.verdict == "cannot tell" else judgement.rating
    if curve.has_one_rank:
        return "the bandwidth is unknown, because only one rank ran"
    text = f"{curve.name} reaches a bus bandwidth of {result_text(curve)}"
    if setup.group_size:
        text += f" on {setup.group_size:,} {'CPU ' if curve.on_cpu else ''}ranks"
    # Next to a fault, a good comparison would sound like a healthy result.
    is_faulty = has_lead or judgement.verdict in ("degraded", "broken")
    if judgement.usual[1:] and not judgement.likely and not is_faulty:
        text += f", which is {usual_text(judgement)}"
    elif rating and not (is_faulty and rating.verdict in ("healthy", "cannot tell")):
        text += f", which is {rating.share:.0%} of {rating.expected.basis}"
        text += f"; the expected range is {range_text(rating.expected)}"
    own = judgement.rating
    if own and own.reason == judgement.reason and own.verdict != "cannot tell":
        is_explained = True
    if not is_explained:
        text += f", but {judgement.reason}"
    if may_hide_slow_network(setup) and "healthy" in (judgement.verdict, judgement.likely):
        text += "; on two nodes, this can hide a slow network unless NCCL_ALGO=Ring is set"
    return text
