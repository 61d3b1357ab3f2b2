"""Findings about curves of bandwidth by message size."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

import pandas as pd

from rackbook.collectives.analysis.curves import Curve, curves_of, grouped
from rackbook.collectives.analysis.peers import kind_of, slower_runs
from rackbook.collectives.analysis.verdicts import judge
from rackbook.collectives.findings.logs import separate_copies
from rackbook.collectives.findings.verdicts import verdict_findings
from rackbook.inputs.units import format_gb_s, format_size, format_time
from rackbook.prose import count, listing
from rackbook.record import shared_findings
from rackbook.record.findings import Finding, Level, at_most
from rackbook.stats.variation import MIN_LAUNCHES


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
            *_collapses(curves),
            *_slow_repeats(curves),
            *_slower_runs(curves),
            *_plateaus(curves),
            *verdict_findings(judge(curves)),
            *_small_sizes(curves),
            *_dips(curves),
            *_repeatability(curves),
        ]
    )


def _list_values(values: Sequence[tuple[Curve, float]], show: Callable[[float], str]) -> str:
    """List the value of each curve. Many curves of one kind get a range instead."""
    kinds = grouped(values, lambda pair: kind_of(pair[0]))
    has_several_systems = len({(cluster, *rest) for cluster, _, *rest in kinds}) > 1
    parts = []
    for (cluster, collective, gpu, ranks, _), own in kinds.items():
        numbers = [value for _, value in own]
        if len(own) > 3:
            span = f"{show(min(numbers))} to {show(max(numbers))} for {collective}"
            span += f" on {ranks} × {gpu} of {cluster}" if has_several_systems and gpu else ""
            parts.append(f"{span} (median {show(median(numbers))}, {len(own)} runs)")
        else:
            parts += [f"{show(value)} for {curve.name}" for curve, value in own]
    return listing(parts, 10)


def _wrong_values(curves: list[Curve]) -> Iterator[Finding]:
    for curve in curves:
        samples = [sample for sample in curve.all_samples if sample.wrong]
        if sizes := sorted({sample.bytes for sample in samples}):
            wrong = sum(sample.wrong or 0 for sample in samples)
            text = (
                f"{curve.name} returned {count(wrong, 'wrong value')} at "
                f"{listing(map(format_size, sizes))}. Data is being corrupted, so do not train on "
                "these nodes. To find the faulty node, repeat the test on each half of the nodes."
            )
            yield Finding("problem", "wrong-values", text, sizes)
    if unchecked := [c.name for c in curves if all(s.wrong is None for s in c.all_samples)]:
        text = f"Wrong values were not counted for {listing(unchecked, 3)}."
        yield Finding("info", "unchecked", f"{text} Run a recent nccl-tests with -c 1.")


def _collapses(curves: list[Curve]) -> Iterator[Finding]:
    for curve in (curve for curve in curves if curve.has_collapsed):
        peak, last = curve.peak_bytes, max(curve.busbw)
        text = (
            f"{curve.name} collapses at large sizes, from {format_gb_s(curve.busbw[peak])} at "
            f"{format_size(peak)} to {format_gb_s(curve.busbw[last])} at {format_size(last)}. "
            "An average over the sizes hides this. Check the NICs and switches for errors and "
            "congestion."
        )
        yield Finding("problem", "collapse", text, [curve.setup.series])


def _slow_repeats(curves: list[Curve]) -> Iterator[Finding]:
    for curve in curves:
        if found := curve.slow_repeats:
            text = (
                f"{curve.name} is slow in {found.slow:,} of its {found.repeats:,} repeats at "
                f"{format_size(found.bytes)}. The worst reaches {format_gb_s(found.worst_gb_s)}, "
                f"and the best {format_gb_s(found.best_gb_s)}. Look for throttling, link errors "
                "and other jobs."
            )
            is_serious = found.slow > 1 and found.worst_gb_s < found.best_gb_s / 2
            level: Level = "problem" if is_serious else "warning"
            yield Finding(level, "slow-repeats", text, [curve.setup.series])


def _one_rank(curves: list[Curve]) -> Iterator[Finding]:
    if series := list(dict.fromkeys(curve.setup.series for curve in curves)):
        text = f"{listing(series)}: only one rank ran, so no link was measured. Use more ranks."
        if not curves[0].setup.mean_time_us:  # the results come from nccl-tests
            text += " If you started several ranks, rebuild nccl-tests with MPI=1."
        yield Finding("warning", "one-rank", text, series)


def _plateaus(curves: list[Curve]) -> Iterator[Finding]:
    def values(*trends: str) -> str:
        ends = [(curve, curve.end.busbw_gb_s) for curve in curves if curve.end.trend in trends]
        return _list_values(ends, format_gb_s)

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
    bound = [(curve, [s.bytes for s in curve.samples if s.launch_bound]) for curve in curves]
    if largest := [(curve, max(sizes)) for curve, sizes in bound if sizes]:
        text = "Some sizes are limited by the CPU's launch overhead and not by the link. "
        text += f"This affects sizes up to {_list_values(largest, format_size)}."
        text += "" if largest[0][0].on_cpu else " To remove it, try `-p cuda_graph=true`."
        yield Finding("info", "launch-bound", text, sorted({s for _, own in bound for s in own}))


def _dips(curves: list[Curve]) -> Iterator[Finding]:
    dips, sizes = [], set()
    for curve in curves:
        if curve.dip:
            size, before = curve.dip
            low, high = (curve.busbw.get(at, float("nan")) for at in curve.dip)
            dips.append(
                f"{curve.name} drops from {format_gb_s(high)} at {format_size(before)} to "
                f"{format_gb_s(low)} at {format_size(size)}"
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
        [c.setup.collective for c in curves if (c.spread or 0) > shared_findings.UNSTABLE_SPREAD],
    )
    if incomplete := [curve for curve in curves if not curve.is_complete]:
        sizes = _list_values([(c, max(c.busbw)) for c in incomplete], format_size)
        yield shared_findings.incomplete("info", f"The largest size measured is {sizes}.")
    if curves and all(len({s.launch for s in curve.samples}) < MIN_LAUNCHES for curve in curves):
        yield shared_findings.few_launches()


def _slower_runs(curves: list[Curve]) -> Iterator[Finding]:
    for worst, *rest in slower_runs(curves):
        curve = worst.curve
        reference = "the other run" if worst.peers == 1 else "the median of the other runs"
        text = (
            f"{curve.setup.collective} is slow in {curve.setup.series}. It reaches "
            f"{format_gb_s(curve.busbw[worst.bytes])} at {format_size(worst.bytes)}, compared with "
            f"{format_gb_s(worst.usual_gb_s)} in {reference}. "
        )
        if others := [f"{run.curve.setup.series} ({run.share:.0%})" for run in rest]:
            text += f"Other slow runs, as a percentage of the median: {listing(others, 10)}. "
        text += "Compare the transports, settings and nodes of the runs."
        yield Finding("warning", "slower-run", text, [r.curve.setup.series for r in (worst, *rest)])
