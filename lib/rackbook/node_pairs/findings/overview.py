"""Findings about the survey as a whole, and the list of all findings."""

import math
from collections.abc import Iterator
from statistics import median

import pandas as pd

from rackbook.inputs.units import format_gb_s, format_time
from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.diagnosis import Pair
from rackbook.node_pairs.findings.faults import ends, faults, largest_size
from rackbook.node_pairs.readers import as_verdicts
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, at_most

_LOW_SHARE_OF_LINK = 0.7
_TOO_NOISY = 0.7  # a threshold below this would miss real faults
_FAR_ABOVE = 1.3  # times the healthy bandwidth
_ALL_COLLAPSE = 0.5  # of the peak bandwidth
_NVLINK_GAIN = 1.5  # NVLink is always this many times faster than the network


def explain(verdicts: Verdicts | pd.DataFrame) -> list[Finding]:
    """Return the findings: which node, rail, switch or pair is at fault, and what to do.

    verdicts: the result of `measure`, `from_logs` or `read_runs`, or a saved `links` table.
    """
    verdicts = as_verdicts(verdicts)
    findings = [*faults(verdicts), *_link_rate(verdicts), *_all_collapse(verdicts)]
    findings += [*_nvlink(verdicts), *_overall(verdicts)]
    return [*at_most(findings), *verdicts.findings]


def share_of_link(verdicts: Verdicts) -> float:
    """The healthy bandwidth as a fraction of the link rate. NaN if either is unknown."""
    gb_s = verdicts.peak_gb_s or verdicts.healthy_gb_s
    return gb_s * 8 / (verdicts.link_gbit_s or float("nan"))


def healthy_rates(verdicts: Verdicts) -> str:
    """The healthy bandwidth in words. If any pair used NVLink, each value names its fabric."""
    per_rail = " per rail" * (verdicts.rail_count > 1)
    if not verdicts.samples["nvlink"].any():
        return format_gb_s(verdicts.healthy_gb_s) + per_rail
    rates = {"the network": verdicts.healthy_on(False), "NVLink": verdicts.healthy_on(True)}
    return listing(f"{format_gb_s(it)}{per_rail} on {name}" for name, it in rates.items() if it > 0)


def _nvlink(verdicts: Verdicts) -> Iterator[Finding]:
    if not (domains := verdicts.samples["nvlink_domain"].nunique()):
        return
    if verdicts.healthy_on(True) < _NVLINK_GAIN * verdicts.healthy_on(False):
        text = (
            f"Pairs reach {healthy_rates(verdicts)}, but NVLink should be much faster. NCCL may "
            "not be using it. Check the IMEX service and `message_bytes`."
        )
        yield Finding("warning", "nvlink-unused", text)
    text = (
        "Pairs inside an NVLink domain do not use the network, and are compared only with each "
        "other. To test the network between all nodes, set NCCL_MNNVL_ENABLE=0."
    )
    # If logs cover only some pairs, one domain may look like several.
    if not verdicts.is_imported or len(verdicts.pairs) == math.comb(len(verdicts.nodes), 2):
        text = f"The nodes form {count(domains, 'NVLink domain')}. {text}"
    yield Finding("info", "nvlink-domains", text)


def _all_collapse(verdicts: Verdicts) -> Iterator[Finding]:
    """A collapse that all pairs share cannot be found by comparing them."""
    healthy = verdicts.healthy_at_largest(verdicts.is_all_nvlink)[0]
    if verdicts.peak_gb_s and healthy < _ALL_COLLAPSE * verdicts.peak_gb_s:
        text = (
            f"All pairs collapse at large sizes, from {format_gb_s(verdicts.peak_gb_s)} at their "
            f"best size to {format_gb_s(healthy)} at {largest_size(verdicts)}. Check the switches "
            "for congestion and dropped packets."
        )
        yield Finding("problem", "all-collapse", text)


def _link_rate(verdicts: Verdicts) -> Iterator[Finding]:
    if verdicts.is_all_nvlink:
        return
    if not verdicts.link_gbit_s or not (share := share_of_link(verdicts)) > 0:
        return
    text = format_gb_s(verdicts.peak_gb_s or verdicts.healthy_gb_s)
    text += " at the best message size" if verdicts.peak_gb_s else ""
    text += f", which is {share:.0%} of the link rate ({verdicts.link_gbit_s:,g} Gbit/s)."
    if share >= _LOW_SHARE_OF_LINK:
        yield Finding("info", "link-rate", f"Healthy pairs reach {text}")
        return
    text = f"All pairs are slow. Even the faster pairs reach only {text} "
    if on_cpu := "CPU" in verdicts.source and verdicts.link_gbit_s > 10:
        text += "At such link rates, the CPU often limits a single TCP stream. Measure on GPUs."
    else:
        text += "Check what all pairs share: the transport, its settings and the switch."
    yield Finding("warning" if on_cpu else "problem", "all-slow", text)


def _far_above(verdicts: Verdicts) -> dict[Pair, float]:
    """Links that are much faster than the healthy bandwidth, but too few to define it."""
    ceiling = verdicts.healthy_gb_s * max(_FAR_ABOVE, verdicts.threshold**-2)
    rails = (rail for rail in verdicts.rails.values() if rail.nvlink == verdicts.is_all_nvlink)
    rates = (item for rail in rails for item in rail.lowest.items())
    return {pair: rate for pair, rate in rates if rate > ceiling}


def _overall(verdicts: Verdicts) -> Iterator[Finding]:
    good, unit = verdicts.per_rail.query("verdict == 'ok'"), verdicts.unit
    if good.empty:
        return
    nodes, results = len(verdicts.nodes), healthy_rates(verdicts)
    latency = good["latency_us"].dropna() if good["nvlink"].nunique() == 1 else pd.Series()
    results += f", with a latency of {format_time(latency.median())}" if len(latency) else ""
    if nodes == 2:
        text = (
            f"The only pair reaches {results}. There is no other pair to compare it with, and one "
            f"pair cannot show which end is slow. Use at least three {unit}s."
        )
        yield Finding("info", "two-nodes", text, verdicts.nodes)
        return
    measured, possible = len(verdicts.pairs), nodes * (nodes - 1) // 2
    rounds = verdicts.samples.loc[~verdicts.samples["alone"], "round"].nunique()
    text = "All" if measured == possible else f"{measured:,} of the"
    text += f" {possible:,} pairs of {count(nodes, unit)} were "
    text += "read from logs" if verdicts.is_imported else f"measured in {count(rounds, 'round')}"
    text += f". Healthy pairs reach {results}. "
    text += f"A pair counts as slow below {verdicts.threshold:.0%} of that bandwidth."
    if not verdicts.samples["complete"].all():
        cause = f"The test ended early, so it cannot show that any {unit} is healthy."
        yield Finding("warning", "inconclusive", f"{cause} {text}")
    elif fast := _far_above(verdicts):
        text = (
            f"A few pairs reached {format_gb_s(median(fast.values()))}, where the others reached "
            f"about {format_gb_s(verdicts.healthy_gb_s)}: "
            f"{listing(dict.fromkeys(map('–'.join, fast)))}. Either they have a faster path, or "
            "all other pairs are slow. Set `link_gbit_s` to compare with the link rate."
        )
        yield Finding("warning", "inconclusive", text, ends(fast))
    elif verdicts.threshold < _TOO_NOISY:
        cause = "The results are too noisy to show a moderate loss of bandwidth."
        remedy = "Use idle nodes, or increase `message_bytes`."
        yield Finding("warning", "inconclusive", f"{cause} {text} {remedy}")
    elif verdicts.suspects or any(
        found.level == "problem" or found.code in ("slow-elsewhere", "outside-nvlink-domain")
        for found in verdicts.findings
    ):
        text += "" if verdicts.faulty_nodes else f" No {unit} is slow with every partner."
        yield Finding("info", "pairs", text)
    else:
        yield Finding("info", "no-slow-node", f"No {unit} or link is slower than the rest. {text}")
