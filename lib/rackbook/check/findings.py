"""The verdict in one sentence, and one finding per fault."""

import math

from rackbook.check.analysis.costs import Costs, Step
from rackbook.check.analysis.faults import Diagnosis, Fault
from rackbook.inputs.units import format_number, format_time
from rackbook.prose import count, listing
from rackbook.record.exclusion import in_terms_of
from rackbook.record.findings import NO_VERDICT, Finding, at_most

_SAME = 1.02  # steps that are this close are reported as equal


def capitalized(title: str, fault: Fault) -> str:
    """A node's name keeps its case at the start of a sentence."""
    return title if fault.node else title[0].upper() + title[1:]


def step_text(step: Step) -> str:
    """Such as "4.1 s (measured)"."""
    return f"{format_time(step.step_ms * 1e3)} ({step.basis})"


def hours_text(hours: float, costs: Costs) -> str:
    return f"{format_number(hours)} {costs.unit}-hours per day"


def explain(diagnosis: Diagnosis, costs: Costs) -> list[Finding]:
    """Return one problem per fault, the most costly first, and one warning per doubt."""
    if not costs.faults:  # beside a proven fault, the table of what was not checked is enough
        doubts = diagnosis.doubts
        return at_most(
            Finding("warning", NO_VERDICT, it.text, sorted(it.suspects)) for it in doubts
        )
    # A missed rule is already a finding of this run.
    faults = [fault for fault in costs.faults if fault.cause != "rule"]
    launcher = diagnosis.stages.setting("launcher")
    return at_most([_problem(fault, costs, launcher) for fault in faults], 6)


def _problem(fault: Fault, costs: Costs, launcher: str | None) -> Finding:
    text, cost = f"{capitalized(fault.title, fault)}.", costs.faults[fault]
    if not math.isnan(cost.lost_hours_per_day):
        text += f" That costs about {hours_text(cost.lost_hours_per_day, costs)}."
    if fault.node and (cost.gain_of_excluding > _SAME or (cost.excluded and not cost.kept)):
        text += f" Until it is repaired, run without it: `--exclude={fault.node}`."
    return Finding(
        "problem", "fault", in_terms_of(launcher, text), [fault.node] if fault.node else []
    )


def answer(diagnosis: Diagnosis, costs: Costs) -> str:
    """Give PASS, FAIL or INCONCLUSIVE in one sentence, with the cluster, hardware and date."""
    stages, now, repaired = diagnosis.stages, costs.steps.get("now"), costs.steps.get("repaired")
    if diagnosis.verdict == "pass":
        text = f"no fault was found, and a training step takes {step_text(now)}" if now else ""
    elif diagnosis.verdict == "inconclusive":
        unsure = listing(dict.fromkeys(doubt.stage for doubt in diagnosis.doubts))
        text = f"no fault is proven, but there is no clear result from {unsure}"
    else:
        text = _faults_text(diagnosis, costs)
        if now and repaired and now.step_ms > _SAME * repaired.step_ms:
            ratio = now.step_ms / repaired.step_ms
            slower = (
                f"{ratio:.1f} times as long as" if ratio >= 1.5 else f"{ratio - 1:.0%} longer than"
            )
            text += f", so a training step takes about {slower} it would after repair"
    return f"{diagnosis.verdict.upper()}: {text} ({stages.description})."


def _faults_text(diagnosis: Diagnosis, costs: Costs) -> str:
    if len(costs.faults) <= 2:
        return listing(fault.title for fault in costs.faults)
    bad, nodes = diagnosis.bad, count(len(diagnosis.stages.nodes), "node")
    clauses = [fault.title for fault in costs.faults if not fault.node]
    need = "need" if bad[1:] else "needs"
    return listing([f"{len(bad):,} of {nodes} {need} attention"] * bool(bad) + clauses)
