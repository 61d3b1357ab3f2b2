"""Ranks as the tasks of a Slurm step."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from rackbook.errors import Error
from rackbook.inputs.paths import expand_user
from rackbook.launch import processes
from rackbook.launch.mpirun import mpirun
from rackbook.launch.processes import Process
from rackbook.launch.site import Site
from rackbook.launch.slurm import gpus
from rackbook.launch.slurm.queue import hostnames, job_id, removed_from, require
from rackbook.launch.watch import RankError
from rackbook.prose import count, listing
from rackbook.record.findings import Finding
from rackbook.record.provenance import PACKAGE

_QUEUE_S = 1800
_FAILED_TASKS = re.compile(r"srun: error: \S+: tasks? ([\d,-]+): (.+)")
_FAILED_NODE = re.compile(
    r"srun: error: (?:Node failure on (\S+)"
    r"|Task launch for \S+ failed on node (\S+): (?:Communication|Socket timed out))"
)
_GPU_REQUEST = re.compile(r"SLURM_(GPUS(_PER_\w+)?|GRES|(GPU|TRES)_BIND|TRES_PER_TASK|\w+_PER_GPU)")
# How the job or an outer step laid out its own tasks, which srun would otherwise apply to ours.
_LAYOUT = re.compile(
    r"SRUN_\w+|SLURM_(N(TASKS|PROCS|NODES)\w*|\w+_PER_(TASK|GPU|SOCKET|CORE)|\w+_BIND\w*|STEP\w+"
    r"|DISTRIBUTION|LABELIO|EXACT|EXCLUSIVE|EXPORT_ENV|HINT|JOB_NUM_NODES|KILL_BAD_EXIT)"
    r"|RANK|LOCAL_RANK|WORLD_SIZE|LOCAL_WORLD_SIZE"
)


def without_layout(env: Mapping[str, str]) -> dict[str, str]:
    return _without(_LAYOUT, _without(_GPU_REQUEST, env))


def _without(names: re.Pattern[str], env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not names.fullmatch(name)}


class Slurm:
    """The `Launcher` for Slurm. It uses the current allocation, or holds one until `close`."""

    name = "slurm"

    def __init__(
        self,
        nodes: int | None,
        site: Site,
        folder: Path,
        say: Callable[[str], None],
        exclude: Sequence[str] = (),
    ) -> None:
        require("srun")
        self.default_env: dict[str, str] = {}
        self._site, self._folder = site, folder
        self._holder: Process | None = None
        self.env = dict(os.environ) if job_id() else self._allocate(nodes, say)
        self.provenance = {
            "slurm_job": self.env["SLURM_JOB_ID"],
            "cluster": self.env.get("SLURM_CLUSTER_NAME"),
        }
        allocated = hostnames(self.env.get("SLURM_JOB_NODELIST", ""))[:nodes]
        self.hosts = [host for host in allocated if host not in exclude]
        if not self.hosts or len({*allocated, *exclude}) < (nodes or 1):
            self.close()
            raise Error(
                f"job {self.env['SLURM_JOB_ID']} has {count(len(self.hosts), 'node')}, but "
                f"{nodes or 1} are needed. Request more nodes from Slurm, or lower `nodes`."
            )
        cpus = re.sub(r"\(x\d+\)", "", self.env.get("SLURM_JOB_CPUS_PER_NODE", "1"))
        self.cpus_per_node = min(map(int, cpus.split(",")))
        self._gpus = gpus.of_job(self.env["SLURM_JOB_ID"])
        # If some node holds no GPU, the request still must not end in a measurement of CPUs.
        self.gpus_asked = max(1, self._gpus.per_node(self.hosts)) if self._gpus.requested else 0

    def findings(self) -> Iterator[Finding]:
        fewest = self._gpus.per_node(self.hosts)
        if larger := [host for host in self.hosts if self._gpus.held.get(host, 0) > fewest]:
            text = (
                f"The job holds more GPUs on {listing(larger)} than on its other nodes, so only "
                f"{count(fewest, 'GPU')} per node can be measured. To get the same number on every "
                "node, use `--gpus-per-node`."
            )
            yield Finding("warning", "partial-allocation", text, larger)
        if "SLURM_HET_SIZE" in self.env:
            text = (
                "This is a heterogeneous job, and only its first component is measured "
                f"({listing(self.hosts)}). To measure other nodes, give them a job of their own."
            )
            yield Finding("warning", "partial-allocation", text, self.hosts)

    def _allocate(self, nodes: int | None, say: Callable[[str], None]) -> dict[str, str]:
        """An allocation lasts as long as its command, and this one ends with our pipe to it."""
        script = "env | grep ^SLURM_; echo granted; exec cat"
        options = ["--job-name=rackbook", f"--immediate={_QUEUE_S}", *self._site.job_options(nodes)]
        holder = processes.spawn(["salloc", *options, "sh", "-c", script], os.environ, gentle=True)
        self._holder, env, said = holder, dict(os.environ), []
        try:
            for line in chain.from_iterable(processes.output(holder)):
                if line == "granted":
                    return env
                if match := re.fullmatch(r"(SLURM_\w+)=(.*)", line):
                    env[match[1]] = match[2]
                else:
                    say(line)
                    said.append(line)
            raise Error(
                f"Slurm did not grant an allocation: {' '.join(said)}. Check rackbook.toml."
            )
        except BaseException:
            self.close()
            raise

    def srun(self, per_node: int, *options: str) -> list[str]:
        """The start of a command line that runs `per_node` tasks on each node."""
        request = self._gpus.request(self.hosts)
        return [
            "srun",
            f"--nodes={len(self.hosts)}",
            f"--nodelist={','.join(self.hosts)}",
            f"--ntasks={per_node * len(self.hosts)}",
            f"--ntasks-per-node={per_node}",
            # Some versions of srun do not inherit this, and leave each task one CPU.
            f"--cpus-per-task={max(1, self.cpus_per_node // per_node)}",
            *(["--overcommit"] if per_node > self.cpus_per_node else []),
            "--distribution=block:block",  # the first ranks on the first socket, as their GPUs are
            # Per node and not per task: a task that cannot see its peers' GPUs breaks NCCL.
            *([f"--gpus-per-node={request}"] if request else []),
            "--overlap",
            "--export=ALL",
            "--input=none",
            *options,
        ]

    def _pyxis(self) -> list[str]:
        if not self._site.container:
            return []
        ours = dict.fromkeys([PACKAGE, self._folder.resolve(), Path.cwd()])
        mounts = [f"{path}:{path}" for path in ours]
        mounts += [":".join(map(_with_home, mount.split(":"))) for mount in self._site.mounts]
        image = _with_home(self._site.container)
        # Pyxis imports an unnamed container again for every step. A name can outlive its job, and
        # the image may have changed by then, so each job and image gets a name of its own.
        name = (
            f"rackbook-{self.env['SLURM_JOB_ID']}-{hashlib.sha256(image.encode()).hexdigest()[:8]}"
        )
        return [
            f"--container-image={image}",
            f"--container-name={name}",
            f"--container-mounts={','.join(mounts)}",
            f"--container-workdir={Path.cwd()}",
        ]

    def rendezvous_address(self, first_node: str) -> str:
        return first_node

    def start(
        self, command: Sequence[str], per_node: int, env: Mapping[str, str]
    ) -> dict[Process, int | None]:
        if lost := removed_from(self.env["SLURM_JOB_ID"], self.hosts):
            text = f"{listing(lost)} failed, and Slurm removed it from the job. See `sinfo -R`."
            raise RankError(text, lost, lost)
        # We end the step ourselves, once we have heard which rank went first.
        srun = self.srun(per_node, "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", *self._pyxis())
        variables = without_layout(self.env) | dict(env)
        return {processes.spawn([*srun, *command], variables, gentle=True): None}

    def mpi_command(
        self, mpi: str, per_node: int, env: Mapping[str, str], hostfile: Path
    ) -> tuple[list[str], dict[str, str]]:
        if mpi == "mpirun":
            command = mpirun(self._site, self.hosts, per_node, env, hostfile)
            # mpirun starts its daemons with srun, which takes its options from these variables.
            step = {"SLURM_OVERLAP": "1"}
            if request := self._gpus.request(self.hosts):
                step["SLURM_GPUS_PER_NODE"] = request
            return command, {**_without(_GPU_REQUEST, self.env), **step, **env}
        options = ["--label", f"--mpi={mpi}", "--kill-on-bad-exit=1", *self._pyxis()]
        command = self.srun(per_node, *options)
        if self._site.container:  # an image's variables override the job's, so set ours inside it
            command += ["env", *(f"{name}={value}" for name, value in env.items())]
        return command, {**without_layout(self.env), **env}

    def losses(self, line: str) -> Iterator[tuple[int | str, str]]:
        if match := _FAILED_NODE.search(line):
            yield match[1] or match[2], "was lost when its node failed"
        elif match := _FAILED_TASKS.search(line):
            how = match[2].replace("Exited with exit code", "exited with status")
            how = how if how.startswith("exited") else f"was killed ({how})"
            for span in match[1].split(","):
                first, _, last = span.partition("-")
                yield from ((rank, how) for rank in range(int(first), int(last or first) + 1))

    def close(self) -> None:
        if holder := self._holder:
            assert holder.stdin
            holder.stdin.close()
            processes.stop([holder])
            self._holder = None


def _with_home(path: str) -> str:
    """Expand `~`, and leave anything else, such as `docker://image`, exactly as it is."""
    return str(expand_user(path)) if path.startswith("~") else path
