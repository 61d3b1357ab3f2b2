"""Findings that say whether a bandwidth is normal."""

from collections.abc import Iterator

from rackbook.collectives.analysis.curves import Curve
from rackbook.collectives.analysis.references import compare_with_link, compare_with_published
from rackbook.inputs.units import format_number, format_size
from rackbook.record.findings import Finding, Level

_LEVELS: dict[str, Level] = {"low": "warning", "faulty": "problem"}


def reference_findings(curves: list[Curve]) -> list[Finding]:
    # all_reduce represents the links of its series. Other collectives are reported only if low.
    has_all_reduce = {curve.series for curve in curves if curve.collective == "all_reduce"}
    findings: list[Finding] = []
    for curve in curves:
        findings += _published(curve)
        if curve.collective == "all_reduce" or curve.series not in has_all_reduce:
            findings += _link_rate(curve)
        elif not curve.on_cpu:  # Gloo does not use rings for the other collectives
            findings += [finding for finding in _link_rate(curve) if finding.level != "info"]
    if findings or all(curve.on_cpu for curve in curves):
        return findings
    text = (
        "It is unknown whether these results are normal, because no published result or link rate "
        "applies to them. Provide the total link rate per node, such as `-p link_gbit_s=3200`."
    )
    return [Finding("info", "no-reference", text)]


def _published(curve: Curve) -> Iterator[Finding]:
    for published, (verdict, busbw, share, size) in compare_with_published(curve):
        kind = "pass mark" if published.pass_mark else "result"
        text = (
            f"{curve.name} reaches {format_number(busbw)} GB/s at {format_size(size)}. That is "
            f"{share:.0%} of the {published.busbw_gb_s} GB/s {kind} published for "
            f"{published.system} at {format_size(published.bytes)} ({published.source})."
        )
        if verdict == "inconclusive":
            text += f" For a conclusive result, measure up to {format_size(published.bytes)}."
        elif verdict != "normal":
            cause = "the GPU links and NCCL settings" if published.nodes == 1 else "the network"
            text += f" If your system is of the same kind, this is too low. Check {cause}."
        code = "below-published" if verdict in _LEVELS else "published"
        yield Finding(_LEVELS.get(verdict, "info"), code, text, [curve.series])


def _link_rate(curve: Curve) -> Iterator[Finding]:
    if not (link := compare_with_link(curve)):
        return
    text = (
        f"{curve.name} reaches {format_number(link.busbw_gb_s)} GB/s. That is {link.share:.0%} of "
        f"the link rate of {curve.setup['link_gbit_s']:,g} Gbit/s."
    )
    if link.share > 1:
        text += " Tree algorithms, in-switch reduction and faster links inside a node allow this."
    elif link.verdict == "inconclusive":
        text += " There is no plateau yet. For a conclusive result, measure larger sizes."
    elif link.verdict != "normal":
        text += " This is too low. Check the transport, and look for a slow node or link."
        text += " If the link rate is wrong, set `link_gbit_s`."
    code = "below-link-rate" if link.verdict in _LEVELS else "link-rate"
    yield Finding(_LEVELS.get(link.verdict, "info"), code, text, [curve.series])
