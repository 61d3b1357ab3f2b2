"""Each fault with its evidence, cost and remedy: on the page, and in Markdown for a ticket."""

import math
import re
import shlex
from dataclasses import dataclass
from typing import NamedTuple

from rackbook.check.analysis.causes import CAUSES
from rackbook.check.analysis.costs import Cost, Costs
from rackbook.check.analysis.faults import Diagnosis, Fault
from rackbook.check.findings import answer, capitalized, hours_text, step_text
from rackbook.check.readers import Stage
from rackbook.inputs.units import format_number, label
from rackbook.prose import count, listing
from rackbook.record.exclusion import in_terms_of, is_safe_name, write_exclude
from rackbook.record.folder import write_text
from rackbook.record.secrets import Secrets
from rackbook.report.display import Note
from rackbook.report.environment import node_rows
from rackbook.report.templating import render_part
from rackbook.run import Run

_MOST_ON_PAGE = 20
_MOST_SYMPTOMS = 6
_ADVICE = re.compile(r"(Check|Drain|Fix|Improve|Look|Replace|Reseat|Reset|Test|To run|Unless) ")
_EXCLUDING = re.compile(r", or (run without it|exclude the nodes).*")
# The parameters that a vendor needs in order to see the same result.
_REPRODUCING = ("logs", "files", "burn_in", "max_bytes", "link_gbit_s", "model", "parallelism")


class Card(NamedTuple):
    title: str
    evidence: list[tuple[str, str]]  # the stage, and what it found
    cost: str
    remedy: str
    command: str


@dataclass
class Cards:
    cards: list[Card]
    together: str  # what all faults cost, if there are several

    def _repr_html_(self) -> str:
        return render_part("faults", self.cards[:_MOST_ON_PAGE], len(self.cards), self.together)

    def __repr__(self) -> str:
        return "\n".join(f"{card.title}. {card.cost} {card.remedy}" for card in self.cards)


def show_faults(diagnosis: Diagnosis, costs: Costs) -> Cards | Note:
    """Show each fault with its evidence, its cost and its remedy, the most costly first."""
    if not costs.faults:
        return Note("No fault was found.")
    return Cards(_cards(diagnosis, costs), _together(diagnosis, costs))


def _together(diagnosis: Diagnosis, costs: Costs) -> str:
    if len(costs.faults) < 2 or math.isnan(costs.lost_hours_per_day):
        return ""
    total = hours_text(costs.lost_hours_per_day, costs)
    text = (
        "Each cost and remedy is for that fault alone. The costs do not add up, because a step "
        f"waits only for the worst fault. Together they are {total}."
    )
    if rest := costs.steps.get("without the bad nodes"):
        share = _share_text(Cost(kept=costs.steps["now"], excluded=rest).gain_of_excluding)
        text += f" Without {listing(diagnosis.bad)}, the job reaches {share} today's throughput."
    return text


def _share_text(share: float) -> str:
    return f"{share:.1f} times" if share >= 1.5 else f"{share:.0%} of"


def _cards(diagnosis: Diagnosis, costs: Costs) -> list[Card]:
    cards, launcher = [], diagnosis.stages.setting("launcher")
    for fault, cost in costs.faults.items():
        evidence, advice = [], []
        for stage, finding in fault.symptoms[:_MOST_SYMPTOMS]:
            # A finding gives its evidence, and then what to do.
            sentences = re.split(r"(?<=\.) (?=[A-Z])", finding.text)
            first = next((at for at, it in enumerate(sentences) if at and _ADVICE.match(it)), None)
            evidence.append((stage.notebook if stage else "rule", " ".join(sentences[:first])))
            advice += [_EXCLUDING.sub(".", sentences[first])] if first else []
        if more := fault.symptoms[_MOST_SYMPTOMS:]:
            evidence.append(
                ("other", f"{count(len(more), 'more finding')} in the stages' reports.")
            )
        evidence += _effect_on_collectives(fault, diagnosis)
        remedy = f"{next(iter(advice), CAUSES[fault.cause].remedy)} {_keep_or_exclude(fault, cost)}"
        stage = fault.symptoms[0].stage
        cards.append(
            Card(
                capitalized(fault.title, fault),
                list(dict.fromkeys(evidence)),
                _cost_text(cost, costs),
                in_terms_of(launcher, remedy.strip()),
                _command(stage, fault, diagnosis.bad) if stage else "",
            )
        )
    return cards


def _effect_on_collectives(fault: Fault, diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """A slow link's effect, from the runs with and without the bad nodes."""
    runs = [stage for stage in diagnosis.stages.of("collectives") if fault.node in stage.hosts]
    if (
        fault.cause != "network"
        or not runs
        or not (healthy := diagnosis.without_bad_nodes(runs[0]))
    ):
        return []
    columns = ["collective", "busbw_gb_s"]
    whole, rest = (it.table("verdicts", columns) for it in (runs[0], healthy))
    text = "{} reached {} GB/s on all nodes, and {} GB/s on the healthy nodes alone."
    return [
        ("collectives", text.format(name, format_number(slow), format_number(fast)))
        for name, slow, fast in whole.merge(rest, on="collective").head(1).to_numpy()
    ]


def _cost_text(cost: Cost, costs: Costs) -> str:
    if not costs.steps:
        return "Not known, because there is no result of the training notebook."
    if math.isnan(cost.lost_hours_per_day):
        return "Not known. No loss of speed could be measured for it."
    lost = hours_text(cost.lost_hours_per_day, costs)
    if not cost.kept:
        return f"Jobs cannot rely on this node. That loses {lost} (forecast)."
    share = cost.lost_hours_per_day / costs.hours_per_day
    return (
        f"With {'only ' * (len(costs.faults) > 1)}this fault a step takes {step_text(cost.kept)}, "
        f"and once repaired {step_text(costs.steps['repaired'])}. That loses {share:.0%} of the "
        f"cluster's capacity, or {lost} (forecast)."
    )


def _keep_or_exclude(fault: Fault, cost: Cost) -> str:
    if not fault.node:
        return ""
    without = f"run without it (`--exclude={fault.node}`)"
    if not (cost.kept and cost.excluded) or math.isnan(gain := cost.gain_of_excluding):
        return f"Until then, {without}."
    basis = "measured" if cost.kept.basis == cost.excluded.basis == "measured" else "forecast"
    share = _share_text(gain)
    rest = f"the other {count(cost.excluded.nodes, 'node')} would reach {share} the throughput"
    choice = without if gain > 1 else "keeping it is better than excluding it"
    return f"Until then, {choice}: {rest} that the job has with it ({basis})."


def _command(stage: Stage, fault: Fault, bad: list[str]) -> str:
    """A command that shows the fault again: a faulty node runs with three healthy ones."""
    result = stage.result
    words = ["rackbook", "run", stage.notebook]
    given = {name: result.parameters.get(name) for name in (*_REPRODUCING, "env")}
    given["device"] = result.environment.get("device")
    for name, value in given.items():
        words += ["-p", f"{name}={label(name, value)}"] if value else []
    if (launcher := result.environment.get("launcher")) in ("slurm", "kubernetes"):
        peers = sorted(stage.hosts.difference(bad))[:3]
        nodes = filter(is_safe_name, [fault.node, *peers] if fault.node else sorted(stage.hosts))
        words += [f"--{launcher}", f"--nodelist={','.join(nodes)}"]
        gpus = max((len(node["gpus"]) for node in result.environment.get("nodes", [])), default=0)
        words += [f"--gpus-per-node={gpus}"] if gpus else []
        image = result.environment.get("image")
        words += [f"--image={image}" if image else "--wait"]
    return shlex.join(words)


def save_files(diagnosis: Diagnosis, costs: Costs, run: Run) -> Note:
    """Write `exclude.txt` with the bad nodes, and `ticket.md` for a vendor, beside the page."""
    launcher = diagnosis.stages.setting("launcher")
    write_exclude(run.folder, diagnosis.bad, launcher)
    write_text(run.folder / "ticket.md", Secrets({}).hide(_ticket(diagnosis, costs)))
    usage = "`exclude.txt` lists the bad nodes, for `sbatch $(cat exclude.txt) job.sh`."
    if launcher == "kubernetes":
        usage = "`exclude.yaml` is a pod template that avoids the bad nodes."
    return Note(
        f"Several files are saved beside this page. {usage} `ticket.md` has the evidence and the "
        "versions for a vendor. `tables/verdict.csv` has the verdict for scripts."
    )


def _ticket(diagnosis: Diagnosis, costs: Costs) -> str:
    """Anything from a log or a node is indented as code, so that it stays text."""

    def block(*lines: str) -> str:
        return "\n".join(f"    {part}" for line in lines for part in line.splitlines())

    parts = ["# Cluster check", block(answer(diagnosis, costs))]
    parts += [block(f"Costs are for {costs.job}.")] if costs.job and costs.faults else []
    for number, card in enumerate(_cards(diagnosis, costs), 1):
        parts += [f"## Fault {number}", block(card.title), "Evidence:"]
        parts.append(block(*(f"{stage}: {text}" for stage, text in card.evidence)))
        parts += ["Cost:", block(card.cost), "Remedy:", block(card.remedy)]
        parts += ["To reproduce it:", block(card.command)] if card.command else []
    if together := _together(diagnosis, costs):
        parts += ["## All faults together", block(together)]
    if diagnosis.doubts:
        parts += ["## Not settled", block(*(doubt.text for doubt in diagnosis.doubts))]
    environments = [stage.result.environment for stage in diagnosis.stages.all]
    versions: dict[str, dict[str, None]] = {}
    for environment in environments:
        settings = environment.get("versions", {}) | environment.get("variables", {})
        for name, version in settings.items():
            versions.setdefault(name, {}).update({version: None} if version else {})
    parts += ["## Versions and settings", "If the stages differ, each value is listed."]
    parts.append(block(*(f"{name}: {listing(known)}" for name, known in versions.items() if known)))
    if rows := node_rows(max(environments, key=lambda it: len(it.get("nodes", [])))):
        parts += [
            "## Hardware",
            block(*("{}: {}; GPUs: {}; links: {}".format(*row) for row in rows)),
        ]
    return "\n\n".join(parts) + "\n"
