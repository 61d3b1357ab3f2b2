"""Installing the TorchRec and FBGEMM versions that match torch, without changing torch."""

import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from rackbook.errors import Error

# TorchRec requires FBGEMM's CUDA build, which cannot be imported without a driver. So it is
# installed without its requirements, and these are its other requirements.
_REQUIREMENTS = ["numpy", "pyre-extensions", "pyyaml", "tensordict", "torchmetrics", "tqdm"]
_PACKAGES = {"cuda": "fbgemm-gpu", "cpu": "fbgemm-gpu-cpu"}

_PROBE = """
import json
from importlib import metadata
import torch

gpu = bool(torch.version.cuda) and torch.cuda.is_available()
present = [n for n in ("fbgemm-gpu", "fbgemm-gpu-cpu") if list(metadata.distributions(name=n))]
build = fault = ""
try:
    import fbgemm_gpu, torchrec.quant
    build = "cpu" if getattr(fbgemm_gpu, "__variant__", "cuda") == "cpu" else "cuda"
    lengths = torch.ones(2, dtype=torch.int32, device="cuda" if gpu and build == "cuda" else "cpu")
    torch.ops.fbgemm.asynchronous_complete_cumsum(lengths).tolist()
except Exception as error:
    build, fault = "", f"{type(error).__name__}: {error}"[:300]
print(json.dumps([metadata.version("torch"), gpu, present, build, fault]))
"""


class Environment(NamedTuple):
    torch: str
    has_gpu: bool
    present: list[str]  # installed FBGEMM packages, which overwrite each other's files
    build: str  # cpu or cuda if FBGEMM and TorchRec work, otherwise empty
    fault: str  # why they do not work


def release_for(torch: str) -> str:
    """The version of TorchRec and FBGEMM for a version of torch. 1.0 is for torch 2.5."""
    match = re.match(r"2\.(\d+)", torch)
    if not match or int(match[1]) < 4:
        raise Error(f"no known TorchRec matches torch {torch}. Use torch 2.4 or later.")
    return "0.8" if match[1] == "4" else f"1.{int(match[1]) - 5}"


def commands(python: str, found: Environment, build: str, folder: str) -> list[list[str]]:
    pip, release = [python, "-m", "pip"], release_for(found.torch)
    wanted = [f"torchrec=={release}.*", f"{_PACKAGES[build]}=={release}.*"]
    return [
        # With torch pinned, pip fails instead of replacing it.
        [*pip, "install", "--no-warn-conflicts", f"torch=={found.torch}", *_REQUIREMENTS],
        # Download first, so that a node without a network keeps its current build.
        [*pip, "download", "--no-deps", "--dest", folder, *wanted],
        *([[*pip, "uninstall", "--yes", *found.present]] if found.present else []),
        [*pip, "install", "--no-deps", "--no-index", "--find-links", folder, *wanted],
    ]


def install(python: str, build: str, *, dry_run: bool, say: Callable[[str], None]) -> None:
    """`build` is cpu, cuda or auto. If there is a GPU, auto tries CUDA first and then CPU."""
    found = probe(python)
    candidates = ["cuda", "cpu"] if found.has_gpu else [found.build or "cpu"]
    for each in candidates if build == "auto" else [build]:
        if found.build == each:
            say(f"TorchRec already works with torch {found.torch}, on FBGEMM's {each} build.")
            return
        say(f"torch {found.torch} needs TorchRec {release_for(found.torch)} ({each} build):")
        with tempfile.TemporaryDirectory(prefix="torchrec-") as folder:
            steps = commands(python, found, each, folder)
            say("\n".join(f"  {shlex.join(step)}" for step in steps))
            if dry_run:
                return
            failed = any(subprocess.run(it, stdin=subprocess.DEVNULL).returncode for it in steps)
        found = probe(python)
        if not failed and found.build:
            say(f"TorchRec works, on FBGEMM's {found.build} build. torch is still {found.torch}.")
            return
        fault = "pip failed (see its output above)" if failed else found.fault
        say(f"The {each} build does not work: {fault}.")
    raise Error(
        f"no working TorchRec was installed for torch {found.torch}. FBGEMM must be built for the "
        "same torch and CUDA versions. Set PIP_INDEX_URL to an index that has such a build."
    )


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
