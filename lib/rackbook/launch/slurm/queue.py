"""Querying Slurm about jobs and nodes."""

import math
import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rackbook.errors import Error, UsageError
from rackbook.inputs.units import slurm_seconds
from rackbook.prose import listing
from rackbook.record.provenance import output_of
from rackbook.record.result import Status

_REPORT_S = 10  # kept back from a job's time, to write the report

TIME_IS_UP = "interrupted, because the job reached its time limit. Raise it with --time."


class NoAnswer(Error):
    """Slurm did not answer, so the state of the job is unknown."""


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def require(command: str) -> None:
    if not shutil.which(command):
        raise UsageError(f"{command} is not on the PATH. Use a login node, or run without Slurm.")


def refuse_several_tasks() -> None:
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and "SLURM_PTY_PORT" not in os.environ:  # under --pty only one task has a shell
        raise UsageError(
            f"srun started this {tasks} times, and the copies would disturb each other. A notebook "
            "runs once and starts its own ranks. Remove `srun` from the start of the command."
        )


def hostnames(nodes: str) -> list[str]:
    """Expand a list such as `node[1-4]`."""
    return output_of("scontrol", "show", "hostnames", nodes).split()


def removed_from(job: str, hosts: list[str]) -> list[str]:
    """The hosts that a running job no longer has. With --no-kill, it outlives a node that fails."""
    lists = output_of("squeue", "--noheader", f"--jobs={job}", "--format=%N").split()
    held = set(hostnames(",".join(lists))) if lists else set()
    return [host for host in hosts if held and host not in held]


def on(cluster: str | None) -> list[str]:
    """The option that sends a command to the cluster which took a job, at a site with several."""
    return [f"--clusters={cluster}"] if cluster else []


def queued(job: str, *fields: str, cluster: str | None = None) -> list[str] | None:
    """squeue's fields for a job, or None once Slurm has forgotten it. This needs no sacct."""
    command = [
        "squeue",
        "--noheader",
        "--states=all",
        f"--jobs={job}",
        f"--format={'|'.join([*fields, '%A'])}",
        *on(cluster),
    ]
    # A user's own SQUEUE_* filters would hide the job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(
            f"cannot query Slurm about job {job}: {error}. Try on a login node."
        ) from None
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise NoAnswer(f"cannot query Slurm about job {job}: {answer.stderr.strip()}. Try again.")
    # The other tasks of an array and the other components of a heterogeneous job have lines too.
    rows = [line.rpartition("|") for line in answer.stdout.splitlines() if "|" in line]
    rows.sort(key=lambda row: row[2].strip() != job)
    return rows[0][0].split("|", len(fields) - 1) if rows else None


def node_states(selection: str, cluster: str | None = None) -> dict[str, str]:
    """sinfo's state of each node that an option such as `--partition=gpu` selects."""
    lines = output_of("sinfo", "--noheader", "--Node", "--format=%N|%T", selection, *on(cluster))
    return dict(re.findall(r"^(\S+)\|(\S+)", lines, re.M))


def down_among(nodes: str, cluster: str | None = None) -> list[str]:
    """The nodes of a list that are down, or that do not answer (sinfo's star)."""
    states = node_states(f"--nodes={nodes}", cluster) if nodes else {}
    return sorted(node for node, state in states.items() if re.match(r"down|\w+\*", state))


def cancel(job: str, cluster: str | None = None) -> None:
    output_of("scancel", *on(cluster), job)


def why_ending() -> tuple[Status, str] | None:
    """The status and cause for a SIGTERM, if Slurm sent it."""
    with suppress(Error):
        job = job_id() or ""
        state, reason = (job and queued(job, "%T", "%r")) or ("RUNNING", "")
        if reason == "TimeLimit":
            return "interrupted", TIME_IS_UP
        if state == "RUNNING":
            return None
        if down := down_among(os.environ.get("SLURM_JOB_NODELIST", "")):
            return (
                "failed",
                f"Slurm ended job {job}, because {listing(down)} failed. Check that node.",
            )
        return "interrupted", f"interrupted, because Slurm job {job} was cancelled or requeued."
    return None


@contextmanager
def time_limit_signal() -> Iterator[None]:
    """In a job, send ourselves SIGUSR1 shortly before its time is up.

    sbatch's own --signal comes up to a minute early, and is missing from users' own scripts.
    """
    over = threading.Event()

    def wait(job: str) -> None:
        left = 0.0
        while not over.wait(min(left, 600)):  # asked again, since a limit can be extended
            with suppress(Error):
                if (left := _seconds_left(job) - _REPORT_S) <= 0:
                    os.kill(os.getpid(), signal.SIGUSR1)
                    return
            left = max(left, 1)

    if job := job_id():
        threading.Thread(target=wait, args=[job], daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _seconds_left(job: str) -> float:
    (left,) = queued(job, "%L") or [""]
    return slurm_seconds(left) if left[:1].isdigit() else math.inf
