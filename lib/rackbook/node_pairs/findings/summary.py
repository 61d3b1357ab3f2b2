"""The one-sentence answer of a survey."""

import pandas as pd

from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.diagnosis import Suspect
from rackbook.node_pairs.findings.faults import format_gb_s, on_rails
from rackbook.node_pairs.findings.overview import explain, share_of_link
from rackbook.node_pairs.readers import as_verdicts
from rackbook.prose import count, listing


def answer(verdicts: Verdicts | pd.DataFrame) -> str:
    """Say in one sentence which node or link is slow. It takes what `explain` takes."""
    verdicts = as_verdicts(verdicts)
    findings, unit = explain(verdicts), verdicts.unit
    codes = {finding.code for finding in findings}
    clauses = [
        _clause(verdicts, suspects)
        for kind in ("node", "boundary", "rail", "pair")
        if (suspects := [suspect for suspect in verdicts.suspects if suspect.kind == kind])
    ]
    if any(finding.code == "failed-pair" for finding in verdicts.findings):
        clauses.append("a run on unknown nodes failed")
    if "all-slow" in codes:
        clauses.append(f"all pairs are slow (about {share_of_link(verdicts):.0%} of the link rate)")
    healthy = format_gb_s(verdicts.healthy_gb_s) + " per rail" * (len(verdicts.rails) > 1)
    if clauses:
        text = listing(clauses)
        if verdicts.healthy_gb_s > 0 and "all-slow" not in codes:
            text += f", while healthy pairs reach {healthy}"
    elif "inconclusive" in codes:
        text = f"the result is inconclusive: most pairs reach about {healthy}, but some may be slow"
    elif "two-nodes" in codes:
        text = f"the only pair reaches {healthy}, but finding a slow {unit} needs at least three"
    else:
        pairs = f"{count(len(verdicts.pairs), 'pair')} of {count(len(verdicts.nodes), unit)}"
        text = f"no slow {unit} or link was found: {pairs} reach about {healthy}"
        text += ", but see the warnings" * any(it.level == "warning" for it in findings)
    text += " (this is one machine, so no network was measured)" * (unit != "node")
    return f"{text[0].upper()}{text[1:]}."


def _clause(verdicts: Verdicts, suspects: list[Suspect]) -> str:
    """Describe suspects of one kind, as in "1 of 8 nodes is slow (node3, at 25.0 GB/s)"."""
    number, details = len({suspect.nodes for suspect in suspects}), []
    match suspects[0].kind:
        case "node":
            subject = f"{number:,} of {count(len(verdicts.nodes), verdicts.unit)}"
            details.append(listing(verdicts.faulty_nodes, 4))
        case "pair":
            subject = f"{number:,} of {count(len(verdicts.pairs), 'pair')}"
            details += ["–".join(suspects[0].nodes)] if number == 1 else []
        case "boundary":
            subject, number = f"traffic between groups of {verdicts.unit}s", 1
        case "rail":
            subject = "every node"
    rates, state = verdicts.links_of(*suspects)["busbw_gb_s"], "failing"
    if rates.notna().all():
        state = "slow"
        details.append(f"at {format_gb_s(rates.median())}")
    elif rates.notna().any():
        state = "slow or failing"
        details.append(f"the slow ones at {format_gb_s(rates.median())}")
    is_certain = state != "slow" or any(map(verdicts.is_proven, suspects))
    verb = "may be" if not is_certain else "is" if number == 1 else "are"
    text = f"{subject} {verb} {state}{on_rails(verdicts, suspects)}"
    return f"{text} ({', '.join(details)})" if details else text
