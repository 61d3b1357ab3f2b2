"""Findings about slow or failed nodes, groups of nodes, rails and pairs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from rackbook.inputs.units import format_gb_s, format_size
from rackbook.node_pairs.analysis import COLLAPSE, Verdicts
from rackbook.node_pairs.diagnosis import Suspect
from rackbook.node_pairs.findings.leads import Lead, find_leads
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level

_ONE_WAY = 0.8  # a direction is reported as slow below this fraction of the other direction


def faults(verdicts: Verdicts) -> Iterator[Finding]:
    for node, suspects in verdicts.faulty_nodes.items():
        for nvlink in sorted({suspect.nvlink for suspect in suspects}):
            yield _node(verdicts, node, [it for it in suspects if it.nvlink == nvlink])
    leads = find_leads(verdicts)
    yield from _groups(verdicts)
    yield from _pairs(verdicts, leads)
    yield from (lead.finding for lead in leads)
    yield from _recovered(verdicts)


def ends(pairs: Iterable[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(node for pair in pairs for node in pair))


def on_rails(verdicts: Verdicts, suspects: Sequence[Suspect]) -> str:
    """Name the suspects' rails, as in " on rail 2". Empty if all rails are affected."""
    rails = sorted({suspect.rail for suspect in suspects})
    if len(rails) == verdicts.rail_count:
        return ""
    return f" on rail{'s' * (len(rails) > 1)} {listing(rails, 8)}"


def collapsed_gb_s(verdicts: Verdicts, links: pd.DataFrame) -> pd.Series:
    """The bandwidth at the largest size, of those links whose average looks much better."""
    healthy = {nvlink: verdicts.healthy_at_largest(nvlink)[0] for nvlink in (False, True)}
    shares = links["largest_gb_s"] / links["nvlink"].map(healthy)
    is_hidden = (shares < (1 - COLLAPSE) * links["share"]) | (links["share"] >= verdicts.threshold)
    return links.loc[is_hidden, "largest_gb_s"].dropna()


def _collapse(verdicts: Verdicts, links: pd.DataFrame) -> str:
    if (rates := collapsed_gb_s(verdicts, links)).empty:
        return ""
    which = (
        "the bandwidth"
        if len(rates) == len(links)
        else f"the bandwidth of {count(len(rates), 'pair')}"
    )
    healthy = verdicts.healthy_at_largest(links["nvlink"].iloc[0])[0]
    return (
        f" The average hides a collapse at large sizes: at {largest_size(verdicts)}, {which} is "
        f"only {format_gb_s(rates.median())}, compared with {format_gb_s(healthy)}."
    )


def largest_size(verdicts: Verdicts) -> str:
    return (
        format_size(int(verdicts.largest_bytes)) if verdicts.largest_bytes else "the largest size"
    )


def _level(verdicts: Verdicts, suspects: Iterable[Suspect], failed: bool = False) -> Level:
    """An unconfirmed suspect is only a warning. So is a slow CPU process, which is not hardware."""
    proven = any(map(verdicts.is_proven, suspects)) and verdicts.unit != "rank"
    return "problem" if proven or failed else "warning"


def _confirmation(verdicts: Verdicts, suspects: Sequence[Suspect]) -> str:
    if any(suspect.confirmed for suspect in suspects):
        return " A retest confirmed this."
    if any(map(verdicts.is_proven, suspects)):
        return ""
    if verdicts.is_imported:
        return " This is not certain, because there are too few healthy pairs to compare with."
    return " This was not retested."


def _outcome(verdicts: Verdicts, links: pd.DataFrame) -> str:
    """How some bad links performed, as the predicate of a sentence."""
    rates, errors = links["busbw_gb_s"].dropna(), links["error"].dropna()
    parts = []
    if len(errors):
        parts.append(f"failed ({'for example: ' * (errors.nunique() > 1)}{errors.iloc[0]})")
    if len(rates):
        nvlink = links["nvlink"].iloc[0]
        parts.append(
            f"reached {'a median of ' * (rates.nunique() > 1)}{format_gb_s(rates.median())}, "
            f"compared with {format_gb_s(verdicts.healthy_on(nvlink))} for healthy pairs"
            + " on NVLink"
            * bool(nvlink)
        )
    return " or ".join(parts)


def _node(verdicts: Verdicts, node: str, suspects: list[Suspect]) -> Finding:
    links, rails = verdicts.links_of(*suspects), on_rails(verdicts, suspects)
    failed = bool(links["error"].notna().all())
    bad = len({pair for suspect in suspects for pair in suspect.pairs})
    total = sum(node in pair for pair in verdicts.rail_of(suspects[0]).rates)
    pairs = f"Its {bad:,} pairs" if bad >= total else f"{bad:,} of its {total:,} pairs"
    level = _level(verdicts, suspects, failed)
    kind = "NVLink" if suspects[0].nvlink else verdicts.unit
    slow = {"node": "has a slow network link", "NVLink": "is slow on NVLink"}.get(kind, "is slow")
    slow = slow if level == "problem" else "may be slow"
    advice = {
        "node": f"Check its NIC, cable and switch port{rails}",
        "NVLink": "Check `nvidia-smi nvlink --status` and the IMEX service on it",
        "GPU": "Check its PCIe and NVLink rates",
        "rank": "Check the load on its CPU cores",
    }[kind]
    if node in verdicts.excluded:
        advice += f", or run without it: `sbatch --exclude={node}`"
    text = (
        f"{node} {'fails to communicate' if failed else slow}{rails}. "
        f"{pairs} {_outcome(verdicts, links)}.{_confirmation(verdicts, suspects)}"
        f"{_collapse(verdicts, links)}{_direction(node, links)} {advice}."
    )
    code = "slow-rail" if rails else "failed-node" if failed else "slow-node"
    return Finding(level, code, text, [node])


def _direction(node: str, links: pd.DataFrame) -> str:
    ratios = links["a_to_b_gb_s"] / links["b_to_a_gb_s"]
    out_over_in = ratios.where(links["node_a"] == node, 1 / ratios).dropna()
    if len(out_over_in) and out_over_in.median() < _ONE_WAY:
        return " It sends more slowly than it receives."
    if len(out_over_in) and out_over_in.median() > 1 / _ONE_WAY:
        return " It receives more slowly than it sends."
    return ""


def _groups(verdicts: Verdicts) -> Iterator[Finding]:
    """Boundaries between groups of nodes, and rails that are slow on all nodes."""
    by_group = defaultdict(list)
    for suspect in verdicts.suspects:
        if suspect.kind in ("boundary", "rail"):
            by_group[frozenset(suspect.nodes), suspect.nvlink].append(suspect)
    for (behind, _), suspects in by_group.items():
        links, rails = verdicts.links_of(*suspects), on_rails(verdicts, suspects)
        pairs = count(len(links[["node_a", "node_b"]].drop_duplicates()), "pair")
        evidence = f"{_outcome(verdicts, links)}.{_confirmation(verdicts, suspects)}"
        evidence += _collapse(verdicts, links)
        level, unit = _level(verdicts, suspects), verdicts.unit
        if behind:
            named = [node for node in verdicts.nodes if node in behind]
            groups = len({verdicts.rail_of(suspects[0]).group[node] for node in named})
            within = "with each other" if groups == 1 else f"within each of {groups:,} groups"
            text = (
                f"Traffic{rails} is slow between these {unit}s and the rest: {listing(named, 8)}. "
                f"The {pairs} across this boundary {evidence} These {unit}s are fast {within}, so "
                "they are not the cause. Check the switches and uplinks between the groups."
            )
            yield Finding(level, "slow-boundary", text, named)
        else:
            text = f"All nodes are slow{rails}: {pairs} {evidence} "
            if len(verdicts.nodes) == 2:
                text += "With two nodes, either one can be the cause. Check that NIC on both."
            else:
                text += "Check the switch of that rail, and which NIC its ranks use."
            yield Finding(level, "slow-rail", text)


def _pairs(verdicts: Verdicts, leads: list[Lead]) -> Iterator[Finding]:
    """Bad pairs that no node, boundary or rail explains. Similar pairs share one finding."""
    singles = [suspect for suspect in verdicts.suspects if suspect.kind == "pair"]
    if not singles:
        return
    links = verdicts.links_of(*singles).assign(
        suspect=singles,
        proven=list(map(verdicts.is_proven, singles)),
        good_ends=[all(map(verdicts.rail_of(it).has_good_link, it.nodes)) for it in singles],
    )
    lead_of = {pair: lead.trait.name for lead in leads for pair in lead.pairs}
    alike = ["verdict", "good_ends", "symptom", "proven", "nvlink"]
    for (verdict, good_ends, *_), rows in links.groupby(alike):
        suspects, unit = list(rows["suspect"]), verdicts.unit
        pairs = list(dict.fromkeys(suspect.nodes for suspect in suspects))
        text = (
            f"{count(len(pairs), 'pair')}{on_rails(verdicts, suspects)} "
            f"{_outcome(verdicts, rows)}: {listing(map('–'.join, pairs), 10)}."
            f"{_confirmation(verdicts, suspects)}{_collapse(verdicts, rows)} "
        )
        if len(pairs) > 1 and (reporter := _only_reporter(rows)):
            text += f"{reporter} reported the failure each time, so read its logs first."
        elif lead_of.keys() >= set(pairs):
            shared = dict.fromkeys(name for pair, name in lead_of.items() if pair in pairs)
            text += f"Start with what they have in common: {listing(shared)}."
        elif good_ends:
            text += f"These {unit}s are fast with other partners, so check the path between them."
        else:
            text += f"Either end of a pair can be the cause. Test each end with another {unit}."
        level = _level(verdicts, suspects, verdict == "failed")
        yield Finding(level, f"{verdict}-pair", text, ends(pairs))


def _only_reporter(links: pd.DataFrame) -> str | None:
    """The node that every error message comes from, if there is one."""
    errors = links["error"].fillna("")
    nodes = links[["node_a", "node_b"]].iloc[0]
    return next(
        (n for n in nodes if errors.str.contains(rf"(?:^|: ){re.escape(n)}[: ]").all()), None
    )


def _recovered(verdicts: Verdicts) -> Iterator[Finding]:
    """Links that were bad in one measurement, but are healthy overall."""
    one_launch = not verdicts.is_imported and verdicts.samples["trial"].nunique() == 1
    bad = verdicts.recovered
    for (failed, _), rows in bad.groupby([bad["error"].notna(), "nvlink"]):
        pairs = list(dict.fromkeys(zip(rows["node_a"], rows["node_b"], strict=True)))
        text = (
            f"{count(len(pairs), 'pair')} temporarily {_outcome(verdicts, rows)}: "
            f"{listing(map('–'.join, pairs))}. "
            f"{'The retests' if one_launch else 'Other measurements'} were normal. "
        )
        level: Level = "warning"
        if failed or not one_launch:
            text += "This can be an intermittent fault. Run the test again, and check the logs."
        elif len(pairs) >= max(3, 0.05 * len(verdicts.pairs)):
            text += "The likely cause is congestion between pairs that ran at the same time."
        else:
            level, text = "info", text + "This was probably noise."
        yield Finding(level, "pair-recovered", text, ends(pairs))
