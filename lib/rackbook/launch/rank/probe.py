"""The worker that looks at a node before anything is measured on it."""

import os
import platform
import random
import re
import runpy
import socket
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rackbook.launch.rank import Rank, hardware
from rackbook.record.provenance import tuning_variables


def _cpu_build() -> str | None:
    """The version of a torch that was built for no GPU. It has nothing to show by an import."""
    if not (found := find_spec("torch")) or not found.origin:
        return None
    with suppress(OSError, KeyError):
        build = runpy.run_path(str(Path(found.origin).with_name("version.py")))
        return None if build["cuda"] or build["hip"] else str(build["__version__"])
    return None


_CPU_BUILD = _cpu_build()
# Imported here, since start-up has the generous deadline. Not every worker needs it.
if has_torch := bool(find_spec("torch")) and not _CPU_BUILD:
    import torch


def describe(rank: Rank, gpus: bool) -> dict[str, Any]:
    answering, errors = _try_gpus(rank) if gpus and has_torch else ([], [])
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return {
        "host": rank.host,
        "cpu": hardware.cpu_name(),
        "cores": len(hardware.cpus()),
        "gpus": answering,
        "gpus_on_bus": 0 if hidden else hardware.gpus_on_bus(),
        "gpu_vendor": hardware.gpu_vendor(),
        "gpus_given": _gpus_given(),
        "gpu_errors": errors,
        "nvlink_gbit_s": hardware.nvlink_gbit_s() if answering else [],
        "nvlink_domain": hardware.nvlink_domain() if answering else None,
        "links": hardware.links(),
        "versions": _versions(),
        "nccl_conf": _nccl_conf(),
        "address": socket.gethostname(),
        "port": free_port(),
    }


def _try_gpus(rank: Rank) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the GPUs that can compute, and the errors of those that are listed but cannot."""
    answering, errors = [], []
    for index in range(torch.cuda.device_count()):
        rank.progress(f"the test of GPU {index}")
        try:
            torch.ones(8, device=f"cuda:{index}").sum().item()
            answering.append(hardware.gpu(index))
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            errors.append(f"GPU {index}: {str(error).splitlines()[0]}")
    return answering, errors


def _gpus_given() -> int:
    """How many GPUs this process should see, or 0 where we cannot tell."""
    if given := os.environ.get("SLURM_GPUS_ON_NODE", ""):
        return int(given) if given.isdigit() else 0
    limits = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_ID", "container")
    limited = os.environ.keys() & {*limits, "KUBERNETES_PORT"} or Path("/.dockerenv").exists()
    return 0 if limited else hardware.gpus_on_bus()


def _versions() -> dict[str, str | None]:
    versions = {
        "python": platform.python_version(),
        "torch": _CPU_BUILD,
        "cuda": None,
        "nccl": None,
    }
    if has_torch:
        versions |= {"torch": str(torch.__version__)}
        versions |= {"cuda": torch.version.cuda or torch.version.hip}
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            versions |= {"nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    # torch reports the NCCL that it was compiled against, and the loader may have found another.
    nccl = hardware.loaded_nccl() or versions["nccl"]
    return versions | {"nccl": nccl, "driver": hardware.driver_version()}


def _nccl_conf() -> dict[str, str]:
    """Settings that NCCL takes from files, which no variable shows. The user's file wins."""
    own = os.environ.get("NCCL_CONF_FILE", os.path.expanduser("~/.nccl.conf"))  # noqa: PTH111
    text = "\n".join(hardware.read(Path(path)) for path in ("/etc/nccl.conf", own))
    return tuning_variables(dict(re.findall(r"^(\w+)=(.*)$", text, re.M)))


def free_port() -> int:
    # Below the ports that Linux hands out by itself, so none takes it before it is bound.
    for port in random.SystemRandom().sample(range(15_000, 30_000), 100):
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("", port))
            return port
    raise OSError("no free port between 15000 and 30000")
