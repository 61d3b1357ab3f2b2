"""Starting a planned run, showing how it went, and exiting with its status."""

import shlex
import sys
from pathlib import Path
from typing import NoReturn

from rackbook.cli import terminal
from rackbook.errors import UsageError
from rackbook.inputs.paths import expand_user
from rackbook.launch import site
from rackbook.record.folder import write_text
from rackbook.report import outcomes
from rackbook.suite import commands, follow
from rackbook.suite.plan import Plan
from rackbook.suite.slurm import batch


def start(plan: Plan, *, slurm: bool, dry_run: bool, wait: bool, junit: Path | None) -> None:
    if junit and slurm and not wait:
        raise UsageError(
            "--junit needs --wait. Without it, copy junit.xml from the run folder later."
        )
    scripts = batch.scripts(plan, site.Site(**plan.site)) if slurm else {}
    if plan.on_kubernetes:
        from rackbook.suite.kubernetes import first_manifests

        scripts["manifests"] = first_manifests(plan)
    if dry_run and scripts:
        terminal.line("\n".join(scripts.values()))
    elif dry_run:
        terminal.dry_run(plan)
    elif slurm:
        commands.submit(plan, scripts)
        show_status(plan, wait=wait, junit=junit)
    else:
        commands.run_here(plan, terminal.for_plan(plan))
        finish(plan, junit)


def show_status(plan: Plan, *, wait: bool, junit: Path | None = None) -> NoReturn:
    path = shlex.quote(str(plan.run.path))
    hint = (
        f"Follow it with `rackbook status {path} --wait`, or stop it with `rackbook cancel {path}`."
    )
    try:
        states = follow.settle(plan)
        if wait and follow.is_active(plan, states):
            follow.wait(plan)
            while plan.is_check and plan.jobs and commands.continue_check(plan):
                follow.wait(plan)
            states = {}
    except KeyboardInterrupt:
        terminal.line(f"\nThe run continues. {hint}")
        sys.exit(1)
    for job, state in states.items():
        terminal.line(f"Slurm job {job}: {state}")
    is_active = follow.is_active(plan, states)
    if plan.is_check and plan.jobs and not is_active:
        commands.conclude_check(plan)
    results = plan.results(*plan.points)
    is_long = len(results) > outcomes.MOST_IN_FULL
    for result in outcomes.urgent(results) if is_long else results:
        terminal.for_plan(plan)(result)
    if is_active:
        terminal.line(hint)
        terminal.line(f"Report, when the run has ended: {plan.run.index.resolve()}")
        sys.exit(0)
    finish(plan, junit)


def finish(plan: Plan, junit: Path | None = None, *, quietly: bool = False) -> NoReturn:
    across = plan.write_index()
    if not quietly:
        terminal.findings(across)
        terminal.tally(plan, across)
        terminal.reports(plan)
    if junit:
        write_text(expand_user(junit), plan.run.junit.read_text(encoding="utf-8"))
    sys.exit(plan.exit_status(across))
