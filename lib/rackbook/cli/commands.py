"""The commands that run notebooks and follow a run."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rackbook.cli import terminal
from rackbook.cli.options import (
    PATH,
    expect_option,
    junit_option,
    out_option,
    rackbook,
    run_folder,
    verbose_flag,
    wait_flag,
)
from rackbook.cli.outcome import finish, show_status, start
from rackbook.errors import UsageError
from rackbook.launch import site
from rackbook.record.folder import RunFolder
from rackbook.record.result import load_all
from rackbook.suite import catalog, commands, follow, rules, settings
from rackbook.suite.plan import Plan
from rackbook.suite.points import points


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
@click.option(
    "-p",
    "values",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set a parameter. Write a list as 1,8,32.",
)
@click.option(
    "-f", "files", multiple=True, metavar="FILE", type=PATH, help="Read parameters from YAML."
)
@click.option(
    "--preset", default="quick", metavar="quick|full", help="Run size. Use full on a real cluster."
)
@click.option(
    "--sweep", "sweeps", multiple=True, metavar="KEY=A,B", help="Run once for each value."
)
@click.option(
    "--interleave", is_flag=True, help="Alternate between sweep values, and compare them."
)
@expect_option
@junit_option
@out_option
@click.option("--dry-run", is_flag=True, help="Show what would run, or the batch script.")
@click.option("--each-node", is_flag=True, help="Test each node separately, in parallel.")
@click.option("--slurm", is_flag=True, help="Submit a batch job, with the options below.")
@click.option("--nodes", metavar="N")
@click.option("--gpus-per-node", metavar="G")
@click.option("--partition", metavar="NAME")
@click.option("--account", metavar="NAME")
@click.option("--time", metavar="LIMIT", help="Time limit, such as 30, 90m or 1:30:00.")
@click.option("--nodelist", metavar="NODES")
@click.option(
    "--sbatch", multiple=True, metavar="ARG", help="Extra option, such as --sbatch=--exclude=node3."
)
@click.option("--list-extras", is_flag=True, hidden=True)  # for run_all.sh
@wait_flag
@verbose_flag
def run(
    names: tuple[str, ...],
    values: tuple[str, ...],
    files: tuple[Path, ...],
    preset: str,
    sweeps: tuple[str, ...],
    interleave: bool,
    expect: tuple[str, ...],
    junit: Path | None,
    out: Path | None,
    dry_run: bool,
    each_node: bool,
    slurm: bool,
    list_extras: bool,
    wait: bool,
    **job: Any,
) -> None:
    """Run notebooks, and write their reports.

    -f overrides the preset, -p overrides -f, and --sweep overrides -p.

    The exit status is 0 if all notebooks passed, 1 if one did not finish, 2 for bad usage, and 3 if
    all finished but one found a problem or missed a rule.
    """
    given = [setting for file in files for setting in settings.from_file(file)]
    given += [*settings.from_options(values), *settings.from_options(sweeps, swept=True)]
    if not slurm and (stray := [name for name, value in (job | {"wait": wait}).items() if value]):
        raise UsageError(f"--{stray[0].replace('_', '-')} is for a batch job. Add --slurm.")
    job_site = site.read().overridden(**job)
    planned = points(catalog.select(names), given, preset, batch=slurm, interleave=interleave)
    if interleave and (each_node or not any(point.swept for point in planned)):
        raise UsageError("--interleave needs --sweep KEY=A,B, and cannot be used with --each-node.")
    sizes = [point.parameters.get("nodes") for point in planned]
    if job["nodes"] and any(size not in (None, job_site.nodes) for size in sizes):
        raise UsageError("--nodes and the parameter `nodes` disagree. Give one of them.")
    if "all" in names:
        asked = {str(found.path) for found in catalog.select([n for n in names if n != "all"])}
        planned = [replace(point, by_name=point.notebook in asked) for point in planned]
    plan = Plan(RunFolder.at(out), planned, each_node, interleave=interleave, site=vars(job_site))
    plan.expect = rules.read(expect, [Path(point.notebook).stem for point in planned])
    if not list_extras:
        start(plan, slurm=slurm, dry_run=dry_run, wait=wait, junit=junit)
    elif not dry_run:
        needs = (catalog.read(Path(it.notebook)).extras(it.parameters) for it in planned)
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
    for result in load_all(plan.run.notebooks()):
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
