"""Installing the TorchRec and FBGEMM versions that match torch, without changing torch."""

import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from rackbook.errors import Error
from rackbook.launch import torch_builds

# TorchRec requires FBGEMM's CUDA build, which cannot be imported without a driver. So it is
# installed without its requirements, and these are its other requirements.
_REQUIREMENTS = ["numpy", "pyre-extensions", "pyyaml", "tensordict", "torchmetrics", "tqdm"]
_PACKAGES = {"cuda": "fbgemm-gpu", "cpu": "fbgemm-gpu-cpu"}
_NO_DRIVER = re.compile(r"lib(cuda|nvidia-ml)\.so[.\d]*: cannot open")

_PROBE = """
import json, os
from importlib import metadata
import torch

gpu = bool(torch.version.cuda) and torch.cuda.is_available()
names = ("fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")
found = {name: it for name in names for it in metadata.distributions(name=name)}
present = {name: it.version for name, it in found.items()}
chosen = "fbgemm-gpu" in found and found["fbgemm-gpu"].read_text("REQUESTED") is not None
build = fault = ""
try:
    import fbgemm_gpu, torchrec.quant
    build = "cpu" if getattr(fbgemm_gpu, "__variant__", "cuda") == "cpu" else "cuda"
    lengths = torch.ones(2, dtype=torch.int32, device="cuda" if gpu and build == "cuda" else "cpu")
    torch.ops.fbgemm.asynchronous_complete_cumsum(lengths).tolist()
except Exception as error:
    cause = error.__cause__ or error  # only the cause names a missing library
    build, fault = "", f"{type(cause).__name__}: {cause}"[:300]
facts = [metadata.version("torch"), torch.version.cuda, gpu, present, chosen, build, fault]
print(json.dumps(facts), flush=True)
os._exit(0)
"""


class Environment(NamedTuple):
    torch: str
    cuda: str | None  # the version of CUDA that torch was built for
    has_gpu: bool
    present: dict[str, str]  # the versions of TorchRec and of each FBGEMM package
    chose_cuda: bool  # the CUDA build was installed by name, not as a requirement of TorchRec
    build: str  # cpu or cuda if FBGEMM and TorchRec work, otherwise empty
    fault: str  # why they do not work

    @property
    def lacks_only_driver(self) -> bool:
        """Whether the matching CUDA build is installed on a node without a driver.

        FBGEMM loads the library that needs the driver last, so other faults are reported first.
        """
        if self.has_gpu or not _NO_DRIVER.search(self.fault):
            return False
        releases = {name: it.split(".")[:2] for name, it in self.present.items()}
        wanted = release_for(self.torch).split(".")
        return releases == {"fbgemm-gpu": wanted, "torchrec": wanted}


def release_for(torch: str) -> str:
    """The version of TorchRec and FBGEMM for a version of torch. 1.0 is for torch 2.5."""
    match = re.match(r"2\.(\d+)", torch)
    if not match or int(match[1]) < 4:
        raise Error(f"no known TorchRec matches torch {torch}. Use torch 2.4 or later.")
    return "0.8" if match[1] == "4" else f"1.{int(match[1]) - 5}"


def commands(python: str, found: Environment, build: str, folder: str) -> list[list[str]]:
    pip, release = [python, "-m", "pip"], release_for(found.torch)
    wanted = [f"torchrec=={release}.*", f"{_PACKAGES[build]}=={release}.*"]
    # PyPI's FBGEMM is built for the CUDA version of PyPI's torch. Others are on PyTorch's index.
    tag = re.search(r"\+(cu\d+)$", found.torch) if build == "cuda" else None
    index = ["--extra-index-url", f"{torch_builds.PYTORCH_INDEX}/{tag[1]}"] if tag else []
    replaced = [name for name in _PACKAGES.values() if name in found.present]  # they share files
    return [
        # With torch pinned, pip fails instead of replacing it.
        [*pip, "install", "--no-warn-conflicts", f"torch=={found.torch}", *_REQUIREMENTS],
        # Download first, so that a node without a network keeps its current build.
        [*pip, "download", "--no-deps", *index, "--dest", folder, *wanted],
        *([[*pip, "uninstall", "--yes", *replaced]] if replaced else []),
        [*pip, "install", "--no-deps", "--no-index", "--find-links", folder, *wanted],
    ]


def install(python: str, build: str, *, dry_run: bool, say: Callable[[str], None]) -> None:
    """`build` is cpu, cuda or auto. The CUDA build can be installed on a node without a driver."""
    found = probe(python)
    for each in _builds_to_try(found, build):
        if _has(found, each):
            say(_outcome(found, "already "))
            return
        say(f"torch {found.torch} needs TorchRec {release_for(found.torch)} ({each} build):")
        with tempfile.TemporaryDirectory(prefix="torchrec-") as folder:
            steps = commands(python, found, each, folder)
            say("\n".join(f"  {shlex.join(step)}" for step in steps))
            if dry_run:
                return
            failed = any(subprocess.run(it, stdin=subprocess.DEVNULL).returncode for it in steps)
        found = probe(python)
        if not failed and _has(found, each):
            say(_outcome(found))
            return
        fault = "pip failed (see its output above)" if failed else found.fault
        say(f"The {each} build does not work: {fault}.")
    raise Error(
        f"no working TorchRec was installed for torch {found.torch}. FBGEMM must be built for the "
        "same torch and CUDA versions. Set PIP_INDEX_URL to an index that has such a build."
    )


def _builds_to_try(found: Environment, build: str) -> list[str]:
    if build == "cuda" and not found.cuda:
        raise Error(
            f"FBGEMM's CUDA build needs a CUDA build of torch, and torch {found.torch} is not one. "
            "For AMD GPUs, install FBGEMM's ROCm build with pip, from PyTorch's index. Otherwise "
            f"use `--build cpu`, or first {torch_builds.CHOICES}"
        )
    if build != "auto":
        return [build]
    # A login node must not replace the build that was installed for the GPU nodes.
    is_for_gpus = found.has_gpu or found.build == "cuda" or (found.chose_cuda and found.cuda)
    return ["cuda", "cpu"] if is_for_gpus else ["cpu"]


def _has(found: Environment, build: str) -> bool:
    return found.build == build or (build == "cuda" and found.lacks_only_driver)


def _outcome(found: Environment, already: str = "") -> str:
    if not found.build:
        return (
            f"TorchRec and FBGEMM's cuda build are {already}installed for torch {found.torch}. "
            "This node has no GPU driver, so they were not tested, and qebc will run only on "
            "nodes with one. To measure CPUs here instead, run `rackbook install qebc --build cpu`."
        )
    text = f"TorchRec {already}works with torch {found.torch}, on FBGEMM's {found.build} build."
    if found.build == "cpu" and found.cuda and not found.has_gpu:
        text += " To measure the GPUs of other nodes, run `rackbook install qebc --build cuda`."
    return text


def probe(python: str) -> Environment:
    """Inspect `python` in a new process, because a build for another torch can crash on import."""
    without_import = _PROBE.replace(
        "import fbgemm_gpu, torchrec.quant",
        "raise OSError('importing FBGEMM or TorchRec crashes Python')",
    )
    for script in (_PROBE, without_import):
        try:
            done = subprocess.run([python, "-c", script], capture_output=True, text=True)
        except OSError as error:
            raise Error(f"cannot start {python}: {error.strerror}. Check its path.") from None
        if done.returncode == 0:
            return Environment(*json.loads(done.stdout.splitlines()[-1]))
    cause = done.stderr.strip().rpartition("\n")[2]
    raise Error(f"{python} cannot import torch ({cause}). Install torch there first.")
