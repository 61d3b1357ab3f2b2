"""The one-sentence answer of a survey."""

from itertools import product

import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.inputs.units import format_gb_s
from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.diagnosis import Suspect
from rackbook.node_pairs.findings.faults import collapsed_gb_s, largest_size, on_rails
from rackbook.node_pairs.findings.leads import find_leads
from rackbook.node_pairs.findings.overview import explain, healthy_rates, share_of_link
from rackbook.node_pairs.readers import as_verdicts
from rackbook.prose import count, listing, sentence


def answer(verdicts: Verdicts | pd.DataFrame) -> str:
    """Say in one sentence which node or link is slow. It takes what `explain` takes."""
    verdicts = as_verdicts(verdicts)
    findings, unit = explain(verdicts), verdicts.unit
    codes = {finding.code for finding in findings}
    clauses = [
        _clause(verdicts, suspects)
        for key in product(("node", "boundary", "rail", "pair"), (False, True))
        if (suspects := [it for it in verdicts.suspects if (it.kind, it.nvlink) == key])
    ]
    if any(finding.code == "failed-pair" for finding in verdicts.findings):
        clauses.append("a run on unknown nodes failed")
    if "all-slow" in codes:
        clauses.append(f"all pairs are slow (about {share_of_link(verdicts):.0%} of the link rate)")
    if "all-collapse" in codes:
        clauses.append(f"the bandwidth of all pairs collapses at {largest_size(verdicts)}")
    healthy = healthy_rates(verdicts)
    if clauses:
        text = listing(clauses)
        if verdicts.healthy_gb_s > 0 and not codes & {"all-slow", "all-collapse"}:
            text += f", while healthy pairs reach {healthy}"
    elif "inconclusive" in codes:
        text = f"the result is inconclusive: most pairs reach about {healthy}, but some may be slow"
    elif "two-nodes" in codes:
        text = f"the only pair reaches {healthy}, but finding a slow {unit} needs at least three"
    else:
        pairs = f"{count(len(verdicts.pairs), 'pair')} of {count(len(verdicts.nodes), unit)}"
        text = f"no slow {unit} or link was found: {pairs} reach about {healthy}"
        text += ", but see the warnings" * any(it.level == "warning" for it in findings)
    if leads := dict.fromkeys(lead.trait.name for lead in find_leads(verdicts)):
        text += f"; the bad pairs point to {listing(leads, 3)}"
    text += " (no network was measured)" * verdicts.is_all_nvlink
    text += " (this is one machine, so no network was measured)" * (unit != "node")
    return sentence(text)


def _clause(verdicts: Verdicts, suspects: list[Suspect]) -> str:
    """Describe suspects of one kind, as in "1 of 8 nodes is slow (node3, at 25.0 GB/s)"."""
    number, details = len({suspect.nodes for suspect in suspects}), []
    match suspects[0].kind:
        case "node":
            subject = f"{number:,} of {count(len(verdicts.nodes), verdicts.unit)}"
            details.append(listing(sorted({it.nodes[0] for it in suspects}, key=natural), 4))
        case "pair":
            subject = f"{number:,} of {count(len(verdicts.pairs), 'pair')}"
            details += ["–".join(suspects[0].nodes)] if number == 1 else []
        case "boundary":
            subject, number = f"traffic between groups of {verdicts.unit}s", 1
        case "rail":
            subject = "every node"
    links = verdicts.links_of(*suspects)
    rates, state = links["busbw_gb_s"], "failing"
    if rates.notna().all():
        state = "slow"
        details.append(f"at {format_gb_s(rates.median())}")
    elif rates.notna().any():
        state = "slow or failing"
        details.append(f"the slow ones at {format_gb_s(rates.median())}")
    if len(largest := collapsed_gb_s(verdicts, links)):
        details.append(f"falling to {format_gb_s(largest.median())} at {largest_size(verdicts)}")
    is_certain = state != "slow" or any(map(verdicts.is_proven, suspects))
    verb = "may be" if not is_certain else "is" if number == 1 else "are"
    text = f"{subject} {verb} {state}{on_rails(verdicts, suspects)}"
    text += " on NVLink" * suspects[0].nvlink
    return f"{text} ({', '.join(details)})" if details else text
