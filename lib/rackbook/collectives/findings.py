"""What the curves say, in sentences."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median

import pandas as pd

from rackbook.collectives import normal
from rackbook.collectives.curves import Curve, curves_of
from rackbook.inputs.units import format_number, format_size, format_time
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, at_most
from rackbook.stats.variation import MIN_LAUNCHES

_UNSTABLE = 0.1
_SLOWER = 0.8


def explain(launches: pd.DataFrame) -> list[Finding]:
    """The findings of a measurement's `launches` table."""
    everything = curves_of(launches)
    several = len({curve.series for curve in everything}) > 1

    def name(curve: Curve) -> str:
        what = "the unknown collective" if curve.collective == "unknown" else curve.collective
        return f"{what} in {curve.series}" if several else what

    curves = [curve for curve in everything if not curve.alone]
    return at_most(
        [
            *_wrong_values(everything, name),
            *_one_rank([curve for curve in everything if curve.alone]),
            *_slower_series(curves),
            *_ends(curves, name),
            *_is_it_normal(curves, name),
            *_small_sizes(curves, name),
            *_dips(curves, name),
            *_stability(curves, name),
        ]
    )


Namer = Callable[[Curve], str]


def _gb_s(value: float) -> str:
    return f"{format_number(value)} GB/s"


def _percent(value: float) -> str:
    return f"{value:.0%}"


def _figures(
    values: Sequence[tuple[Curve, float]], name: Namer, show: Callable[[float], str]
) -> str:
    """Each curve's figure, or the range of a collective that has many curves."""
    alike = defaultdict(list)
    for curve, value in values:
        alike[curve.collective].append((curve, value))
    parts = []
    for collective, own in alike.items():
        numbers = [value for _, value in own]
        if len(own) > 3:
            span = f"{show(min(numbers))} to {show(max(numbers))}"
            parts.append(
                f"{span} for {collective} (median {show(median(numbers))}, {len(own)} runs)"
            )
        else:
            parts += [f"{show(value)} for {name(curve)}" for curve, value in own]
    return listing(parts, 10)


def _wrong_values(curves: list[Curve], name: Namer) -> Iterator[Finding]:
    for curve in curves:
        rows = curve.all_rows[curve.all_rows["wrong"].fillna(0) > 0]
        if sizes := sorted(rows["bytes"].unique()):
            yield Finding(
                "problem",
                "wrong-values",
                f"{name(curve)} gave {count(int(rows['wrong'].sum()), 'wrong value')}, at "
                f"{listing(map(format_size, sizes))}. Data is being corrupted: do not train here. "
                "Halve the set of nodes until you find where.",
                sizes,
            )
    if unchecked := [curve for curve in curves if curve.all_rows["wrong"].isna().all()]:
        text = f"There is no count of wrong values for {listing(map(name, unchecked), 3)}."
        yield Finding("info", "unchecked", f"{text} A current nccl-tests gives one with -c 1.")


def _one_rank(curves: list[Curve]) -> Iterator[Finding]:
    if series := list(dict.fromkeys(curve.series for curve in curves)):
        text = f"{listing(series)}: one rank ran alone, so no link was measured and the figures "
        text += "mean nothing. Use more ranks."
        if curves[0].about[["mean_time_us"]].isna().all():  # they are nccl-tests' figures
            text += " If it was started on several, it was built without MPI: rebuild with MPI=1."
        yield Finding("warning", "one-rank", text, series)


def _ends(curves: list[Curve], name: Namer) -> Iterator[Finding]:
    def figures(*shapes: str) -> str:
        ends = [(curve, curve.end.busbw_gb_s) for curve in curves if curve.end.shape in shapes]
        return _figures(ends, name, _gb_s)

    if level := figures("level"):
        yield Finding("info", "plateau", f"Bus bandwidth reaches a plateau of {level}.")
    if rising := figures("rising", "short"):
        text = f"No plateau is reached yet, with {rising} at the largest size."
        yield Finding("info", "no-plateau", f"{text} Measure larger sizes to find it.")
    if falling := figures("falling"):
        text = f"There is no plateau where bandwidth falls at the largest sizes, to {falling}."
        yield Finding("info", "no-plateau", text)


def _is_it_normal(curves: list[Curve], name: Namer) -> Iterator[Finding]:
    # all_reduce speaks for the links where it was measured; the rest are named only when low.
    spoken = {curve.series for curve in curves if curve.collective == "all_reduce"}
    found: list[Finding] = []
    for curve in curves:
        found += normal.against_published(curve, name(curve))
        quiet = curve.series in spoken and curve.collective != "all_reduce"
        if not (quiet and curve.about["gpu"] == "CPU"):  # Gloo's other algorithms are no rings
            links = normal.against_link(curve, name(curve))
            found += [finding for finding in links if not quiet or finding.level != "info"]
    yield from found
    if not found and any(curve.about["gpu"] != "CPU" for curve in curves):
        yield Finding(
            "info",
            "no-reference",
            "Whether this is normal is inconclusive: we know no published figure for this "
            "hardware, nor a link rate that applies. Give a node's rate with -p link_gbit_s=3200.",
        )


def _small_sizes(curves: list[Curve], name: Namer) -> Iterator[Finding]:
    if floors := [(curve, curve.floor_us) for curve in curves if curve.floor_us]:
        text = f"The latency floor is {_figures(floors, name, format_time)}."
        yield Finding("info", "latency-floor", text)
    if halves := [(curve, curve.half_bytes) for curve in curves if curve.half_bytes]:
        text = f"Half of the plateau takes {_figures(halves, name, format_size)}."
        yield Finding("info", "half-plateau", f"{text} Smaller messages are worth fusing.")
    bound = [(curve, curve.rows["bytes"][curve.rows["launch_bound"]]) for curve in curves]
    if largest := [(curve, sizes.max()) for curve, sizes in bound if len(sizes)]:
        remedy = "" if largest[0][0].about["gpu"] == "CPU" else " Try -p cuda_graph=true."
        yield Finding(
            "info",
            "launch-bound",
            f"The host's launch cost, not the link, sets the time of some sizes, up to "
            f"{_figures(largest, name, format_size)}. They are drawn hollow.{remedy}",
            sorted({size for _, sizes in bound for size in sizes}),
        )


def _dips(curves: list[Curve], name: Namer) -> Iterator[Finding]:
    dips, sizes = [], set()
    for curve in curves:
        if curve.dip:
            size, before = curve.dip
            low, high = (curve.by_size["busbw_gb_s"].get(at, float("nan")) for at in curve.dip)
            dips.append(
                f"{name(curve)} to {_gb_s(low)} at {format_size(size)}, from "
                f"{format_number(high)} at {format_size(before)}"
            )
            sizes.add(size)
    if dips:
        on_cpu = curves[0].about["gpu"] == "CPU"
        why = (
            "On CPUs that is common: buffers outgrow a cache, or ranks wait for a core."
            if on_cpu
            else "If it repeats, look for congestion, or try another NCCL_ALGO or NCCL_PROTO there."
        )
        text = f"Bandwidth dips: {'; '.join(dips[:4])}"
        text += f"; and {len(dips) - 4} more." if dips[4:] else "."
        yield Finding("info" if on_cpu else "warning", "dip", f"{text} {why}", sorted(sizes))


def _stability(curves: list[Curve], name: Namer) -> Iterator[Finding]:
    if unstable := [(c, c.spread) for c in curves if c.spread and c.spread > _UNSTABLE]:
        yield Finding(
            "warning",
            "unstable",
            f"Launches disagree at the largest sizes, by {_figures(unstable, name, _percent)}. "
            "Stop other work on these nodes, or raise iterations and launches.",
            [curve.collective for curve, _ in unstable],
        )
    if cut := [curve for curve in curves if not curve.all_rows["complete"].all()]:
        reached = [(curve, curve.by_size.index.max()) for curve in cut]
        text = "Some figures are from a run that did not reach its end. They go up to "
        yield Finding("info", "incomplete", f"{text}{_figures(reached, name, format_size)}.")
    if curves and all(curve.rows["launch"].nunique() < MIN_LAUNCHES for curve in curves):
        text = f"Each figure rests on fewer than {MIN_LAUNCHES} launches"
        yield Finding("info", "few-launches", f"{text}, too few to say how well it repeats.")


def _slower_series(curves: list[Curve]) -> Iterator[Finding]:
    """Among runs of one collective on like hardware, those far below the others."""
    alike = defaultdict(list)
    for curve in curves:
        about = curve.about[["collective", "gpu", "group_size", "nodes", "dtype", "reduction"]]
        if about.notna().all() and curve.collective != "unknown":
            alike[tuple(about)].append(curve)
    for peers in alike.values():
        rates = pd.concat(
            [curve.by_size["busbw_gb_s"] for curve in peers], axis=1, ignore_index=True
        )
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
            against = "in the other run" if len(peers) == 2 else "for the others' median"
            rest = listing((f"{curve.series} ({share:.0%})" for share, curve, *_ in slow[1:]), 10)
            yield Finding(
                "warning",
                "slower-run",
                f"{worst.collective} is slow in {worst.series}: {_gb_s(own)} at "
                f"{format_size(size)}, against {format_number(usual)} {against}. "
                f"{rest and f'So it is in {rest}. '}Compare their transports, settings and nodes.",
                [curve.series for _, curve, *_ in slow],
            )
