"""Verdicts in words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

import pandas as pd

from rackbook.inputs.units import format_time
from rackbook.node_pairs.evidence import Pair, Suspect
from rackbook.node_pairs.verdicts import Verdicts
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level, at_most

_LOW_SHARE_OF_LINK = 0.7
_TOO_NOISY = 0.7  # a limit below this lets a real fault pass
_FAR_ABOVE = 1.3
_ONE_WAY = 0.8  # the slower direction over the faster


def explain(verdicts: Verdicts) -> list[Finding]:
    """What is at fault, on what evidence, and what to do."""
    findings = [
        *(_node(verdicts, node, suspects) for node, suspects in verdicts.accused.items()),
        *_groups(verdicts),
        *_pairs(verdicts),
        *_recovered(verdicts),
        *_against_link(verdicts),
        *_overall(verdicts),
    ]
    return [*at_most(findings), *verdicts.findings]


def _level(verdicts: Verdicts, suspects: Iterable[Suspect], failed: bool = False) -> Level:
    """A slow process is no broken hardware, and a suspect that was not tried again no culprit."""
    proven = any(map(verdicts.is_proven, suspects)) and verdicts.unit != "rank"
    return "problem" if proven or failed else "warning"


def _again(verdicts: Verdicts, suspects: Sequence[Suspect]) -> str:
    if any(suspect.confirmed for suspect in suspects):
        return ", and again with nothing else running"
    if any(map(verdicts.is_proven, suspects)):
        return ""
    if verdicts.logged:
        return ", which is inconclusive with so few healthy pairs to hold it against"
    return ", but was not measured again"


def _reach(verdicts: Verdicts, links: pd.DataFrame) -> str:
    """What some bad links did, as the end of a sentence about them."""
    rates, errors = links["busbw_gb_s"].dropna(), links["error"].dropna()
    failed = f"failed ({'such as: ' * (errors.nunique() > 1)}{next(iter(errors), '')})"
    if rates.empty:
        return failed
    about = "about " * (rates.nunique() > 1)
    text = f"reached {about}{verdicts.rate(rates.median())}, against {verdicts.rate(verdicts.norm)}"
    return text + (f", or {failed}" if len(errors) else "")


def _ends(pairs: Iterable[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(node for pair in pairs for node in pair))


def _rails(verdicts: Verdicts, suspects: Sequence[Suspect]) -> str:
    rails = sorted({suspect.rail for suspect in suspects})
    if len(rails) == len(verdicts.rails):
        return ""
    return f" on rail{'s' * (len(rails) > 1)} {listing(rails, 8)}"


def _node(verdicts: Verdicts, node: str, suspects: list[Suspect]) -> Finding:
    links, rails = verdicts.links_of(*suspects), _rails(verdicts, suspects)
    failed = bool(links["error"].notna().all())
    bad = len({pair for suspect in suspects for pair in suspect.pairs})
    every = sum(node in pair for pair in verdicts.rails[0].rates)
    pairs = f"All {bad:,} of its pairs" if bad >= every else f"{bad:,} of its {every:,} pairs"
    text = (
        f"{node} {'fails' if failed else 'is slow'}{rails}. {pairs}{' there' * bool(rails)} "
        f"{_reach(verdicts, links)}{_again(verdicts, suspects)}.{_direction(node, links)} "
    )
    if verdicts.unit != "node":
        text += "Check its PCIe and NVLink rates." if verdicts.unit == "GPU" else "Check its CPU."
    else:
        text += "Check the NIC and cable of that local rank" if rails else "Check its link"
        text += (
            f", or run without it: --sbatch=--exclude={node}." if node in verdicts.excluded else "."
        )
    code = "slow-rail" if rails else "failed-node" if failed else "slow-node"
    return Finding(_level(verdicts, suspects, failed), code, text, [node])


def _direction(node: str, links: pd.DataFrame) -> str:
    ratios = links["a_to_b_gb_s"] / links["b_to_a_gb_s"]
    out_over_in = ratios.where(links["node_a"] == node, 1 / ratios).dropna()
    if len(out_over_in) and out_over_in.median() < _ONE_WAY:
        return " It sends slower than it receives."
    if len(out_over_in) and out_over_in.median() > 1 / _ONE_WAY:
        return " It receives slower than it sends."
    return ""


def _groups(verdicts: Verdicts) -> Iterator[Finding]:
    alike = defaultdict(list)
    for suspect in verdicts.suspects:
        if suspect.kind in ("boundary", "rail"):
            alike[frozenset(suspect.nodes)].append(suspect)
    for behind, suspects in alike.items():
        links, rails, nodes = (
            verdicts.links_of(*suspects),
            _rails(verdicts, suspects),
            suspects[0].nodes,
        )
        pairs = count(len(links[["node_a", "node_b"]].drop_duplicates()), "pair")
        evidence = f"{_reach(verdicts, links)}{_again(verdicts, suspects)}"
        level = _level(verdicts, suspects)
        if behind:
            named = [node for node in verdicts.nodes if node in behind]
            rail = next(rail for rail in verdicts.rails if rail.index == suspects[0].rail)
            groups = len({rail.group[node] for node in named})
            within = "among themselves" if groups == 1 else f"within each of {groups:,} groups"
            text = (
                f"There is a slow boundary{rails} between {listing(named, 8)}, which are fast "
                f"{within}, and the rest: {pairs} across it {evidence}. No {verdicts.unit} "
                "is at fault for that. Check the switches and uplinks between the two."
            )
            yield Finding(level, "slow-boundary", text, named)
        else:
            text = f"Every pair is slow{rails}: {pairs} {evidence}. "
            if len(verdicts.nodes) == 2:
                text += "With two nodes, nobody can tell which end it is. Check that NIC on both."
            else:
                text += "Check that rail's switch, and which NIC those local ranks use."
            yield Finding(level, "slow-rail", text, nodes)


def _pairs(verdicts: Verdicts) -> Iterator[Finding]:
    """The bad pairs that nothing larger explains, in one finding for each kind."""
    lone = [suspect for suspect in verdicts.suspects if suspect.kind == "pair"]
    if not lone:
        return
    rails = {rail.index: rail for rail in verdicts.rails}
    links = verdicts.links_of(*lone).assign(
        suspect=lone,
        proven=list(map(verdicts.is_proven, lone)),
        cleared=[all(map(rails[suspect.rail].is_cleared, suspect.nodes)) for suspect in lone],
    )
    for (verdict, _, cleared), rows in links.groupby(["verdict", "proven", "cleared"]):
        suspects = list(rows["suspect"])
        pairs = list(dict.fromkeys(suspect.nodes for suspect in suspects))
        text = (
            f"{count(len(pairs), 'pair')}{_rails(verdicts, suspects)} {_reach(verdicts, rows)}"
            f"{_again(verdicts, suspects)}: {listing(map('–'.join, pairs), 10)}. "
        )
        if not cleared:
            text += f"We cannot tell which end is at fault. Try each with another {verdicts.unit}."
        else:
            text += f"Each of these {verdicts.unit}s is fast with another partner, so none is "
            text += "accused. Check the path between them."
        level = _level(verdicts, suspects, verdict == "failed")
        yield Finding(level, f"{verdict}-pair", text, _ends(pairs))


def _recovered(verdicts: Verdicts) -> Iterator[Finding]:
    """Links that were bad once, and fine another time."""
    floors = {rail.index: rail.norm * rail.limit for rail in verdicts.rails}
    keys = ["node_a", "node_b", "rail"]
    fine = verdicts.links.loc[verdicts.links["verdict"] == "ok", keys]
    samples = verdicts.samples.merge(fine)
    once = not verdicts.logged and samples["trial"].nunique() == 1
    lapses = samples[~(samples["busbw_gb_s"] >= samples["rail"].map(floors))]
    for failed, rows in lapses.groupby(lapses["error"].notna()):
        pairs = list(dict.fromkeys(zip(rows["node_a"], rows["node_b"], strict=True)))
        text = (
            f"{count(len(pairs), 'pair')} {_reach(verdicts, rows)} at one time, and "
            f"{'was' if len(pairs) == 1 else 'were'} fine "
            f"{'alone' if once else 'at another'}: {listing(map('–'.join, pairs))}. "
        )
        many = len(pairs) >= max(3, 0.05 * len(verdicts.rails[0].rates))
        if failed or not once:
            text += "A fault that comes and goes is still one: run again, and read the logs."
        elif many:
            text += "So many point to congestion between the pairs of a round, not to a fault."
        else:
            text += "That is taken for a passing disturbance."
        yield Finding(
            "warning" if failed or many or not once else "info",
            "pair-recovered",
            text,
            _ends(pairs),
        )


def _against_link(verdicts: Verdicts) -> Iterator[Finding]:
    rate = verdicts.peak_gb_s or verdicts.norm
    if not verdicts.link_gbit_s or not rate > 0:
        return
    share = rate * 8 / verdicts.link_gbit_s
    text = f"{verdicts.rate(rate)}: {share:.0%} of the link's {verdicts.link_gbit_s:,g} Gbit/s."
    if share >= _LOW_SHARE_OF_LINK:
        yield Finding("info", "link-rate", f"A healthy pair reaches {text}")
        return
    text = f"All pairs are slow alike. Even the healthy ones reach only {text} "
    if on_cpu := "CPU" in verdicts.source and verdicts.link_gbit_s > 10:
        text += "One TCP stream is often bound by the CPU at such rates, so try on GPUs."
    else:
        text += "Look at what they share: the transport, its settings, the switch."
    yield Finding("warning" if on_cpu else "problem", "all-slow", text)


def _far_above(verdicts: Verdicts) -> dict[Pair, float]:
    """Links too few to set the norm, and too fast to be part of it."""
    ceiling = verdicts.norm * max(_FAR_ABOVE, verdicts.limit**-2)
    return {
        pair: rate for rail in verdicts.rails for pair, rate in rail.least.items() if rate > ceiling
    }


def _overall(verdicts: Verdicts) -> Iterator[Finding]:
    links, unit, nodes = verdicts.links, verdicts.unit, len(verdicts.nodes)
    fine = links[links["verdict"] == "ok"]
    if fine.empty:
        return
    latency = fine["latency_us"].dropna()
    figures = verdicts.rate(verdicts.norm) + (" a rail" if verdicts.rails[1:] else "")
    figures += f", with a latency of {format_time(latency.median())}" if len(latency) else ""
    if nodes == 2:
        text = (
            f"The one pair reaches {figures}. With two {unit}s there is nothing to hold that "
            "against, and if it is slow we cannot tell which is at fault. Use three or more."
        )
        yield Finding("info", "two-nodes", text, verdicts.nodes)
        return
    measured, possible = len(verdicts.rails[0].rates), nodes * (nodes - 1) // 2
    rounds = verdicts.samples.loc[~verdicts.samples["alone"], "round"].nunique()
    text = "All" if measured == possible else f"{measured:,} of the"
    text += f" {possible:,} pairs of {count(nodes, unit)} were "
    text += "read" if verdicts.logged else f"measured, in {count(rounds, 'round')}"
    text += f". A healthy one reaches {figures}, and under {verdicts.limit:.0%} of that is slow."
    if not verdicts.samples["complete"].all():
        yield Finding(
            "warning", "inconclusive", f"{text} The survey broke off, so it clears nobody."
        )
    elif fast := _far_above(verdicts):
        text += (
            f" Inconclusive: {listing(dict.fromkeys(map('–'.join, fast)))} reached "
            f"{verdicts.rate(median(fast.values()))}. Either those have a faster path, or all the "
            "rest are slow. Give link_gbit_s to tell."
        )
        yield Finding("warning", "inconclusive", text, _ends(fast))
    elif verdicts.limit < _TOO_NOISY:
        text += " Inconclusive: the rates scatter so much that a smaller loss would not show."
        yield Finding("warning", "inconclusive", f"{text} Use idle nodes, or larger messages.")
    elif verdicts.suspects or any(
        found.level == "problem" or found.code == "slow-elsewhere" for found in verdicts.findings
    ):
        text += "" if verdicts.accused else f" No {unit} is slow with every partner."
        yield Finding("info", "pairs", text)
    else:
        yield Finding("info", "no-slow-node", f"No {unit} or link is slow. {text}")
