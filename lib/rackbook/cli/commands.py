"""The commands that run notebooks and follow a run."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rackbook.cli import terminal
from rackbook.cli.options import (
    junit_option,
    rackbook,
    run_folder,
    verbose_flag,
    wait_flag,
)
from rackbook.cli.outcome import finish, show_status, start
from rackbook.cli.planning import job_options, parameter_options, plan_of, result_options
from rackbook.errors import UsageError
from rackbook.suite import catalog, commands, follow, rules
from rackbook.suite.plan import Plan


@rackbook.command("list")
@click.argument("names", nargs=-1, metavar="[NAME|PATH]...")
def list_notebooks(names: tuple[str, ...]) -> None:
    """Show each notebook's question, parameters and presets."""
    for notebook in catalog.select(names) if names else map(catalog.read, catalog.shipped()):
        terminal.notebook(notebook)


@rackbook.command()
@click.argument(
    "names", nargs=-1, required=True, metavar="NAME|PATH|all...", envvar="RACKBOOK_NOTEBOOKS"
)
@parameter_options
@click.option(
    "--sweep", "sweeps", multiple=True, metavar="KEY=A,B", help="Run once for each value."
)
@click.option(
    "--interleave", is_flag=True, help="Alternate between sweep values, and compare them."
)
@result_options
@click.option("--each-node", is_flag=True, help="Test each node separately, in parallel.")
@click.option("--list-extras", is_flag=True, hidden=True)  # for run_all.sh
@job_options
def run(
    names: tuple[str, ...],
    expect: tuple[str, ...],
    junit: Path | None,
    dry_run: bool,
    each_node: bool,
    list_extras: bool,
    **options: Any,
) -> None:
    """Run notebooks, and write their reports.

    -f overrides the preset, -p overrides -f, and --sweep overrides -p.

    The exit status is 0 if all notebooks passed, 1 if one did not finish, 2 for bad usage, and 3 if
    all finished but one found a problem or missed a rule.
    """
    plan = plan_of(catalog.select(names), **options)
    plan.each_node = each_node
    if plan.interleave and (each_node or not any(point.swept for point in plan.points)):
        raise UsageError("--interleave needs --sweep KEY=A,B, and cannot be used with --each-node.")
    if each_node and plan.on_kubernetes:
        raise UsageError("--each-node needs Slurm. To compare nodes, run node_health instead.")
    if "all" in names:
        asked = {str(found.path) for found in catalog.select([n for n in names if n != "all"])}
        plan.points = [replace(point, by_name=point.notebook in asked) for point in plan.points]
    plan.expect = rules.read(expect, [Path(point.notebook).stem for point in plan.points])
    if not list_extras:
        start(plan, slurm=options["slurm"], dry_run=dry_run, wait=options["wait"], junit=junit)
    elif not dry_run:
        needs = (catalog.read(Path(it.notebook)).extras(it.parameters) for it in plan.points)
        for extra in sorted({extra for extras in needs for extra in extras}):
            terminal.line(f"extra {extra}")


@rackbook.command()
@run_folder
@wait_flag
@verbose_flag
@junit_option
def status(folder: Path, wait: bool, junit: Path | None) -> None:
    """Show the state of a run. If it has ended, exit with its status."""
    show_status(Plan.read(folder), wait=wait, junit=junit)


@rackbook.command()
@run_folder
def cancel(folder: Path) -> None:
    """Stop a run, keeping what it has measured."""
    follow.cancel(plan := Plan.read(folder))
    for result in plan.all_results():
        terminal.line(f"{result.folder.path.name}: {result.outcome}")
    terminal.reports(plan)


@rackbook.command()
@run_folder
@wait_flag
@verbose_flag
def resume(folder: Path, wait: bool) -> None:
    """Run the notebooks of a run that have not passed."""
    commands.resume(plan := Plan.read(folder), terminal.result)
    if plan.jobs:
        show_status(plan, wait=wait)
    finish(plan)


@rackbook.command(hidden=True)
@run_folder
@click.argument("script")
def job(folder: Path, script: str) -> None:
    """What a batch script calls."""
    sys.exit(commands.run_job(folder, script, terminal.result).exit_status())


@rackbook.command(hidden=True)
@run_folder
@click.argument("point")
def node(folder: Path, point: str) -> None:
    """What --each-node starts on a node."""
    commands.run_node(folder, point)
