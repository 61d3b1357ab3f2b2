"""Findings that compare a bandwidth with its expected range."""

from collections.abc import Iterator, Sequence

from rackbook.collectives.analysis.curves import Curve, grouped
from rackbook.collectives.analysis.expectations import Expectation, may_hide_slow_network
from rackbook.collectives.analysis.verdicts import SERIOUS, Judgement, Rating
from rackbook.inputs.units import format_gb_s, format_number, format_size
from rackbook.prose import listing
from rackbook.record.findings import Finding, Level

_ASK_FOR_RATE = "Provide the total link rate per node, such as `-p link_gbit_s=3200`."


def verdict_findings(judgements: Sequence[Judgement]) -> Iterator[Finding]:
    # One collective represents the links of its series. The others are reported only if low.
    series = grouped(judgements, lambda it: it.curve.setup.series)
    leading = {
        min(own, key=lambda it: it.curve.setup.collective != "all_reduce").curve
        for own in series.values()
    }
    for judgement in sorted(judgements, key=lambda it: it.shown.margin if it.shown else 1):
        curve = judgement.curve
        if judgement.rating or judgement.usual:
            found = _own(curve, judgement.rating) if judgement.rating else _usual(judgement)
            if found.level != "info" or curve in leading:
                yield found
    for own in series.values():
        doubts = [_doubted_rate(it.curve, it.doubted) for it in own if it.doubted]
        yield from doubts[:1]
    setups = (judgement.curve.setup for judgement in judgements)
    if names := [setup.series for setup in setups if may_hide_slow_network(setup)]:
        text = (
            "On two nodes, all_reduce can use a tree that reaches up to twice the link rate, which "
            "hides a slow network. To judge the network, use more nodes or `-p NCCL_ALGO=Ring`."
        )
        yield Finding("info", "two-nodes", text, names)
    if not any(it.shown or it.doubted or it.curve.on_cpu for it in judgements) and judgements:
        text = "It is unknown whether these results are normal, because "
        yield Finding("info", "no-reference", f"{text}{judgements[0].reason}. {_ASK_FOR_RATE}")


def result_text(curve: Curve) -> str:
    """Such as "316 GB/s", with the size if that is not a plateau."""
    size = "" if curve.end.trend == "plateau" else f" at {format_size(curve.end.sizes[-1])}"
    return f"{format_gb_s(curve.end.busbw_gb_s)}{size}"


def range_text(expected: Expectation) -> str:
    low, high = format_number(expected.low_gb_s), format_number(expected.high_gb_s)
    return f"{low} GB/s or more" if low == high else f"{low} to {high} GB/s"


def usual_text(judgement: Judgement) -> str:
    return listing(
        f"{it.share:.0%} of {it.expected.basis} ({it.verdict})" for it in judgement.usual
    )


def _own(curve: Curve, rating: Rating) -> Finding:
    expected = rating.expected
    text = f"{curve.name} reaches {result_text(curve)}"
    if expected.nics > 1:
        text += f", or {format_gb_s(curve.end.busbw_gb_s / expected.nics)} per NIC"
    text += f". That is {rating.share:.0%} of {expected.basis}. "
    text += f"A healthy system reaches {range_text(expected)} at large sizes."
    code = "published" if expected.kind == "published" else "link-rate"
    if rating.verdict == "healthy":
        return Finding("info", code, text, [curve.setup.series])
    if rating.verdict == "cannot tell":
        text += f" This result is inconclusive, because {rating.reason}."
        return Finding("info", code, text, [curve.setup.series])
    is_serious = rating.verdict == "broken" or (rating.margin < SERIOUS and not curve.on_cpu)
    level: Level = "problem" if is_serious else "warning"
    return Finding(
        level, f"below-{code}", f"{text} {_remedy(curve, expected)}", [curve.setup.series]
    )


def _remedy(curve: Curve, expected: Expectation) -> str:
    if curve.on_cpu:
        return "Look for a slow link with node_pairs. On a fast link, the CPU may be the limit."
    if (curve.setup.nvlink_domains or curve.setup.nodes) == 1 or expected.kind == "published":
        return "Check `nvidia-smi nvlink --status`, the fabric manager and the NCCL settings."
    return (
        "Check the transport, and look for a slow node or NIC with node_pairs. If the link rate is "
        "wrong, set `link_gbit_s`."
    )


def _usual(judgement: Judgement) -> Finding:
    curve = judgement.curve
    text = (
        f"{curve.name} reaches {result_text(curve)}. The link rate is unknown, so this is compared "
        f"with the usual networks of this GPU model. It is {usual_text(judgement)}. {_ASK_FOR_RATE}"
    )
    if judgement.likely in ("degraded", "broken"):
        is_published = all(it.expected.kind == "published" for it in judgement.usual)
        code = "below-published" if is_published else "below-usual"
        return Finding("warning", code, text, [curve.setup.series])
    return Finding("info", "usual-networks", text, [curve.setup.series])


def _doubted_rate(curve: Curve, expected: Expectation) -> Finding:
    times = curve.end.busbw_gb_s / expected.reference_gb_s
    text = (
        f"{curve.name} reaches {result_text(curve)}, which is {times:.1f} times {expected.basis}. "
        "That is impossible, so the result was not judged by it. "
    )
    if expected.kind == "published":
        text += "Check that the log is unedited, and that all ranks took part."
        return Finding("warning", "impossible-result", text, [curve.setup.series])
    text += "Set `link_gbit_s` to the total of all NICs of a node, in Gbit/s and not in GB/s."
    return Finding("warning", "link-rate-doubtful", text, [curve.setup.series])
