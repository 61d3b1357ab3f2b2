"""What this machine has and lacks, each with its remedy."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

from rackbook.errors import Error
from rackbook.launch import health, site, torch_builds
from rackbook.launch.cluster import Cluster
from rackbook.launch.job import Job
from rackbook.launch.kubernetes import access
from rackbook.launch.kubernetes.kubectl import Kubectl
from rackbook.launch.kubernetes.settings import Settings
from rackbook.prose import count, listing
from rackbook.record.folder import Folder
from rackbook.record.provenance import driver, output_of
from rackbook.record.result import Result

_SHARED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "weka", "panfs", "cifs", "smb", "dvs", "fuse")


class Check(NamedTuple):
    name: str
    state: str  # `ok`; `absent`, which some notebooks can do without; or `broken`
    text: str


def examine() -> Iterator[Check]:
    yield from _node()
    yield _slurm()
    yield from _kubernetes()
    yield _folder(Path("outputs"))
    yield _program(
        "nsys",
        "nsys",
        "nsight can read only .sqlite files and PyTorch traces. Load or install Nsight Systems.",
    )
    yield _program(
        "compiler",
        os.environ.get("CXX") or "g++",
        "context_parallel cannot time attention on CPUs. Install g++, or set CXX.",
    )
    yield _module("TorchRec", "torchrec", "qebc is skipped. Run: rackbook install qebc")
    yield _module(
        "model server",
        "transformers",
        "serving needs a url. For its small model: pip install 'transformers[serving]' requests",
    )


def _node() -> Iterator[Check]:
    """Check this node with the probe that precedes every measurement."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Result(Folder(Path(scratch)), "doctor", environment=driver())
        result.folder.create()
        try:
            Cluster(Job(launcher="local"), result, print)
        except Error as error:
            if str(error) not in [finding.text for finding in result.findings]:  # shown below
                yield Check("ranks", "broken", str(error).partition(" Its log:")[0])
    for node in result.environment.get("nodes", []):
        versions = node["versions"]
        if not versions["torch"]:
            yield Check("torch", "broken", "not installed for the ranks. Run: pip install torch")
            return
        yield _module("torch", "torch", "ranks need another Python. Reinstall torch.")
        faults = [*health.silent_gpus([node], 0), *health.weak_nvlinks([node])]
        yield from (Check("GPUs", "broken", fault.text) for fault in faults)
        if names := sorted({gpu["name"] for gpu in node["gpus"]}):
            text = f"{len(node['gpus'])} × {listing(names)}, with driver {versions['driver']}"
            yield Check("GPUs", "ok", text)
        elif not faults:
            text = "none found, so rackbook will measure CPUs. On a login node, use --slurm."
            yield Check("GPUs", "absent", text)
        yield from _driver(versions) if not (names or faults) else ()
        if versions["nccl"]:
            yield Check("NCCL", "ok", f"{versions['nccl']}, for CUDA {versions['cuda']}")
        else:
            text = f"not in this torch, so collectives use Gloo. For GPUs, {torch_builds.CHOICES}"
            yield Check("NCCL", "absent", text)


def _driver(versions: dict[str, str | None]) -> Iterator[Check]:
    """On a node without GPUs, say which driver the nodes with GPUs will need."""
    if needed := torch_builds.oldest_driver(versions["cuda"]):
        text = f"this torch is built for CUDA {versions['cuda']}, which needs driver {needed}"
        is_too_old = torch_builds.mismatch(
            versions["torch"], versions["cuda"], "nvidia", versions["driver"]
        )
        advice = f"{text} or later on the GPU nodes. For other drivers, {torch_builds.CHOICES}"
        yield Check("driver", "broken" if is_too_old else "absent", is_too_old or advice)


def _slurm() -> Check:
    if not shutil.which("sbatch"):
        return Check("Slurm", "absent", "not found. To use several nodes, work on a login node.")
    if not (nodes := set(output_of("sinfo", "--noheader", "--Node", "--format=%N").split())):
        return Check("Slurm", "absent", "Slurm does not respond. Check `scontrol ping`.")
    settings = site.find() or "none (put your partition and account in a rackbook.toml)"
    version = output_of("sbatch", "--version").strip()
    return Check(
        "Slurm", "ok", f"{version}, with {count(len(nodes), 'node')}. Settings: {settings}"
    )


def _kubernetes() -> Iterator[Check]:
    try:
        settings = site.read().kubernetes
    except Error:  # reported with the ranks
        return
    # A cluster that the settings do not mention may serve another purpose.
    fault = "absent" if settings == Settings() else "broken"
    if not access.has_cluster(settings):
        yield Check("Kubernetes", fault, "not found. --kubernetes needs kubectl and a kubeconfig.")
        return
    kubectl = Kubectl(settings.context, settings.namespace)
    try:
        server = json.loads(kubectl.run("get", "--raw=/version", timeout=15))
    except Error as error:
        yield Check("Kubernetes", fault, str(error))
        return
    yield Check("Kubernetes", "ok", f"the API server answers, with version {server['gitVersion']}")
    if missing := access.missing_rights(kubectl):
        text = f"you may not {listing(missing, 20)}. Ask for examples/kubernetes/role.yaml."
        yield Check("pod rights", fault, text)
    else:
        yield Check("pod rights", "ok", "you have all the rights that rackbook needs")
    yield _allocatable(kubectl, settings)


def _allocatable(kubectl: Kubectl, settings: Settings) -> Check:
    try:
        gpus = access.allocatable_gpus(kubectl, settings)
    except Error:
        text = "unknown, because you may not list nodes. Runs do not need that right."
        return Check("pod GPUs", "absent", text)
    if nodes := [node for node in gpus if gpus[node]]:
        total, where = sum(gpus.values()), count(len(nodes), "ready node")
        text = f"{total:,} of {settings.gpu_resource} on {where}"
        return Check("pod GPUs", "ok", text)
    text = (
        f"no ready node offers {settings.gpu_resource}. Check the device plugin, `gpu_resource` "
        "and `node_selector`."
    )
    return Check("pod GPUs", "absent", text)


def _folder(path: Path) -> Check:
    there = path.resolve() if path.exists() else path.resolve().parent
    try:
        tempfile.TemporaryFile(dir=there).close()
    except OSError as error:
        text = f"cannot write in {there}: {error.strerror}. Use another folder, or set --out."
        return Check("folder", "broken", text)
    mounts = [m for m in psutil.disk_partitions(all=True) if there.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "?"
    text = f"{path.resolve()} is writable, on {kind}"
    if kind.startswith(_SHARED):
        return Check("shared folder", "ok", text)
    text += ", which looks local. For several nodes, work on a file system that they all mount."
    return Check("shared folder", "absent", text)


def _program(name: str, command: str, without: str) -> Check:
    version = output_of(command, "--version").partition("\n")[0]
    return Check(name, "ok", version) if version else Check(name, "absent", without)


def _module(name: str, module: str, without: str) -> Check:
    """Being installed proves little: a build for another torch fails only on import."""
    if not find_spec(module):
        return Check(name, "absent", without)
    code = f"import {module}, importlib.metadata as m; print(m.version({module!r}))"
    tried = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if "libnvidia-ml.so.1: cannot open" in tried.stderr:  # as on a login node
        return Check(name, "absent", "this is its CUDA build, which runs only on nodes with GPUs.")
    if tried.returncode:
        said = tried.stderr.strip().rpartition("\n")[2][:200]
        return Check(name, "broken", f"it fails to import ({said}), so {without}")
    return Check(name, "ok", f"{module} {tried.stdout.split()[-1]}")
