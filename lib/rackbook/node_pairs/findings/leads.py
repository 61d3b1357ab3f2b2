"""Leads: what bad pairs share, where no node, boundary or rail is bad enough to be the fault."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.diagnosis import Pair
from rackbook.record.findings import Finding

# Per symptom, bad pairs at random places give a lead with a probability of at most 5%. Nodes get
# the larger part, because they are the usual cause.
_MAX_CHANCE_OF_NODES, _MAX_CHANCE_OF_OTHERS = 0.03, 0.02
_MIN_SHARE = 0.2  # of the bad pairs, that a lead must explain
_SYMPTOMS = {
    "slow": "slow pairs",
    "silent": "pairs that stopped without an error message",
    "error": "pairs that failed with an error",
    "temporary": "pairs that were bad temporarily",
}


class Trait(NamedTuple):
    """Something that pairs can have in common."""

    name: str
    predicate: str  # completes "these pairs ...", with {} for the name
    advice: str
    subjects: tuple[str, ...] = ()
    is_rail: bool = False
    is_node: bool = False


@dataclass(frozen=True)
class Lead:
    trait: Trait
    pairs: set[Pair]
    finding: Finding


def find_leads(verdicts: Verdicts) -> list[Lead]:
    """Look at each symptom alone, because it may have its own cause, and then at the rest."""
    pairs = _unexplained_pairs(verdicts)
    if (pairs["symptom"] != "").sum() < 2:
        return []
    traits = {
        (row.node_a, row.node_b): list(dict.fromkeys(_traits(verdicts, row)))
        for row in pairs.itertuples()
    }
    symptoms = dict(zip(traits, pairs["symptom"], strict=True))
    healthy = [pair for pair in traits if not symptoms[pair]]
    leads: list[Lead] = []
    for symptom, noun in _SYMPTOMS.items():
        leads += _leads([it for it in traits if symptoms[it] == symptom], healthy, traits, noun)
    covered = {pair for lead in leads for pair in lead.pairs}
    rest = [pair for pair in traits if symptoms[pair] and pair not in covered]
    if len({symptoms[pair] for pair in rest}) > 1:
        leads += _leads(rest, healthy, traits, "remaining bad pairs" if leads else "bad pairs")
    return leads


def _unexplained_pairs(verdicts: Verdicts) -> pd.DataFrame:
    """One row per pair, because the rails of a pair are not independent evidence.

    `rail` is the pair's only bad rail, or -1. Healthy pairs get each rail in turn, as they would
    if faults struck the rails at random.
    """
    ends = ["node_a", "node_b"]
    explained = {pair for it in verdicts.suspects if it.kind != "pair" for pair in it.pairs}
    links = pd.concat([verdicts.per_rail, verdicts.recovered.assign(symptom="temporary")])
    links = links[[pair not in explained for pair in links[ends].itertuples(index=False)]]
    is_bad = links["symptom"] != ""
    bad, healthy = links[is_bad], links[~is_bad].drop_duplicates(ends)
    bad = bad.assign(
        rail=bad["rail"].where(bad.groupby(ends)["rail"].transform("nunique") == 1, -1)
    )
    healthy = healthy.assign(rail=np.arange(len(healthy)) % verdicts.rail_count)
    return pd.concat([bad, healthy]).drop_duplicates(ends)


def _traits(verdicts: Verdicts, row: Any) -> Iterator[Trait]:
    """The traits of one pair. Of two that fit equally well, the earlier one is reported."""
    nodes = row.node_a, row.node_b
    slots: list[list[str]] = [
        [] if pd.isna(ids) else ids.split() for ids in (row.bus_ids_a, row.bus_ids_b)
    ]
    for node in nodes:
        advice = "Read its logs, and test it again with several partners"
        yield Trait(node, "include {}", advice, (node,), is_node=True)
    for slot in slots[0] + slots[1]:
        advice = "Check the NIC and the rail switch that serve this PCI slot on those nodes"
        yield Trait(f"the GPU at {slot}", "have an end on {}", advice, (slot,))
    for node, own in zip(nodes, slots, strict=True):
        for slot in own:
            advice = "Check that GPU, and the NIC, cable and switch port that serve it"
            yield Trait(f"the GPU at {slot} of {node}", "have an end on {}", advice, (node, slot))
    if all(slots) and set(slots[0]).isdisjoint(slots[1]):
        advice = "Check the switches that connect the rails with each other"
        yield Trait("GPUs in different PCI slots", "connect {}", advice)
    if row.nvlink:
        advice = "Check the NVLink switches of that rack"
        yield Trait(f"the NVLink domain of {row.nvlink_domain}", "are inside {}", advice)
    if verdicts.rail_count > 1 and row.rail >= 0:
        rail = f"rail {row.rail}"
        yield Trait(
            rail, "are bad only on {}", "Check the switch of that rail", (rail,), is_rail=True
        )
        for node in nodes:
            advice = "Check that NIC, its cable and its switch port"
            yield Trait(
                f"{rail} of {node}", "are bad only on {}", advice, (node, rail), is_rail=True
            )


def _leads(
    bad: list[Pair], healthy: list[Pair], traits: dict[Pair, list[Trait]], noun: str
) -> Iterator[Lead]:
    """Take the trait that chance explains least, and repeat on the pairs without that trait."""
    total, healthy_total = len(bad), len(healthy)
    in_healthy = Counter(trait for pair in healthy for trait in traits[pair])
    while len(bad) >= 2 and healthy:
        in_bad = Counter(trait for pair in bad for trait in traits[pair])
        sizes = in_bad + Counter(trait for pair in healthy for trait in traits[pair])
        common = {it: hits for it, hits in in_bad.items() if hits >= max(2, _MIN_SHARE * total)}
        if not (found := list(_beyond_chance(common, sizes, len(bad) + len(healthy), len(bad)))):
            return
        _, chance, trait = min(found, key=lambda result: result[0])
        pairs = {pair for pair in bad if trait in traits[pair]}
        text = f"All {total:,}" if len(pairs) == total else f"{len(pairs):,} of the {total:,}"
        text += f" {noun} {trait.predicate.format(trait.name)}"
        if not trait.is_rail:
            text += f", compared with {in_healthy[trait]:,} of the {healthy_total:,} healthy pairs"
        odds = "below 0.1%" if chance < 0.001 else f"about {chance:.1%}"
        text += f". The probability of such a pattern by chance is {odds}. {trait.advice}."
        yield Lead(trait, pairs, Finding("warning", "lead", f"Lead: {text}", trait.subjects))
        bad, healthy = ([it for it in side if trait not in traits[it]] for side in (bad, healthy))


def _beyond_chance(
    hits: dict[Trait, int], sizes: Counter[Trait], population: int, bad: int
) -> Iterator[tuple[float, float, Trait]]:
    """The best node and the best other trait, each with its p-value and its corrected chance.

    `hits` counts the bad pairs that have a trait, and `sizes` counts all pairs that have it.
    """
    for is_node, limit in ((True, _MAX_CHANCE_OF_NODES), (False, _MAX_CHANCE_OF_OTHERS)):
        if not (traits := [trait for trait in hits if trait.is_node == is_node]):
            continue
        having = [sizes[trait] for trait in traits]
        p_values = hypergeom.sf([hits[trait] - 1 for trait in traits], population, having, bad)
        peers = Counter(size for trait, size in sizes.items() if trait.is_node == is_node)
        if (chance := _chance_of_any(p_values.min(), peers, population, bad)) <= limit:
            yield p_values.min(), chance, traits[p_values.argmin()]


def _chance_of_any(p_value: float, sizes: Counter[int], population: int, bad: int) -> float:
    """An upper bound on the probability that some trait reaches `p_value` in Fisher's exact test.

    This is Bonferroni's correction, with each trait adding only a p-value that it can attain.
    `sizes` counts the traits by the number of pairs that have them.
    """
    chance = 0.0
    for size, traits in sizes.items():
        attainable = hypergeom.sf(np.arange(1, min(size, bad)), population, size, bad)
        chance += traits * attainable[attainable <= p_value * (1 + 1e-9)].max(initial=0)
    return chance
