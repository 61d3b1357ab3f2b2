"""The commands and their options."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import click

from rackbook.cli import terminal
from rackbook.errors import UsageError
from rackbook.inputs.paths import expand_user
from rackbook.launch import site
from rackbook.record.folder import RunFolder, write_text
from rackbook.suite import catalog, commands, follow, rules, settings
from rackbook.suite.plan import Plan
from rackbook.suite.points import points
from rackbook.suite.slurm import batch

PATH = click.Path(path_type=Path)
run_folder = click.argument("folder", metavar="RUN", type=PATH)
wait_flag = click.option("--wait", is_flag=True, help="Follow the job, and exit with its status.")

out_option = click.option(
    "--out", metavar="DIR", type=PATH, help="The run folder. [outputs/<time>-<id>]"
)
expect_option = click.option(
    "--expect",
    multiple=True,
    metavar="RULE|FILE",
    help="Such as 'all_reduce plateau >= 400 GB/s'. A miss exits with 3.",
)
junit_option = click.option(
    "--junit", metavar="FILE", type=PATH, help="Copy the run's junit.xml here, once it is over."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="rackbook")
def rackbook() -> None:
    """Benchmark machine-learning clusters, with notebooks that say what is slow and why."""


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
    "-p", "values", multiple=True, metavar="KEY=VALUE", help="Set a parameter. A list is 1,8,32."
)
@click.option(
    "-f", "files", multiple=True, metavar="FILE", type=PATH, help="Read parameters from YAML."
)
@click.option("--preset", default="quick", metavar="quick|full", help="full is for a real cluster.")
@click.option(
    "--sweep", "sweeps", multiple=True, metavar="KEY=A,B", help="Run once for each value."
)
@click.option("--interleave", is_flag=True, help="A sweep's points take turns, and are compared.")
@expect_option
@junit_option
@out_option
@click.option("--dry-run", is_flag=True, help="Show what would run, or the batch script.")
@click.option("--each-node", is_flag=True, help="Run on every node at once, each by itself.")
@click.option("--slurm", is_flag=True, help="Submit a batch job, with the options below.")
@click.option("--nodes", metavar="N")
@click.option("--gpus-per-node", metavar="G")
@click.option("--partition", metavar="NAME")
@click.option("--account", metavar="NAME")
@click.option("--time", metavar="LIMIT", help="Such as 30, 90m or 1:30:00.")
@click.option("--nodelist", metavar="NODES")
@click.option("--sbatch", multiple=True, metavar="ARG", help="Such as --sbatch=--exclude=node3.")
@wait_flag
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
    wait: bool,
    **job: Any,
) -> None:
    """Run notebooks, and write their reports.

    A preset is overridden by -f, then -p, then --sweep. The exit status is 0 if all passed, 1 if a
    notebook did not, 2 for bad usage, and 3 if all ran and one found a problem or missed a rule.
    """
    given = [setting for file in files for setting in settings.from_file(file)]
    given += [*settings.from_options(values), *settings.from_options(sweeps, swept=True)]
    if not slurm and (stray := [name for name, value in (job | {"wait": wait}).items() if value]):
        raise UsageError(f"--{stray[0].replace('_', '-')} is for a batch job. Add --slurm.")
    job_site = site.read().overridden(**job)
    planned = points(catalog.select(names), given, preset, batch=slurm, interleave=interleave)
    if interleave and (each_node or not any(point.swept for point in planned)):
        raise UsageError("--interleave takes a sweep, as in --sweep KEY=A,B, and no --each-node.")
    sizes = [point.parameters.get("nodes") for point in planned]
    if job["nodes"] and any(size not in (None, job_site.nodes) for size in sizes):
        raise UsageError("--nodes and the parameter `nodes` disagree. Give one of them.")
    if "all" in names:
        asked = {str(found.path) for found in catalog.select([n for n in names if n != "all"])}
        planned = [replace(point, by_name=point.notebook in asked) for point in planned]
    plan = Plan(RunFolder.at(out), planned, each_node, interleave=interleave, site=vars(job_site))
    plan.expect = rules.read(expect, [Path(point.notebook).stem for point in planned])
    start(plan, slurm=slurm, dry_run=dry_run, wait=wait, junit=junit)


@rackbook.command()
@run_folder
@wait_flag
@junit_option
def status(folder: Path, wait: bool, junit: Path | None) -> None:
    """Say how a run stands. Once it is over, exit with its status."""
    _show(Plan.read(folder), wait=wait, junit=junit)


@rackbook.command()
@run_folder
def cancel(folder: Path) -> None:
    """Stop a run, keeping what it has measured."""
    follow.cancel(plan := Plan.read(folder))
    for name, state in plan.statuses().items():
        terminal.line(f"{name}: {state}")
    terminal.reports(plan)


@rackbook.command()
@run_folder
@wait_flag
def resume(folder: Path, wait: bool) -> None:
    """Run the notebooks of a run that have not passed."""
    commands.resume(plan := Plan.read(folder), terminal.result)
    if plan.jobs:
        _show(plan, wait=wait)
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


def start(plan: Plan, *, slurm: bool, dry_run: bool, wait: bool, junit: Path | None) -> None:
    if junit and slurm and not wait:
        raise UsageError("--junit needs --wait. Or take junit.xml from the run folder later.")
    scripts = batch.scripts(plan, site.Site(**plan.site)) if slurm else {}
    if dry_run and slurm:
        terminal.line("\n".join(scripts.values()))
    elif dry_run:
        terminal.dry_run(plan)
    elif slurm:
        commands.submit(plan, scripts)
        _show(plan, wait=wait, junit=junit)
    else:
        commands.run_here(plan, terminal.result)
        finish(plan, junit)


def _show(plan: Plan, *, wait: bool, junit: Path | None = None) -> NoReturn:
    path = shlex.quote(str(plan.run.path))
    hint = (
        f"Follow it with `rackbook status {path} --wait`, or stop it with `rackbook cancel {path}`."
    )
    try:
        states = follow.settle(plan)
        if wait and follow.is_active(plan, states):
            follow.wait(plan)
            states = {}
    except KeyboardInterrupt:
        terminal.line(f"\nThe run goes on. {hint}")
        sys.exit(1)
    for job, state in states.items():
        terminal.line(f"Slurm job {job}: {state}")
    for point in plan.points:
        for result in plan.results(point):
            terminal.result(result)
    if follow.is_active(plan, states):
        terminal.line(hint)
        terminal.line(f"Report, once it is over: {plan.run.index.resolve()}")
        sys.exit(0)
    finish(plan, junit)


def finish(plan: Plan, junit: Path | None = None, *, quietly: bool = False) -> NoReturn:
    across = plan.write_index()
    if not quietly:
        terminal.findings(across)
        terminal.reports(plan)
    if junit:
        write_text(expand_user(junit), plan.run.junit.read_text(encoding="utf-8"))
    sys.exit(plan.exit_status(across))
