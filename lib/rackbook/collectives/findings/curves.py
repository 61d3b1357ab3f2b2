"""Findings about curves of bandwidth by message size."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median

import pandas as pd

from rackbook.collectives.analysis.curves import Curve, curves_of
from rackbook.collectives.analysis.tables import UNKNOWN
from rackbook.collectives.findings.logs import separate_copies
from rackbook.collectives.findings.references import reference_findings
from rackbook.inputs.units import format_number, format_size, format_time
from rackbook.prose import count, listing
from rackbook.record import shared_findings
from rackbook.record.findings import Finding, at_most
from rackbook.stats.variation import MIN_LAUNCHES

_SLOWER = 0.8  # of the median of comparable runs


def explain(launches: pd.DataFrame) -> list[Finding]:
    """Return the findings about a `launches`, `summary` or `read_logs` table.

    They cover wrong values, the plateau, latency, dips, repeatability, and whether the bandwidth
    is normal. Crashes and the transport are not in the table. `measure` returns those findings.
    """
    all_curves = curves_of(launches)
    curves = [curve for curve in all_curves if not curve.has_one_rank]
    mixed = launches["source"][launches["mixed"]].unique() if "mixed" in launches else []
    return at_most(
        [
            *map(separate_copies, mixed),
            *_wrong_values(all_curves),
            *_one_rank([curve for curve in all_curves if curve.has_one_rank]),
            *_slower_runs(curves),
            *_plateaus(curves),
            *reference_findings(curves),
            *_small_sizes(curves),
            *_dips(curves),
            *_repeatability(curves),
        ]
    )


def _gb_s(value: float) -> str:
    return f"{format_number(value)} GB/s"


def _list_values(values: Sequence[tuple[Curve, float]], show: Callable[[float], str]) -> str:
    """List the value of each curve. A collective with many curves gets a range instead."""
    by_collective = defaultdict(list)
    for curve, value in values:
        by_collective[curve.collective].append((curve, value))
    parts = []
    for collective, own in by_collective.items():
        numbers = [value for _, value in own]
        if len(own) > 3:
            span = f"{show(min(numbers))} to {show(max(numbers))} for {collective}"
            parts.append(f"{span} (median {show(median(numbers))}, {len(own)} runs)")
        else:
            parts += [f"{show(value)} for {curve.name}" for curve, value in own]
    return listing(parts, 10)


def _wrong_values(curves: list[Curve]) -> Iterator[Finding]:
    for curve in curves:
        rows = curve.all_rows[curve.all_rows["wrong"].fillna(0) > 0]
        if sizes := sorted(rows["bytes"].unique()):
            text = (
                f"{curve.name} returned {count(int(rows['wrong'].sum()), 'wrong value')} at "
                f"{listing(map(format_size, sizes))}. Data is being corrupted, so do not train on "
                "these nodes. To find the faulty node, repeat the test on each half of the nodes."
            )
            yield Finding("problem", "wrong-values", text, sizes)
    if unchecked := [curve.name for curve in curves if curve.all_rows["wrong"].isna().all()]:
        text = f"Wrong values were not counted for {listing(unchecked, 3)}."
        yield Finding("info", "unchecked", f"{text} Run a recent nccl-tests with -c 1.")


def _one_rank(curves: list[Curve]) -> Iterator[Finding]:
    if series := list(dict.fromkeys(curve.series for curve in curves)):
        text = f"{listing(series)}: only one rank ran, so no link was measured. Use more ranks."
        if pd.isna(curves[0].setup["mean_time_us"]):  # the results come from nccl-tests
            text += " If you started several ranks, rebuild nccl-tests with MPI=1."
        yield Finding("warning", "one-rank", text, series)


def _plateaus(curves: list[Curve]) -> Iterator[Finding]:
    def values(*trends: str) -> str:
        ends = [(curve, curve.end.busbw_gb_s) for curve in curves if curve.end.trend in trends]
        return _list_values(ends, _gb_s)

    if flat := values("plateau"):
        yield Finding("info", "plateau", f"Bus bandwidth reaches a plateau of {flat}.")
    if rising := values("rising", "unknown"):
        text = f"Some curves have no plateau yet. At the largest size they reach {rising}."
        yield Finding("info", "no-plateau", f"{text} Measure larger sizes to find the plateau.")
    if falling := values("falling"):
        text = (
            f"Some curves have no plateau: they fall at the largest sizes. They end at {falling}."
        )
        yield Finding("info", "no-plateau", text)


def _small_sizes(curves: list[Curve]) -> Iterator[Finding]:
    if latencies := [(curve, curve.latency_us) for curve in curves if curve.latency_us]:
        text = f"The latency of small messages is {_list_values(latencies, format_time)}."
        yield Finding("info", "latency-floor", text)
    if halves := [(curve, curve.half_bytes) for curve in curves if curve.half_bytes]:
        text = "The message size that reaches half of the plateau bandwidth is "
        text += f"{_list_values(halves, format_size)}. Combine smaller messages where you can."
        yield Finding("info", "half-plateau", text)
    bound = [(curve, curve.rows["bytes"][curve.rows["launch_bound"]]) for curve in curves]
    if largest := [(curve, sizes.max()) for curve, sizes in bound if len(sizes)]:
        text = "Some sizes are limited by the CPU's launch overhead and not by the link. "
        text += f"This affects sizes up to {_list_values(largest, format_size)}."
        text += "" if largest[0][0].on_cpu else " To remove it, try `-p cuda_graph=true`."
        yield Finding("info", "launch-bound", text, sorted({s for _, own in bound for s in own}))


def _dips(curves: list[Curve]) -> Iterator[Finding]:
    dips, sizes = [], set()
    for curve in curves:
        if curve.dip:
            size, before = curve.dip
            low, high = (curve.by_size["busbw_gb_s"].get(at, float("nan")) for at in curve.dip)
            dips.append(
                f"{curve.name} drops from {_gb_s(high)} at {format_size(before)} to {_gb_s(low)} "
                f"at {format_size(size)}"
            )
            sizes.add(size)
    if dips:
        text = f"Some larger messages get less bandwidth than smaller ones: {listing(dips, 4)}. "
        if on_cpu := curves[0].on_cpu:
            text += "This is common on CPUs, when buffers exceed a cache or ranks wait for a core."
        else:
            text += "If this repeats, look for congestion, or try another NCCL_ALGO or NCCL_PROTO."
        yield Finding("info" if on_cpu else "warning", "dip", text, sorted(sizes))


def _repeatability(curves: list[Curve]) -> Iterator[Finding]:
    yield from shared_findings.unstable(
        {curve.name: curve.spread or 0 for curve in curves},
        "Bus bandwidth at the largest sizes",
        "Stop other work on these nodes, or raise `iterations` and `launches`.",
        [c.collective for c in curves if (c.spread or 0) > shared_findings.UNSTABLE_SPREAD],
    )
    if incomplete := [curve for curve in curves if not curve.all_rows["complete"].all()]:
        sizes = _list_values([(c, c.by_size.index.max()) for c in incomplete], format_size)
        yield shared_findings.incomplete("info", f"The largest size measured is {sizes}.")
    if curves and all(curve.rows["launch"].nunique() < MIN_LAUNCHES for curve in curves):
        yield shared_findings.few_launches()


def _slower_runs(curves: list[Curve]) -> Iterator[Finding]:
    """Find runs that are much slower than others with the same collective and hardware."""
    comparable = defaultdict(list)
    for curve in curves:
        setup = curve.setup[["collective", "gpu", "group_size", "nodes", "dtype", "reduction"]]
        if setup.notna().all() and setup["dtype"] and curve.collective != UNKNOWN:
            comparable[tuple(setup)].append(curve)
    for peers in comparable.values():
        rates = pd.concat([peer.by_size["busbw_gb_s"] for peer in peers], axis=1, ignore_index=True)
        slow = []
        for index, curve in enumerate(peers):
            others = rates.drop(columns=index).median(axis=1).dropna()
            if len(shared := others.index.intersection(curve.by_size.index)):
                own, usual = rates[index][shared.max()], others[shared.max()]
                if own < _SLOWER * usual:
                    slow.append((own / usual, curve, own, usual, shared.max()))
        if slow:
            slow.sort(key=lambda entry: entry[0])
            _, worst, own, usual, size = slow[0]
            reference = "in the other run" if len(peers) == 2 else "in the median of the other runs"
            text = (
                f"{worst.collective} is slow in {worst.series}. It reaches {_gb_s(own)} at "
                f"{format_size(size)}, compared with {_gb_s(usual)} {reference}. "
            )
            if rest := [f"{curve.series} ({share:.0%})" for share, curve, *_ in slow[1:]]:
                text += f"Other slow runs, as a percentage of the median: {listing(rest, 10)}. "
            text += "Compare the transports, settings and nodes of the runs."
            yield Finding("warning", "slower-run", text, [curve.series for _, curve, *_ in slow])
