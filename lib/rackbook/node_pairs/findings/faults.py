"""Findings about slow or failed nodes, groups of nodes, rails and pairs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.node_pairs.analysis import LINK, Verdicts
from rackbook.node_pairs.diagnosis import Suspect
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level

_ONE_WAY = 0.8  # a direction is reported as slow below this fraction of the other direction


def faults(verdicts: Verdicts) -> Iterator[Finding]:
    for node, suspects in verdicts.faulty_nodes.items():
        yield _node(verdicts, node, suspects)
    yield from _groups(verdicts)
    yield from _pairs(verdicts)
    yield from _recovered(verdicts)


def format_gb_s(gb_s: float) -> str:
    return f"{format_number(gb_s)} GB/s"


def ends(pairs: Iterable[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(node for pair in pairs for node in pair))


def on_rails(verdicts: Verdicts, suspects: Sequence[Suspect]) -> str:
    """Name the suspects' rails, as in " on rail 2". Empty if all rails are affected."""
    rails = sorted({suspect.rail for suspect in suspects})
    if len(rails) == len(verdicts.rails):
        return ""
    return f" on rail{'s' * (len(rails) > 1)} {listing(rails, 8)}"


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
        parts.append(
            f"reached {'a median of ' * (rates.nunique() > 1)}{format_gb_s(rates.median())}, "
            f"compared with {format_gb_s(verdicts.healthy_gb_s)} for healthy pairs"
        )
    return " or ".join(parts)


def _node(verdicts: Verdicts, node: str, suspects: list[Suspect]) -> Finding:
    links, rails = verdicts.links_of(*suspects), on_rails(verdicts, suspects)
    failed = bool(links["error"].notna().all())
    bad = len({pair for suspect in suspects for pair in suspect.pairs})
    total = (verdicts.pairs == node).sum(axis=None)
    pairs = f"Its {bad:,} pairs" if bad >= total else f"{bad:,} of its {total:,} pairs"
    level = _level(verdicts, suspects, failed)
    slow = "has a slow network link" if verdicts.unit == "node" else "is slow"
    slow = slow if level == "problem" else "may be slow"
    advice = {
        "node": f"Check its NIC, cable and switch port{rails}",
        "GPU": "Check its PCIe and NVLink rates",
        "rank": "Check the load on its CPU cores",
    }[verdicts.unit]
    if node in verdicts.excluded:
        advice += f", or run without it: `sbatch --exclude={node}`"
    text = (
        f"{node} {'fails to communicate' if failed else slow}{rails}. "
        f"{pairs} {_outcome(verdicts, links)}.{_confirmation(verdicts, suspects)}"
        f"{_direction(node, links)} {advice}."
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
            by_group[frozenset(suspect.nodes)].append(suspect)
    for behind, suspects in by_group.items():
        links, rails = verdicts.links_of(*suspects), on_rails(verdicts, suspects)
        pairs = count(len(links[["node_a", "node_b"]].drop_duplicates()), "pair")
        evidence = f"{_outcome(verdicts, links)}.{_confirmation(verdicts, suspects)}"
        level, unit = _level(verdicts, suspects), verdicts.unit
        if behind:
            named = [node for node in verdicts.nodes if node in behind]
            groups = len({verdicts.rails[suspects[0].rail].group[node] for node in named})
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


def _pairs(verdicts: Verdicts) -> Iterator[Finding]:
    """Bad pairs that no node, boundary or rail explains. Similar pairs share one finding."""
    singles = [suspect for suspect in verdicts.suspects if suspect.kind == "pair"]
    if not singles:
        return
    links = verdicts.links_of(*singles).assign(
        suspect=singles,
        proven=list(map(verdicts.is_proven, singles)),
        good_ends=[all(map(verdicts.rails[it.rail].has_good_link, it.nodes)) for it in singles],
    )
    for (verdict, _, good_ends), rows in links.groupby(["verdict", "proven", "good_ends"]):
        suspects, unit = list(rows["suspect"]), verdicts.unit
        pairs = list(dict.fromkeys(suspect.nodes for suspect in suspects))
        text = (
            f"{count(len(pairs), 'pair')}{on_rails(verdicts, suspects)} "
            f"{_outcome(verdicts, rows)}: {listing(map('–'.join, pairs), 10)}."
            f"{_confirmation(verdicts, suspects)} "
        )
        if good_ends:
            text += f"These {unit}s are fast with other partners, so check the path between them."
        else:
            text += f"Either end of a pair can be the cause. Test each end with another {unit}."
        level = _level(verdicts, suspects, verdict == "failed")
        yield Finding(level, f"{verdict}-pair", text, ends(pairs))


def _recovered(verdicts: Verdicts) -> Iterator[Finding]:
    """Links that were bad in one measurement, but are healthy overall."""
    floors = {index: rail.healthy * rail.threshold for index, rail in verdicts.rails.items()}
    samples = verdicts.samples.merge(verdicts.per_rail.query("verdict == 'ok'")[LINK])
    one_launch = not verdicts.is_imported and samples["trial"].nunique() == 1
    bad = samples[~(samples["busbw_gb_s"] >= samples["rail"].map(floors))]
    for failed, rows in bad.groupby(bad["error"].notna()):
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
