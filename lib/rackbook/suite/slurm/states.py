"""The state of a run's Slurm jobs, and what it means for their results."""

import shutil
from dataclasses import dataclass

from rackbook.launch.processes import last_line
from rackbook.launch.slurm import queue
from rackbook.prose import listing
from rackbook.record.folder import comes_true
from rackbook.suite.closing import close
from rackbook.suite.plan import BatchJob, Plan
from rackbook.suite.runner import is_open

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "GONE"}
# Slurm keeps such a job pending for ever.
_NEVER_STARTS = {
    "PartitionTimeLimit",
    "PartitionConfig",
    "BadConstraints",
    "DependencyNeverSatisfied",
}


@dataclass(frozen=True)
class State:
    name: str  # Slurm's, or GONE once it has forgotten the job
    reason: str = ""
    nodes: str = ""

    @classmethod
    def of(cls, job: str, script: str = "", cluster: str | None = None) -> "State":
        """Job ids wrap around and differ between clusters, so `script` confirms the job."""
        fields = queue.queued(job, "%T", "%r", "%N", "%o", cluster=cluster)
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


def settle_job(plan: Plan, job: BatchJob) -> State:
    points = plan.points_of(job)
    if not shutil.which("squeue") and all(map(plan.has_ended, points)):
        return State("GONE")  # a folder that was copied off the cluster
    state = State.of(str(job.id), f"/{plan.run.jobs.name}/{job.script}", job.cluster)

    def is_up_to_date() -> bool:
        plan.run.refresh()
        # A job that exited with 0 has written every result.
        return state.name != "COMPLETED" or all(map(plan.has_ended, points))

    comes_true(is_up_to_date)
    results = plan.results(*points)
    hosts = {result.environment["host"] for result in results if is_open(result)}
    has_failed = any(result.status == "failed" for result in results)
    cause = None
    if state.name == "PENDING" and _can_never_start(job, state.reason):
        cause = (
            f"Slurm job {job.id} can never start ({state.reason}), so it was cancelled. Compare "
            "its nodes, GPUs and time limit with `sinfo`, and request fewer resources."
        )
    elif down := _failed_first_nodes(plan, job, state, hosts):
        cause = f"{listing(down)} failed while running Slurm job {job.id}. Check that node."
        for result in (it for it in results if is_open(it) and it.environment["host"] in down):
            result.environment["lost"] = down
            result.save()
    elif state.name == "PENDING" and has_failed and not plan.is_check:  # a check goes on
        cause = (
            f"Slurm job {job.id} failed before this notebook ran, and its requeue was cancelled."
        )
    if cause:
        queue.cancel(str(job.id), job.cluster)
        close(plan, job, "failed", cause)
        return State("CANCELLED")
    if state.is_over:
        stopped = state.name in ("CANCELLED", "TIMEOUT", "PREEMPTED")
        stopped |= any(result.status == "interrupted" for result in results)
        said = last_line(plan.run.jobs / job.log)
        cause = f"Slurm job {job.id} ended before the notebook finished. The job is {state}."
        close(
            plan,
            job,
            "interrupted" if stopped else "failed",
            cause + (said and f" The last line of its log: {said}"),
        )
    return state


def _failed_first_nodes(plan: Plan, job: BatchJob, state: State, hosts: set[str]) -> list[str]:
    """Those of the unfinished notebooks' hosts that have failed."""
    if state.name != "RUNNING":
        return queue.down_among(",".join(hosts), job.cluster)
    # A check runs with --no-kill, so Slurm may keep its job although the batch script has died.
    held = queue.hostnames(state.nodes) if plan.is_check else []
    return sorted(hosts.difference(held)) if held else []


def _can_never_start(job: BatchJob, reason: str) -> bool:
    nodes, partition = queue.queued(str(job.id), "%D", "%P", cluster=job.cluster) or ("0", "")
    if "," in partition:  # the reason is that of only one of them
        return False
    if reason == "PartitionNodeLimit":  # also given while some of its nodes are merely down
        known = queue.node_states(f"--partition={partition}", job.cluster)
        return 0 < len(known) < int(nodes.partition("-")[0])
    return reason in _NEVER_STARTS or (
        "PerJob" in reason and reason.startswith(("QOSMax", "AssocMax"))
    )
