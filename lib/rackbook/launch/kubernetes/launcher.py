"""Ranks in an Indexed Job, with one pod per node and one Job per launch."""

import json
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from rackbook.errors import Error, UsageError
from rackbook.inputs.paths import natural
from rackbook.inputs.values import split
from rackbook.launch import processes
from rackbook.launch.job import Job
from rackbook.launch.kubernetes import manifests, pods
from rackbook.launch.kubernetes.kubectl import Kubectl
from rackbook.launch.processes import Process
from rackbook.launch.rank.protocol import BOOT
from rackbook.launch.site import Site
from rackbook.record.findings import Finding
from rackbook.record.folder import RunFolder, write_text
from rackbook.record.provenance import PACKAGE
from rackbook.record.result import Result

# A file in which the notebooks of one command find the nodes that the first of them got.
NODES_VARIABLE = "RACKBOOK_NODES_FILE"

_LOSS = re.compile(r"kubernetes: (rank|node) (\S+): (.+)")


class Kubernetes:
    """The `Launcher` for Kubernetes. A first Job finds the nodes, and later ones are pinned."""

    name = "kubernetes"
    cpus_per_node = 0  # only the probe can tell

    def __init__(self, job: Job, site: Site, result: Result, say: Callable[[str], None]) -> None:
        check_settings(site)
        self._site, self._say = site, say
        self._python = python_of(job.python, site)
        self._kubectl = Kubectl(site.kubernetes.context, site.kubernetes.namespace)
        self._run, self._numbers, self._has_objects = secrets.token_hex(4), count(1), False
        folder = result.folder.path.resolve()
        self._folders = [folder, RunFolder(folder.parent).captures]
        self.gpus_asked = manifests.gpus_per_node(site)
        self.default_env: dict[str, str] = {}
        self.provenance: dict[str, Any] = {
            "image": site.kubernetes.image,
            "cluster": site.kubernetes.context,
        }
        # Saved before anything is created, so that `rackbook cancel` can always find it.
        result.environment["kubernetes"] = {**vars(self._kubectl), "run": self._run}
        result.save()
        try:
            chosen = self._choose_nodes(*requested_nodes(job.nodes, site))
        except BaseException:
            self.close()
            raise
        self.hosts = [host for host in chosen if host not in job.exclude_nodes]

    def _choose_nodes(self, nodes: int, allowed: Sequence[str]) -> list[str]:
        shared = Path(path) if (path := os.environ.get(NODES_VARIABLE)) else None
        known = shared.read_text(encoding="utf-8").split() if shared and shared.exists() else []
        if len(known) < nodes:
            known = sorted(map(pods.node_of, self._create(nodes, allowed)), key=natural)
            if shared:
                write_text(shared, "\n".join(known))
        return known[:nodes]

    def _create(self, nodes: int, hosts: Sequence[str], **ranks: Any) -> list[dict[str, Any]]:
        """Replace the previous Job with a new one, and return its pods once they have started."""
        objects = manifests.for_launch(
            self._site, self._run, next(self._numbers), self._python, nodes, hosts, **ranks
        )
        self._remove()
        self._has_objects = True
        name = objects[-1]["metadata"]["name"]
        # One by one: kubectl would go on after a refusal, and pods would wait for what is missing.
        *_, uid = [
            self._kubectl.run("create", "-f-", "-ojsonpath={.metadata.uid}", stdin=json.dumps(it))
            for it in objects
        ]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
        patch = json.dumps({"metadata": {"ownerReferences": [owner]}})
        owned = (f"{it['kind']}/{it['metadata']['name']}" for it in objects[:-1])
        self._kubectl.run("patch", *owned, f"--patch={patch}")
        patience = self._site.kubernetes.wait
        return pods.wait_until_started(self._kubectl, name, nodes, hosts, patience, self._say)

    def findings(self) -> Iterator[Finding]:
        return iter(())

    def rendezvous_address(self, first_node: str) -> None:
        return None  # each launch has new pods, which tell their ranks

    def start(
        self, command: Sequence[str], per_node: int, env: Mapping[str, str]
    ) -> dict[Process, int | None]:
        in_pod = {str(BOOT): str(manifests.CODE / BOOT.relative_to(PACKAGE))}
        ranks = {"command": [in_pod.get(word, word) for word in command], "env": dict(env)}
        # A topic saves arrays that are too large for a worker's arguments in the notebook's folder.
        inputs = sorted(self._folders[0].glob("*.npz"))
        started = self._create(
            len(self.hosts),
            self.hosts,
            folders=self._folders,
            inputs=inputs,
            per_node=per_node,
            **ranks,
        )
        first = started[0]["metadata"]
        orders = {
            "context": self._kubectl.context,
            "namespace": first["namespace"],
            "job": first["labels"]["job-name"],
            "hosts": self.hosts,
            "per_node": per_node,
            "folders": list(map(str, self._folders)),
        }
        relay = [sys.executable, "-P", "-m", "rackbook.launch.kubernetes.relay", json.dumps(orders)]
        return {processes.spawn(relay, os.environ, gentle=True): None}

    def mpi_command(
        self, mpi: str, per_node: int, env: Mapping[str, str], hostfile: Path
    ) -> NoReturn:
        refuse_mpi()

    def losses(self, line: str) -> Iterator[tuple[int | str, str]]:
        if match := _LOSS.fullmatch(line):
            yield int(match[2]) if match[1] == "rank" else match[2], match[3]

    def _remove(self) -> None:
        if self._has_objects:
            self._kubectl.remove(self._run)
            self._has_objects = False

    def close(self) -> None:
        try:
            self._remove()
        except Error as error:
            self._say(f"rackbook: objects may be left. Use `rackbook cancel` on this run: {error}")


def python_of(parameter: str | None, site: Site) -> str:
    return parameter or site.python or "python3"


def requested_nodes(parameter: int | None, site: Site) -> tuple[int, list[str]]:
    """How many nodes to use, and the names to choose from, if `nodelist` gives any."""
    allowed = split(site.nodelist or "")
    return parameter or site.nodes or len(allowed) or 1, allowed


def check_settings(site: Site) -> None:
    if not site.kubernetes.image:
        raise UsageError(
            "Kubernetes needs an image with Python, torch and numpy. Give it with --image, or as "
            "`image` under [kubernetes] in rackbook.toml."
        )


def refuse_mpi() -> NoReturn:
    raise UsageError(
        "on Kubernetes rackbook cannot start MPI programs, such as the nccl-tests binaries. Use "
        "`-p engine=torch`, or run them with the MPI Operator and give their output as `logs`."
    )


def remove_leftovers(result: Result) -> None:
    """Delete what a notebook left in its namespace, as it may if its process was killed."""
    where = result.environment["kubernetes"]
    Kubectl(where["context"], where["namespace"]).remove(where["run"])
