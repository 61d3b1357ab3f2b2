"""Following and cancelling a run from another process."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rackbook.errors import Error
from rackbook.launch.slurm import queue
from rackbook.notebook.progress import say
from rackbook.record.provenance import hostname
from rackbook.record.result import Result, Status
from rackbook.suite.closing import conclude_open
from rackbook.suite.plan import Plan
from rackbook.suite.runner import is_open, is_running_here
from rackbook.suite.slurm.states import State, settle_job

_CANCEL_S = 120


def settle(plan: Plan) -> dict[str, State]:
    """Bring the statuses in the run folder up to date, and return the state of each job."""
    before = _snapshot(plan)
    states = {job.id: settle_job(plan, job) for job in plan.jobs if job.id}
    for result in plan.all_results():
        if is_open(result) and (cause := _abandoned(result, states)):
            conclude_open(result, "failed", cause)
    if _snapshot(plan) != before:
        plan.write_index()
    return states


def _snapshot(plan: Plan) -> list[tuple[Path, Status, bool]]:
    return [(it.folder.path, it.status, is_open(it)) for it in plan.all_results()]


def _abandoned(result: Result, states: dict[str, State]) -> str | None:
    """Why a result that no job of the plan writes will never end, if so."""
    if (job := result.environment.get("slurm_job")) in states:
        return None
    if result.environment.get("host") == hostname():
        return None if is_running_here(result) else "the process that ran it was killed."
    if job and (state := State.of(job)).is_over:
        return f"Slurm job {job} ended before the notebook finished. The job is {state}."
    return None


def is_active(plan: Plan, states: dict[str, State]) -> bool:
    return plan.is_running() or not all(s.is_over for s in states.values())


def wait(plan: Plan, deadline: float = float("inf"), tell: Callable[[str], None] = say) -> bool:
    """Print each job's state and log until the run ends. Return False if the deadline passes."""
    told: dict[str, State] = {}
    logs = {job.log: _size(plan.run.jobs / job.log) for job in plan.jobs}
    began = time.monotonic()
    while time.monotonic() < deadline:
        try:
            states = settle(plan)
        except queue.NoAnswer as error:  # a busy controller does not end the job
            tell(str(error))
            time.sleep(30)
            continue
        for job, state in states.items():
            if told.get(job) != state:
                tell(f"Slurm job {job}: {state}")
        told = states
        for name, read in logs.items():
            with suppress(OSError), (plan.run.jobs / name).open("rb") as log:
                log.seek(read)
                for line in log.read().splitlines(keepends=True):
                    if line.endswith(b"\n"):
                        logs[name] += len(line)
                        if not line.startswith(b"  "):  # findings are shown at the end
                            tell(line.decode(errors="replace").rstrip())
        if not is_active(plan, states):
            return True
        time.sleep(min(15, 1 + (time.monotonic() - began) / 100))  # go easy on the controller
    return False


def _size(log: Path) -> int:
    return log.stat().st_size if log.exists() else 0


def cancel(plan: Plan) -> None:
    """Stop a run, wherever it goes on, and wait for its reports."""
    jobs = [job for job, state in settle(plan).items() if not state.is_over]
    for result in plan.all_results():
        job = result.environment.get("slurm_job")
        if result.status != "running" or job in jobs:
            continue
        if is_running_here(result):
            os.kill(result.environment["pid"], signal.SIGTERM)
        else:  # the allocation is the user's own, and may hold other work
            how = f"scancel {job}" if job else f"rackbook cancel on {result.environment['host']}"
            raise Error(f"rackbook did not submit the job of {result.folder.path}. Use `{how}`.")
    for submitted in plan.jobs:
        if submitted.id in jobs:
            queue.cancel(str(submitted.id), submitted.cluster)
    if not wait(plan, time.monotonic() + _CANCEL_S, tell=lambda _: None):
        raise Error(f"the run has not ended {_CANCEL_S} s after it was cancelled. See squeue.")
    for result in plan.all_results():
        if "kubernetes" in result.environment:
            from rackbook.launch.kubernetes.launcher import remove_leftovers

            remove_leftovers(result)
