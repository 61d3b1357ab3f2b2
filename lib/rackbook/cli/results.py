"""The commands that start from earlier runs: compare, history, rerun and report."""

import shlex
from collections.abc import Mapping
from pathlib import Path

import click

from rackbook.cli import terminal
from rackbook.cli.options import (
    expect_option,
    junit_option,
    out_option,
    rackbook,
    run_folder,
    tolerance_option,
    verbose_flag,
    wait_flag,
)
from rackbook.cli.outcome import finish, start
from rackbook.record.folder import RunFolder
from rackbook.suite import catalog, commands, rules
from rackbook.suite.plan import Plan
from rackbook.suite.points import points
from rackbook.suite.settings import Setting


def _plan_of(notebook: str, options: Mapping[str, object], out: Path | None) -> Plan:
    """Plan one notebook, with the command's options as its parameters."""
    settings = [Setting(key, value) for key, value in options.items() if value is not None]
    return Plan(RunFolder.at(out), points(catalog.select([notebook]), settings, "quick"))


@rackbook.command()
@click.argument("before")
@click.argument("after")
@tolerance_option
@click.option("--markdown", is_flag=True, help="Print only Markdown, for a pull request.")
@junit_option
@verbose_flag
@out_option
def compare(markdown: bool, junit: Path | None, out: Path | None, **values: str | None) -> None:
    """Show what changed between two runs. Exits with 3 if there is a regression."""
    plan = _plan_of("compare", values, out)
    commands.run_here(plan, lambda _: None)
    (result,) = plan.results(plan.points[0])
    if markdown and result.status == "passed":
        terminal.line((result.folder.path / "comparison.md").read_text(encoding="utf-8").rstrip())
    else:
        terminal.result(result)
    finish(plan, junit, quietly=markdown)


@rackbook.command()
@click.argument("runs", nargs=-1, required=True, metavar="FOLDER...")
@click.option("--since", metavar="DATE", help="Ignore earlier runs. Write it like 2026-03-31.")
@tolerance_option
@junit_option
@verbose_flag
@out_option
def history(junit: Path | None, out: Path | None, **values: object) -> None:
    """Show when the results of many runs changed. Exits with 3 while a regression lasts."""
    plan = _plan_of("history", values, out)
    commands.run_here(plan, terminal.result)
    finish(plan, junit)


@rackbook.command()
@run_folder
@out_option
@click.option("--dry-run", is_flag=True, help="Only list what differs, and what would run.")
@wait_flag
@junit_option
@verbose_flag
def rerun(folder: Path, out: Path | None, dry_run: bool, wait: bool, junit: Path | None) -> None:
    """Repeat a run, with its saved notebooks, parameters, seeds and settings.

    This executes the code in the folder, so rerun only a folder that you trust.
    """
    from rackbook.suite import rerun as replanning

    earlier, junit = Plan.read(folder.resolve()), junit and junit.resolve()
    plan = replanning.replan(earlier, RunFolder.at(out))
    terminal.differences(replanning.drift(earlier))
    paths = shlex.join(str(it.run.path) for it in (earlier, plan))
    terminal.line(f"When it has ended, compare the results with: rackbook compare {paths}")
    start(plan, slurm=bool(earlier.jobs), dry_run=dry_run, wait=wait, junit=junit)


@rackbook.command()
@run_folder
@expect_option
@junit_option
@verbose_flag
def report(folder: Path, expect: tuple[str, ...], junit: Path | None) -> None:
    """Write the HTML reports of a run, without measuring again.

    RUN is a run folder, or a notebook that JupyterLab or papermill has run and saved. With a
    notebook, --expect or --junit, the command exits with the run's status. --expect replaces the
    run's rules.
    """
    is_notebook = folder.suffix == ".ipynb" and folder.is_file()
    plan = Plan.read(commands.add_notebook(folder) if is_notebook else folder)
    notebooks = [result.notebook for result in plan.all_results()]
    commands.rebuild(plan, rules.read(expect, notebooks), terminal.result)
    if is_notebook or expect or junit:
        finish(plan, junit)
    terminal.findings(plan.write_index())
    terminal.reports(plan)
