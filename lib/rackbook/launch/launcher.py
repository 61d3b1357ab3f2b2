"""The interface between rackbook and whatever starts its ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from rackbook.errors import UsageError
from rackbook.launch.job import Job
from rackbook.launch.local import Local
from rackbook.launch.processes import Process
from rackbook.launch.site import Site
from rackbook.launch.slurm import queue
from rackbook.launch.slurm.launcher import Slurm
from rackbook.record.findings import Finding
from rackbook.record.result import Result


class Launcher(Protocol):
    """Starts ranks on a set of nodes. To support a scheduler, implement this."""

    name: str
    hosts: list[str]
    cpus_per_node: int  # or 0 to take it from the probe
    gpus_asked: int  # per node, or 0 if the job did not say
    default_env: dict[str, str]  # for the ranks, unless the user sets them
    provenance: dict[str, Any]  # for the run's `environment`, such as the job id

    def findings(self) -> Iterator[Finding]:
        """Warnings about the allocation, such as a part of it that cannot be measured."""

    def rendezvous_address(self, first_node: str) -> str | None:
        """Where the ranks reach rank 0, given its node's host name. None if `start` tells them."""

    def start(
        self, command: Sequence[str], per_node: int, env: Mapping[str, str]
    ) -> dict[Process, int | None]:
        """Start the ranks. Map each process to its rank, or to None if it relays several."""

    def mpi_command(
        self, mpi: str, per_node: int, env: Mapping[str, str], hostfile: Path
    ) -> tuple[list[str], dict[str, str]]:
        """The command prefix and environment that start an MPI program with `env` on every node.

        `mpi` is "mpirun", which needs `hostfile` to be written, or the scheduler's MPI plugin.
        """

    def losses(self, line: str) -> Iterator[tuple[int | str, str]]:
        """The ranks or hosts that a line of the launcher's output reports as dead, and how."""

    def close(self) -> None:
        """Release the nodes, if this launcher allocated them."""


def open_launcher(
    job: Job, site: Site, result: Result, say: Callable[[str], None], needs_mpi: bool = False
) -> Launcher:
    """Choose the job's launcher. `say` receives messages while it waits for nodes."""
    if job.launcher == "kubernetes":
        from rackbook.launch.kubernetes.launcher import Kubernetes, refuse_mpi

        return refuse_mpi() if needs_mpi else Kubernetes(job, site, result, say)
    if job.launcher == "slurm" or (job.launcher == "auto" and queue.job_id()):
        return Slurm(job.nodes, site, result.folder.path, say, job.exclude_nodes)
    if (job.nodes or 1) > 1:
        raise UsageError(
            f"{job.nodes} nodes need Slurm or Kubernetes. Set `-p launcher=slurm` or "
            "`-p launcher=kubernetes`."
        )
    return Local(site)


def refuse_several_copies() -> None:
    """Stop if a scheduler started one copy of the notebook per task."""
    queue.refuse_several_tasks()
