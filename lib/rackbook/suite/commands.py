"""The work behind the commands: running, submitting and resuming a plan, and its reports."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import filelock

from rackbook.errors import Error, UsageError
from rackbook.inputs.paths import natural
from rackbook.launch.site import Site
from rackbook.launch.slurm import queue
from rackbook.notebook.progress import say
from rackbook.record import failures
from rackbook.record.folder import RunFolder, comes_true, explained
from rackbook.record.result import Result
from rackbook.suite import follow, runner
from rackbook.suite.closing import close, conclude_open
from rackbook.suite.plan import BatchJob, Plan
from rackbook.suite.points import Point
from rackbook.suite.slurm import batch

Show = Callable[[Result], None]


def run_here(plan: Plan, show: Show) -> None:
    queue.refuse_several_tasks()
    if plan.each_node:
        plan.refuse_secrets()
        if not queue.job_id():
            raise UsageError("--each-node needs an allocation. Add --slurm, or run it in salloc.")
    launchers = [point.parameters.get("launcher") for point in plan.points]
    if plan.interleave and "slurm" in launchers and not queue.job_id():
        raise UsageError("--interleave needs one allocation. Add --slurm, or run it in salloc.")
    _claim(plan)
    runner.run_points(plan, plan.points, show)


def submit(plan: Plan, scripts: dict[str, str]) -> None:
    queue.require("sbatch")
    _claim(plan)
    for job in plan.jobs:
        _submit(plan, job, scripts[job.script])
    plan.write_index()


def _lock(plan: Plan) -> None:
    """Keep other commands out of the run folder for as long as this plan exists.

    The system releases the lock when its process dies. A batch job is protected by its id instead.
    """
    plan.lock = filelock.FileLock(plan.run.lock.resolve(), blocking=False)
    with explained(plan.run.path):
        plan.run.path.mkdir(parents=True, exist_ok=True)
        try:
            plan.lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"another run is writing {plan.run.path}. Wait for it, or choose another --out."
            ) from None


def _claim(plan: Plan) -> None:
    _lock(plan)
    if plan.run.plan.exists() or plan.run.notebooks():
        earlier = Plan.read(plan.run.path)
        if follow.is_active(earlier, follow.settle(earlier)):
            raise UsageError(f"another run is writing {plan.run.path}. Choose another --out.")
    runner.claim(plan)


def _submit(plan: Plan, job: BatchJob, script: str | None = None) -> None:
    try:
        batch.submit(plan, job, script)
        say(f"Submitted Slurm job {job.id}: {' '.join(job.points)}")
    except Error as error:
        close(plan, job, "failed", str(error))
        plan.save()


def resume(plan: Plan, show: Show) -> None:
    """Run what has not passed, in the way that it was first run."""
    if follow.is_active(plan, follow.settle(plan)):
        raise UsageError(f"{plan.run.path} is still running. Wait, or use `rackbook cancel`.")
    _lock(plan)
    left = plan.unfinished(point for point in plan.points if not plan.has_passed(point))
    if gone := [point for point in left if not Path(point.notebook).is_file()]:
        raise UsageError(
            f"the notebook of {gone[0].name} was not found. Use `rackbook run` instead."
        )
    replace(plan, points=left).refuse_secrets()
    if plan.jobs:
        queue.require("sbatch")
    plan.start_over(left)
    for job in plan.jobs:
        if any(point.name in job.points for point in left):
            _submit(plan, job)
    if not plan.jobs:
        plan.run = RunFolder(plan.run.path.resolve())
        with suppress(OSError):
            os.chdir(plan.cwd)
        runner.run_points(plan, left, show)


def continue_check(plan: Plan) -> bool:
    """If a check's job died with its first node, submit the rest of it for the other nodes."""
    results = plan.results(*plan.points[:-1])
    of_job = (it for it in results if it.environment.get("slurm_job") == plan.jobs[-1].id)
    rest = {host for it in results for host in failures.hosts_of(it)} - failures.broken(results)
    if not (rest and any(it.environment["host"] in failures.lost(it) for it in of_job)):
        return False
    nodelist = ",".join(sorted(rest, key=natural))
    for job in plan.jobs:
        job.points = []
    script = batch.scripts(plan, replace(Site(**plan.site), nodes=len(rest), nodelist=nodelist))
    _left_after_requeue(plan)
    _submit(plan, plan.jobs[-1], *script.values())
    return True


def conclude_check(plan: Plan) -> None:
    """Give the verdict on this machine, if the job ended before its page but had reached nodes."""
    *stages, page = plan.points
    has_begun = any(map(failures.hosts_of, plan.results(*stages)))
    if has_begun and not (plan.run.notebook(page.name).notebook.exists() or plan.run.is_read_only):
        _lock(plan)
        plan.start_over([page])
        runner.run_points(plan, [page], lambda _: None)


def rebuild(plan: Plan, rules: list[str], show: Show) -> None:
    """Write each report again from the run folder, with new rules if there are any."""
    from rackbook.record import tables
    from rackbook.report.page import write_report

    results = plan.all_results()
    for result in results:  # report a damaged table before anything is written
        tables.check(result.folder)
    if rules:
        if plan.is_running():
            raise UsageError(
                f"{plan.run.path} has not ended. Check `rackbook status`, and try again."
            )
        plan.expect = rules
        if plan.run.plan.exists():
            plan.save()
    if not plan.run.plan.exists():
        _add_missing_notebooks(results)
        plan.write_index()  # so that the reports can link to it
    for result in results:
        for folder in (*result.folder.launches(), result.folder):
            write_report(folder)
        show(plan.judge(result) if rules else result)


def add_notebook(path: Path) -> Path:
    """Copy a notebook that JupyterLab or papermill saved into its run, and return that folder."""
    from rackbook.notebook import saved

    folder = saved.folder_of(path)
    saved.copy_into(folder, path, {})
    return folder.path


def _add_missing_notebooks(results: list[Result]) -> None:
    from rackbook.notebook import saved

    for folder in (result.folder for result in results if not result.folder.notebook.exists()):
        if path := saved.find_notebook(folder):
            saved.copy_into(folder, path, {})
        else:
            say(
                f"rackbook: the report of {folder.path.name} will have no plots, because its "
                "notebook was not found. Save it, and run: rackbook report NOTEBOOK.ipynb"
            )


def run_job(path: Path, script: str, show: Show) -> Plan:
    """Run a batch job's points. After a requeue, run those that were interrupted or not started."""
    plan = _read_when_visible(path)
    job = next(job for job in plan.jobs if job.script == script)
    plan = replace(plan, points=plan.points_of(job))
    for result in filter(runner.is_open, plan.results(*plan.points)):
        cause = (
            f"the job was requeued without warning: {result.environment['host']} may have failed."
        )
        say(f"{result.folder.path.name}: {result.error or cause}")
        conclude_open(result, "failed", cause)
    runner.run_points(plan, _left_after_requeue(plan), show)
    Plan.read(path).write_index()
    return plan


def _left_after_requeue(plan: Plan) -> list[Point]:
    """Move the attempts aside that are to be repeated, and return the points to run."""
    if plan.is_check:  # each stage tells from its results what it has left to do
        for result in plan.results(*plan.points):
            if result.status != "passed" and not failures.blamed(result):
                result.folder.move_aside()
        return plan.points
    # What failed stays failed: a pass on other nodes would hide the one that broke.
    statuses = [{result.status for result in plan.results(point)} for point in plan.points]
    left = [
        point
        for point, had in zip(plan.points, statuses, strict=True)
        if not had or ("interrupted" in had and "failed" not in had)
    ]
    if not any("failed" in had for had in statuses):
        left = plan.unfinished(left)
    plan.start_over(left)
    return left


def run_node(path: Path, name: str) -> None:
    """One node's part in --each-node."""
    from rackbook.suite.slurm import each_node

    host, plan = each_node.narrow_to_this_node(), _read_when_visible(path)
    point = each_node.on_node(next(point for point in plan.points if point.name == name), host)
    runner.run_points(replace(plan, each_node=False), [point], lambda _: None)


def _read_when_visible(path: Path) -> Plan:
    if not comes_true(RunFolder(path).plan.exists):
        raise Error(f"this node cannot see {path}. Put --out on a shared file system.")
    return Plan.read(path)
