"""The one-sentence answer to "How fast are the collectives?"."""

import re
from collections import Counter
from collections.abc import Sequence

import pandas as pd

from rackbook.collectives.analysis.curves import Curve, curve_name, curves_of
from rackbook.collectives.analysis.references import compare_with_link, compare_with_published
from rackbook.inputs.units import format_number, format_size
from rackbook.record.findings import Finding

_LEADS = {  # the findings that an answer starts with, most serious first
    "wrong-values": "A collective returned wrong values",
    "run-died": "At least one run stopped early",
    "separate-copies": "The ranks ran separate tests instead of one",
    "unreadable-run": "At least one run could not be read",
    "transport-sockets": "NCCL used TCP sockets between nodes",
    "slow-group": "At least one node or rail is slower than the others",
    "below-published": "Bandwidth is below the published value",
    "below-link-rate": "At least one collective is well below the link rate",
    "slower-run": "At least one run is much slower than comparable runs",
    "shared-gpu": "Several ranks shared a GPU",
    "transport-detour": "NCCL sent data through host memory",
}


def answer(launches: pd.DataFrame, findings: Sequence[Finding]) -> str:
    """Say in one sentence how fast the collectives are, starting with the most serious finding.

    launches: a `launches`, `summary` or `read_logs` table.
    findings: those of `measure` and of `explain`.
    """
    lead = _lead(findings)
    result = _result(curves_of(launches), is_faulty=bool(lead))
    return f"{lead}; {result}." if lead else re.sub("^the ", "The ", f"{result}.")


def _lead(findings: Sequence[Finding]) -> str | None:
    problems = {finding.code for finding in findings if finding.level == "problem"}
    codes = problems or {finding.code for finding in findings if finding.level == "warning"}
    leads = (text for code, text in _LEADS.items() if code in codes)
    return next(leads, "A problem was found" if problems else None)


def _result(all_curves: list[Curve], is_faulty: bool) -> str:
    if not (curves := [curve for curve in all_curves if not curve.has_one_rank]):
        reason = "only one rank ran" if all_curves else "no size has a result"
        return f"the bandwidth is unknown, because {reason}"
    # all_reduce is the usual benchmark. Without it, take the collective with the most runs.
    runs = Counter(curve.collective for curve in curves)
    collective = "all_reduce" if "all_reduce" in runs else max(runs, key=runs.__getitem__)
    curves = [curve for curve in curves if curve.collective == collective]
    if len(curves) == 1:
        return _single_result(curves[0], is_faulty)
    values = sorted(curve.end.busbw_gb_s for curve in curves)
    return (
        f"{curve_name(collective, None)} reaches a bus bandwidth of {format_number(values[0])} to "
        f"{format_number(values[-1])} GB/s in {len(curves):,} runs"
    )


def _single_result(curve: Curve, is_faulty: bool) -> str:
    end, ranks = curve.end, curve.setup["group_size"]
    value = f"{format_number(end.busbw_gb_s)} GB/s"
    value += "" if end.trend == "plateau" else f" at {format_size(end.sizes[-1])}"
    # Next to a fault, a good comparison would sound like a healthy result.
    shown = ("low", "faulty") if is_faulty else ("low", "faulty", "normal")
    published, link = list(compare_with_published(curve)), compare_with_link(curve)
    if conclusive := [pair for pair in published if pair[1].verdict in shown]:
        reference, result = conclusive[0]
        value = f"{format_number(result.busbw_gb_s)} GB/s at {format_size(result.bytes)}"
        kind = "pass mark" if reference.pass_mark else "result"
        verdict = f", which is {result.share:.0%} of the published {kind} for this hardware"
    elif link and link.verdict in shown:
        verdict = f", which is {link.share:.0%} of the link rate"
    elif end.trend in ("rising", "falling"):
        verdict = f", and the bandwidth is still {end.trend} at that size"
    elif is_faulty or curve.on_cpu:
        verdict = ""
    elif published or link:
        verdict = ", but larger sizes are needed to tell whether that is normal"
    else:
        verdict = ", but there is no link rate or published result to compare that with"
    where = "" if pd.isna(ranks) else f" on {ranks:,} {'CPU ' if curve.on_cpu else ''}ranks"
    return f"{curve.name} reaches a bus bandwidth of {value}{where}{verdict}"
