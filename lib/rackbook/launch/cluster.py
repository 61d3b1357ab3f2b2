"""The nodes of a job: probed once, and then launched on."""

import dataclasses
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rackbook.errors import Error, UsageError
from rackbook.launch import health, noise, processes, samples, site
from rackbook.launch.job import Job
from rackbook.launch.launcher import open_launcher
from rackbook.launch.rank.protocol import BOOT, Task
from rackbook.launch.watch import RankError, RankState, Watch
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, at_most
from rackbook.record.provenance import tuning_variables
from rackbook.record.result import Result

_MAX_TASK_BYTES = 120_000  # Linux takes 128 KiB in one argument


class Cluster:
    """Starts ranks, and records their nodes and placement in the result."""

    def __init__(
        self, job: Job, result: Result, say: Callable[[str], None], with_torch: bool = True
    ) -> None:
        self.job, self.site, self._result = job, site.read(), result
        processes.allow_many_sockets()  # srun needs one per node, and its tasks inherit the limit
        self.launcher = open_launcher(job, self.site, result, say, needs_mpi=not with_torch)
        result.environment |= self.launcher.provenance
        result.environment |= {"launcher": self.launcher.name, "hosts": self.launcher.hosts}
        try:
            result.add(*self.launcher.findings())
            result.save()  # in case this node dies
            self.nodes = self._probe()
            self._rendezvous, *_ = [(node.pop("address"), node.pop("port")) for node in self.nodes]
            result.environment["nodes"] = self.nodes
            cores = min(node["cores"] for node in self.nodes)
            self.launcher.cpus_per_node = self.launcher.cpus_per_node or cores
            result.environment["versions"] |= self.nodes[0]["versions"]
            self.device = result.environment["device"] = self._choose_device(with_torch)
            self.per_node = self._choose_ranks()  # a topic may set another before it launches
            if self.device == "cpu" and with_torch:
                result.add(*unused_variables(job.env or {}))
        except BaseException:
            self.launcher.close()
            raise

    def _probe(self) -> list[health.Node]:
        task = Task(
            worker="rackbook.launch.rank.probe:describe",
            folder=str(self._result.folder.path.resolve()),
            arguments={"gpus": self.job.device != "cpu"},
            timeout=max(self.job.timeout, 60),
            env=self.variables({}),
        )
        ranks = self._run(task, {}, lambda *_: None, lambda _: None)
        return [rank.done["returned"] for rank in ranks]

    def _choose_device(self, with_torch: bool) -> str:
        self._result.add(*health.differences(self.nodes))
        # Only torch can try the GPUs, and a program that does without it may find them fine.
        blind = not with_torch and not any(node["versions"]["cuda"] for node in self.nodes)
        if self.job.device == "cpu" or blind:
            return "cpu"
        asked = self.launcher.gpus_asked or int(self.job.device == "cuda")
        self._result.add(*(silent := list(health.silent_gpus(self.nodes, asked))))
        self._result.add(*at_most(health.weak_nvlinks(self.nodes)))
        if any(node["gpus"] for node in self.nodes):
            return "cuda"
        if silent:  # GPUs were requested or are installed, so CPU results would mislead
            raise Error(silent[0].text)
        return "cpu"

    def _choose_ranks(self) -> int:
        if self.device == "cpu":
            return self.job.ranks_per_node or (2 if len(self.nodes) == 1 else 1)
        per_node = self.job.ranks_per_node or max(len(node["gpus"]) for node in self.nodes)
        if short := [node["host"] for node in self.nodes if len(node["gpus"]) < per_node]:
            raise RankError(
                f"each node needs {count(per_node, 'working GPU')}, one per rank, but there are "
                f"fewer on {listing(short)}. Lower `ranks_per_node`, or use other nodes.",
                short,
            )
        return per_node

    def variables(self, own: Mapping[str, str]) -> dict[str, str]:
        """The ranks' variables. In rising priority: shell, benchmark (`own`), site and user."""
        inherited = {k: v for k, v in tuning_variables().items() if "_VISIBLE_DEVICES" not in k}
        return {
            **self.launcher.default_env,
            **inherited,
            **own,
            **self.site.env,
            **(self.job.env or {}),
        }

    def launch(self, task: Task, on_progress: Callable[[str, float], None]) -> None:
        """Run one launch of a worker to its end, or raise a RankError."""
        threads = str(max(1, self.launcher.cpus_per_node // self.per_node))
        task = dataclasses.replace(
            task,
            device=self.device,
            ranks_per_node=self.per_node,
            seed=self.job.seed,
            timeout=self.job.timeout,
            env={"OMP_NUM_THREADS": threads, **self.variables(task.env)},
        )
        address, port = self._rendezvous
        address = self.launcher.rendezvous_address(address)
        rendezvous = {"MASTER_PORT": str(port)} | ({"MASTER_ADDR": address} if address else {})
        ranks = self._run(task, rendezvous, on_progress, self._note_ranks)
        said = {finding.code for finding in self._result.findings}
        causes = noise.causes(self.nodes, [(r.about or {}) | r.done["noise"] for r in ranks])
        self._result.add(*(cause for cause in causes if cause.code not in said))
        self._result.save()
        written = self._result.folder.samples
        samples.wait_for({task.samples_of(written, r.index): r.done["samples"] for r in ranks})

    def _run(
        self,
        task: Task,
        rendezvous: dict[str, str],
        on_progress: Callable[[str, float], None],
        on_ready: Callable[[list[RankState]], None],
    ) -> list[RankState]:
        hosts = [host for host in self.launcher.hosts for _ in range(task.ranks_per_node)]
        task = dataclasses.replace(task, env=rendezvous | task.env, ranks=len(hosts))
        argument = json.dumps(vars(task))
        if len(argument) > _MAX_TASK_BYTES:
            raise UsageError(
                "the worker and its arguments exceed the limit of 120 kB. Save large data to a "
                "file, and pass its path."
            )
        contained = self.site.container or self.site.prefix or self.job.launcher == "kubernetes"
        python = self.job.python or self.site.python or ("python3" if contained else sys.executable)
        command = [*self.site.prefix, os.path.expanduser(python), "-u", str(BOOT), argument]  # noqa: PTH111
        ranks = [RankState(index, host) for index, host in enumerate(hosts)]
        watch = Watch(
            ranks, self._result.folder, task.timeout, on_progress, on_ready, self.launcher.losses
        )
        watch.follow(self.launcher.start(command, task.ranks_per_node, task.env))
        return ranks

    def _note_ranks(self, ranks: list[RankState]) -> None:
        cpus = {node["host"]: node["cpu"] for node in self.nodes}
        placed: list[dict[str, Any]] = [
            {"rank": rank.index, **rank.about, "cpu": cpus.get(rank.about["host"])}
            for rank in ranks
            if rank.about
        ]
        self._result.environment |= {"ranks": placed, "variables": ranks[0].variables}
        self._result.save()
        refuse_shared_gpus(placed)


def unused_variables(env: Mapping[str, str]) -> Iterator[Finding]:
    """Warn about NCCL's settings in a run on CPUs."""
    if names := [name for name in env if name.startswith(("NCCL_", "RCCL_", "TORCH_NCCL_"))]:
        text = (
            f"Setting {listing(names)} has no effect here: on CPUs the ranks use Gloo, not NCCL. "
            "Any difference between such settings is noise. Measure them on GPUs."
        )
        yield Finding("warning", "no-effect", text, names)


def refuse_shared_gpus(ranks: list[dict[str, Any]]) -> None:
    users = defaultdict(list)
    for rank in ranks:
        if rank["gpu"]:
            users[rank["host"], rank["gpu"]["uuid"]].append(rank["rank"])
    for (host, gpu), sharing in users.items():
        if len(sharing) > 1:
            raise RankError(
                f"ranks {listing(sharing)} on {host} were given the same GPU ({gpu}). Check "
                "CUDA_VISIBLE_DEVICES: each task must see every GPU of its node exactly once.",
                [host, *sharing],
            )
