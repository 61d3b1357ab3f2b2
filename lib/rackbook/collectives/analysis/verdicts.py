"""Whether each curve is healthy, degraded or broken."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import pandas as pd

from rackbook.collectives.analysis.curves import Curve, curves_of
from rackbook.collectives.analysis.expectations import (
    Expectation,
    expectation_of,
    usual_expectations,
)
from rackbook.collectives.analysis.peers import slower_runs
from rackbook.inputs.nccl_conventions import COLLECTIVES
from rackbook.inputs.units import format_gb_s
from rackbook.record.tables import typed

Verdict = Literal["healthy", "cannot tell", "degraded", "broken"]
ORDER: list[Verdict] = ["healthy", "cannot tell", "degraded", "broken"]

# Shares of the lower end of the expected range.
SERIOUS = 0.75
_BROKEN = 0.5
_BROKEN_DESPITE_CAVEAT = 0.1

_GLOO_GBIT_S = 10  # above this rate, the CPU may be slower than the link
_TOO_SMALL = "the messages are too small to fill the link"

_COLUMNS = {
    "series": "string",
    "collective": "string",
    "ranks": "Int64",
    "nodes": "Int64",
    "gpu": "string",
    "cluster": "string",
    "verdict": "string",
    "reason": "string",
    "busbw_gb_s": "float64",
    "worst_gb_s": "float64",
    "per_nic_gb_s": "float64",
    "bytes": "int64",
    "expected_low_gb_s": "float64",
    "expected_high_gb_s": "float64",
    "basis_share": "float64",
    "basis": "string",
    "likely_verdict": "string",
}


class Rating(NamedTuple):
    """A curve compared with one expected range."""

    expected: Expectation
    verdict: Verdict
    reason: str
    share: float  # of the reference
    margin: float  # the result as a share of the least that is healthy at its message size


@dataclass
class Judgement:
    curve: Curve
    verdict: Verdict
    reason: str
    rating: Rating | None  # for the curve's own hardware
    usual: list[Rating]  # for each usual network, if its own is unknown
    doubted: Expectation | None  # from a link rate that the result exceeds

    @property
    def shown(self) -> Rating | None:
        return self.rating or next(iter(self.usual), None)

    @property
    def likely(self) -> Verdict | None:
        """The mildest verdict for the usual networks, if they are all good or all bad."""
        found = {rating.verdict for rating in self.usual}
        agree = found == {"healthy"} or found <= {"degraded", "broken"}
        return min(found, key=ORDER.index) if found and agree else None


def verdicts(launches: pd.DataFrame) -> pd.DataFrame:
    """Judge each curve of a `launches`, `summary` or `read_logs` table.

    There is one row per `series` and `collective`, with `ranks`, `nodes`, `gpu` and `cluster`, and:

    verdict, reason: "healthy", "degraded", "broken" or "cannot tell", and why.
    busbw_gb_s, bytes: the plateau or the last value, and the largest message size.
    worst_gb_s: the same value in the slowest launch or cycle.
    per_nic_gb_s: `busbw_gb_s` per NIC, for a ring over a known number of NICs.
    expected_low_gb_s, expected_high_gb_s: the range of a healthy system at large sizes.
    basis, basis_share: where the range comes from, and `busbw_gb_s` as a fraction of that value.
    likely_verdict: if the link rate is unknown, the verdict on which the usual networks of the
        GPU model agree. The range and basis are then those of the fastest one.
    """
    return typed(map(_row, judge(curves_of(launches))), _COLUMNS)


def _row(judgement: Judgement) -> dict[str, object]:
    curve, setup = judgement.curve, judgement.curve.setup
    row: dict[str, object] = {
        **setup._asdict(),
        "ranks": setup.group_size or None,
        "nodes": setup.nodes or None,
        "verdict": judgement.verdict,
        "reason": judgement.reason,
        "busbw_gb_s": curve.end.busbw_gb_s,
        "worst_gb_s": min(curve.repeats, default=None),
        "bytes": curve.end.sizes[-1],
        "likely_verdict": judgement.likely,
    }
    if rating := judgement.shown:
        expected = rating.expected
        row |= {
            "per_nic_gb_s": curve.end.busbw_gb_s / expected.nics if expected.nics else None,
            "expected_low_gb_s": expected.low_gb_s,
            "expected_high_gb_s": expected.high_gb_s,
            "basis_share": rating.share,
            "basis": expected.basis + ("" if judgement.rating else ", assumed"),
        }
    return row


def judge(curves: Sequence[Curve]) -> list[Judgement]:
    slower = {run.curve for runs in slower_runs(curves) for run in runs}
    # A link rate that is impossible for one collective is wrong for the others too.
    doubted = {curve.setup.series for curve in curves if _exceeded(curve)}
    return [_judge(curve, curve in slower, curve.setup.series in doubted) for curve in curves]


def _exceeded(curve: Curve) -> Expectation | None:
    expected = expectation_of(curve)
    return expected if expected and curve.end.busbw_gb_s > 1.1 * expected.limit_gb_s else None


def _judge(curve: Curve, is_slower: bool, is_doubted: bool) -> Judgement:
    expected = None if is_doubted else expectation_of(curve)
    rating = _rate(curve, expected) if expected else None
    usual = [] if expected else [_rate(curve, option) for option in usual_expectations(curve)]
    first: tuple[Verdict, str] = (
        (rating.verdict, rating.reason)
        if rating
        else ("cannot tell", _why_unknown(curve, is_doubted))
    )
    verdict, reason = max([first, *_faults(curve, is_slower)], key=lambda it: ORDER.index(it[0]))
    return Judgement(curve, verdict, reason, rating, usual, _exceeded(curve))


def _why_unknown(curve: Curve, is_doubted: bool) -> str:
    setup = curve.setup
    if curve.has_one_rank:
        return "only one rank ran"
    if is_doubted:
        return "the result is faster than the link allows"
    if curve.on_cpu:
        return "the CPU may be the limit, and no link rate was given"
    if not setup.group_size:
        return "the log does not list all of its ranks"
    if setup.collective not in COLLECTIVES:
        return "no expected value is known for this collective"
    if (setup.nvlink_domains or setup.nodes) == 1:
        return "no published result or link rate is known for these GPUs"
    return "the link rate is unknown"


def _faults(curve: Curve, is_slower: bool) -> Iterator[tuple[Verdict, str]]:
    """What is wrong with a curve on any hardware."""
    if any(sample.wrong for sample in curve.all_samples):
        yield "broken", "it returned wrong values"
    if any(sample.failed for sample in curve.all_samples):
        yield "broken", "nccl-tests reported FAILED"
    if curve.has_one_rank:
        return
    if curve.has_collapsed:
        yield "broken", "the bandwidth collapses at large sizes"
    if found := curve.slow_repeats:
        yield "degraded", f"its slowest repeat reaches only {format_gb_s(found.worst_gb_s)}"
    if is_slower:
        yield "degraded", "it is much slower than comparable runs"
    if not curve.is_complete:
        yield "cannot tell", "the run is incomplete"


def _rate(curve: Curve, expected: Expectation) -> Rating:
    busbw = curve.end.busbw_gb_s
    margin = busbw / expected.low_gb_s / _size_allowance(curve, expected.low_gb_s)
    is_cpu_limited = curve.on_cpu and (curve.setup.link_gbit_s > _GLOO_GBIT_S or expected.caveat)
    verdict: Verdict
    if busbw >= 0.998 * expected.low_gb_s:  # both are shown with three digits
        verdict, reason = "healthy", "it reaches the expected range"
    elif margin >= 1 or curve.end.sizes[-1] < 1 << 20:
        verdict, reason = "cannot tell", _TOO_SMALL
    elif expected.caveat and (margin >= _BROKEN_DESPITE_CAVEAT or curve.on_cpu):
        verdict, reason = "cannot tell", expected.caveat
    elif margin < _BROKEN and not is_cpu_limited:
        verdict, reason = "broken", "it is far below the expected range"
    else:
        verdict, reason = "degraded", "it is below the expected range"
    return Rating(expected, verdict, reason, busbw / expected.reference_gb_s, margin)


def _size_allowance(curve: Curve, low_gb_s: float) -> float:
    """The share of its plateau that a healthy system reaches at the curve's largest size.

    A call takes a fixed time plus its size divided by the plateau. These fixed times are above
    those of the published curves, such as 90 µs on 8 B200 GPUs and 470 µs on 4 such nodes.
    """
    setup, end = curve.setup, curve.end
    if curve.on_cpu:
        fixed_us = 1000 * max(2, setup.group_size)
    else:
        fixed_us = 300 if setup.nodes == 1 else 500 + 25 * setup.group_size
    share = 1 / (1 + fixed_us * low_gb_s * 1e3 / end.sizes[-1])
    # Below 1 GiB, a flat part may only be the limit of an algorithm for small messages.
    if end.trend == "plateau" and end.sizes[-1] > 0.99 * (1 << 30):
        share = max(share, end.gain**-3)
    return 1 if share > 0.97 else share
