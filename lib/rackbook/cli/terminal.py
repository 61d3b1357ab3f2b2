"""What the commands print."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import click

from rackbook.change.differences import Difference
from rackbook.inputs.units import label
from rackbook.prose import listing
from rackbook.record.findings import Finding
from rackbook.record.result import Result
from rackbook.record.secrets import Secrets
from rackbook.report import outcomes
from rackbook.report.display import printable
from rackbook.report.environment import hardware
from rackbook.suite.catalog import Notebook
from rackbook.suite.plan import PAGE, Plan

VERBOSE = "rackbook.verbose"  # its key in the click context

_COLOURS = {"passed": "green", "failed": "red", "problem": "red", "info": "blue"}
_COLOURS |= {"ok": "green", "broken": "red"}


def line(text: str = "") -> None:
    with suppress(OSError):  # a reader that went away must not cost the reports
        click.echo(text)


def _paragraph(head: str, text: str, colour: str | None = None) -> None:
    """Print text with a hanging indent on a terminal. In a log it stays on one line, for grep."""
    lines = [printable(text)]
    if sys.stdout.isatty():
        width = max(30, min(120, shutil.get_terminal_size().columns) - len(head) - 1)
        lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
    line((click.style(head, fg=colour) + f"\n{' ' * len(head)}".join(lines)).rstrip())


def findings(found: Iterable[Finding]) -> None:
    for finding in found:
        _paragraph(f"  {finding.level:<8} ", finding.text, _COLOURS.get(finding.level, "yellow"))


def result(shown: Result, *, briefly: bool = False) -> None:
    """Print a notebook's status, answer, problems and warnings. --verbose adds its notes."""
    # The verdict on a stage of a check, or on a node under --each-node, comes only at the end.
    is_part = briefly or "node" in shown.point
    outcome = "finished" if shown.outcome == "passed" and is_part else shown.outcome
    colour = "red" if shown.has_problem else _COLOURS.get(shown.status, "yellow")
    took = f" in {shown.seconds:.0f} s" if shown.status == "passed" and shown.seconds else ""
    device = f" ({name})" if (name := hardware(shown.environment)) else ""
    line(f"{shown.folder.path.name}: {click.style(outcome, fg=colour, bold=True)}{took}{device}")
    if shown.error:
        _paragraph("  cause    ", shown.error, "red")
    elif shown.answer:
        _paragraph("  answer   ", shown.answer)
    main, notes = shown.findings_by_priority()
    if click.get_current_context().meta.get(VERBOSE):
        findings([*main, *notes])
    elif not briefly:  # a sweep would repeat its notes for every point
        findings(found for found in main if found.level != "info" or not shown.point)


def for_plan(plan: Plan) -> Callable[[Result], None]:
    """Like `result`. In a check, the verdict merges the stages' findings, so they are left out."""
    return lambda shown: result(shown, briefly=plan.is_check and shown.notebook != PAGE)


def tally(plan: Plan, across: Sequence[Finding]) -> None:
    """End a run of several results with their outcomes, and name those that need attention."""
    if plan.is_check or len(results := plan.all_results()) < 2:
        return
    waiting = sum(not plan.results(point) for point in plan.points)
    names = listing(result.folder.path.name for result in outcomes.urgent(results))
    line(outcomes.tally(results, waiting, across) + (names and f" See {names}."))


def reports(plan: Plan) -> None:
    """Print the paths of the pages. The one to open comes last."""
    folders = [plan.run.notebook(PAGE)] if plan.is_check else plan.run.notebooks()
    written = [folder.report for folder in folders if folder.report.exists()]
    if len(written) == 1:
        line(f"Index:  {plan.run.index.resolve()}")
    line(f"Report: {(written[0] if len(written) == 1 else plan.run.index).resolve()}")


def notebook(shown: Notebook) -> None:
    line(f"{click.style(shown.name, bold=True)}: {shown.question}")
    defaults = {name: f"{name}={label(name, p.default)}" for name, p in shown.parameters.items()}
    width = min(30, max(map(len, defaults.values()), default=0))
    for name, parameter in shown.parameters.items():
        _paragraph(f"  {defaults[name]:<{width}}  ", parameter.help)
    for name, values in shown.presets.items():
        changes = " ".join(f"{key}={label(key, value)}" for key, value in values.items())
        _paragraph(f"  preset {name}: ", changes or "the defaults above")
    line()


def check(name: str, state: str, text: str) -> None:
    _paragraph(f"{state:<7} {name:<14} ", text, _COLOURS.get(state, "yellow"))


def differences(found: Sequence[Difference]) -> None:
    line("Differences from that run:" if found else "No difference is visible from this machine.")
    for kind, name, then, now in found:
        _paragraph(f"  {kind:<8} ", f"{name}: {then} then, {now} now")


def dry_run(plan: Plan) -> None:
    for point in plan.points:
        line(f"{point.name}: {point.notebook}")
        for name, value in Secrets(point.parameters).hide(point.parameters).items():
            line(f"  {'*' if name in point.given else ' '} {name} = {label(name, value)}")
    for rule in plan.expect:
        line(f"Expected: {printable(rule)}")
    line(f"Nothing was run. * marks a value that was set. Results would go to {plan.run.path}.")
