"""`rackbook check`: one command that gives one verdict."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rackbook.cli.options import rackbook
from rackbook.cli.outcome import start
from rackbook.cli.planning import job_options, parameter_options, plan_of, result_options
from rackbook.errors import UsageError
from rackbook.inputs.paths import expand_user
from rackbook.suite import rules, stages


@rackbook.command()
@click.argument("runs", nargs=-1, metavar="[--from RUN...]")
@click.option(
    "--from", "from_runs", is_flag=True, help="Judge these run folders, and measure nothing."
)
@parameter_options
@result_options
@job_options
def check(
    runs: tuple[str, ...],
    from_runs: bool,
    expect: tuple[str, ...],
    junit: Path | None,
    dry_run: bool,
    **options: Any,
) -> None:
    """Say whether a cluster is ready, and what its faults cost.

    This runs node_health, node_pairs, collectives and training on the same nodes, and writes one
    page with the verdict. -p sets a parameter in each of them that has it.

    The exit status is 0 for pass, 3 for fail, and 4 for inconclusive.
    """
    if bool(runs) != from_runs:
        raise UsageError("to judge earlier runs, write: rackbook check --from RUN...")
    if runs and (options["slurm"] or options["kubernetes"]):
        raise UsageError("--from measures nothing, so it needs neither --slurm nor --kubernetes.")
    *measuring, page = stages.notebooks()
    given = {"runs": [str(expand_user(run).resolve()) for run in runs]} if runs else {}
    page = replace(page, presets=dict.fromkeys(["quick", "full"], given))
    plan = plan_of([page] if runs else [*measuring, page], **options)
    plan.expect = rules.read(expect, [notebook.name for notebook in measuring])
    plan.is_check = True
    start(plan, slurm=options["slurm"], dry_run=dry_run, wait=options["wait"], junit=junit)
