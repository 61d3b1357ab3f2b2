"""Following a run from outside, and closing the results of a job that could not do so itself."""

import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rackbook.errors import Error
from rackbook.launch.processes import last_line
from rackbook.launch.slurm import queue
from rackbook.notebook.progress import say
from rackbook.prose import listing
from rackbook.record.folder import comes_true
from rackbook.record.provenance import hostname, output_of
from rackbook.record.result import Result, Status, load_all
from rackbook.suite.plan import BatchJob, Plan
from rackbook.suite.runner import is_open, is_running_here

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "GONE"}
# Slurm keeps such a job pending for ever.
_HOPELESS = {"PartitionTimeLimit", "PartitionConfig", "BadConstraints", "DependencyNeverSatisfied"}
_CANCEL_S = 120


@dataclass(frozen=True)
class State:
    name: str  # Slurm's, or GONE once it has forgotten the job
    reason: str = ""
    nodes: str = ""

    @classmethod
    def of(cls, job: str, script: str = "") -> "State":
        """On another cluster, or once ids wrap, the id is a stranger's: `script` tells."""
        fields = queue.queued(job, "%T", "%r", "%N", "%o")
        if not fields or not fields[3].endswith(script):
            return cls("GONE")
        return cls(fields[0], "" if fields[1] == "None" else fields[1], fields[2])

    @property
    def is_over(self) -> bool:
        return self.name in _ENDED

    def __str__(self) -> str:
        if self.name == "GONE":
            return "no longer in the queue"
        return (
            self.name
            + (f" ({self.reason})" if self.reason else "")
            + (f" on {self.nodes}" if self.nodes else "")
        )


def close(plan: Plan, job: BatchJob, status: Status, cause: str) -> None:
    """Give each point of an ended job that has no final status this one, and a report."""
    for point in plan.points_of(job):
        if not (results := plan.results(point)):
            from rackbook.suite.execute import begin

            results = [begin(point, plan.run.notebook(point.name))]
        for result in filter(is_open, results):
            # A node that goes down may signal its processes first, and that was no interrupt.
            overrule = (result.status, status) == ("interrupted", "failed")
            conclude_open(result, status, cause, overrule=overrule)


def conclude_open(result: Result, status: Status, cause: str, *, overrule: bool = False) -> None:
    """Finish what a dead runner left open. A status that it had written stands."""
    from rackbook.suite.execute import conclude

    if result.status == "running" or overrule:
        conclude(result.folder, status, cause)
    else:
        conclude(result.folder, result.status, result.error)


def settle(plan: Plan) -> dict[str, State]:
    """Make the folder say what is true by now, and give the state of each job."""
    before = _standing(plan)
    states = {job.id: _settle_job(plan, job) for job in plan.jobs if job.id}
    for result in load_all(plan.run.notebooks()):
        if is_open(result) and (cause := _abandoned(result, states)):
            conclude_open(result, "failed", cause)
    if _standing(plan) != before:
        plan.write_index()
    return states


def _standing(plan: Plan) -> list[tuple[Path, Status, bool]]:
    return [(it.folder.path, it.status, is_open(it)) for it in load_all(plan.run.notebooks())]


def _settle_job(plan: Plan, job: BatchJob) -> State:
    points = plan.points_of(job)
    if not shutil.which("squeue") and all(map(plan.has_ended, points)):
        return State("GONE")  # a folder that was copied off the cluster
    state = State.of(str(job.id), f"/{plan.run.jobs.name}/{job.script}")

    def is_up_to_date() -> bool:
        plan.run.refresh()
        # A job that exited with 0 has written every result.
        return state.name != "COMPLETED" or all(map(plan.has_ended, points))

    comes_true(is_up_to_date)
    results = [result for point in points for result in plan.results(point)]
    hosts = {result.environment["host"] for result in results if is_open(result)}
    cause = None
    if state.name == "PENDING" and _is_hopeless(str(job.id), state.reason):
        cause = (
            f"Slurm job {job.id} can never start ({state.reason}), so it was cancelled. Hold its "
            "nodes, GPUs and time against `sinfo`, and ask for less."
        )
    elif state.name != "RUNNING" and (down := queue.down_among(",".join(hosts))):
        cause = f"{listing(down)} failed while it ran the notebook of Slurm job {job.id}. Check it."
    elif state.name == "PENDING" and any(result.status == "failed" for result in results):
        cause = f"Slurm job {job.id} failed before this could run, and its requeue was cancelled."
    if cause:
        output_of("scancel", str(job.id))
        close(plan, job, "failed", cause)
        return State("CANCELLED")
    if state.is_over:
        stopped = state.name in ("CANCELLED", "TIMEOUT", "PREEMPTED")
        stopped |= any(result.status == "interrupted" for result in results)
        said = last_line(plan.run.jobs / job.log)
        cause = f"Slurm job {job.id} ended before this was done: it is {state}."
        close(
            plan,
            job,
            "interrupted" if stopped else "failed",
            cause + (said and f" Its log ends: {said}"),
        )
    return state


def _is_hopeless(job: str, reason: str) -> bool:
    nodes, partition = queue.queued(job, "%D", "%P") or ("0", "")
    if "," in partition:  # the reason is that of only one of them
        return False
    if reason == "PartitionNodeLimit":  # also given while some of its nodes are merely down
        names = output_of(
            "sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N"
        )
        return 0 < len(set(names.split())) < int(nodes.partition("-")[0])
    return reason in _HOPELESS or ("PerJob" in reason and reason.startswith(("QOSMax", "AssocMax")))


def _abandoned(result: Result, states: dict[str, State]) -> str | None:
    """Why a result that no job of the plan writes will never end, if so."""
    if (job := result.environment.get("slurm_job")) in states:
        return None
    if result.environment.get("host") == hostname():
        return None if is_running_here(result) else "the process that ran it was killed."
    if job and (state := State.of(job)).is_over:
        return f"Slurm job {job} ended before this was done: it is {state}."
    return None


def is_active(plan: Plan, states: dict[str, State]) -> bool:
    return "running" in plan.statuses().values() or not all(s.is_over for s in states.values())


def wait(plan: Plan, deadline: float = float("inf"), tell: Callable[[str], None] = say) -> bool:
    """Tell each job's state and its log until the run is over. False if the deadline came."""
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
    for result in load_all(plan.run.notebooks()):
        job = result.environment.get("slurm_job")
        if result.status != "running" or job in jobs:
            continue
        if is_running_here(result):
            os.kill(result.environment["pid"], signal.SIGTERM)
        else:  # the allocation is the user's own, and may hold other work
            how = f"scancel {job}" if job else f"rackbook cancel on {result.environment['host']}"
            raise Error(f"{result.folder.path} is not run by a job of ours. Stop it with `{how}`.")
    if jobs:
        output_of("scancel", *jobs)
    if not wait(plan, time.monotonic() + _CANCEL_S, tell=lambda _: None):
        raise Error(f"the run has not ended {_CANCEL_S} s after it was cancelled. See squeue.")
