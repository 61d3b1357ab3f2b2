"""What is recorded about the software and its settings."""

import os
import platform
import re
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rackbook.record.secrets import is_secret

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGE.parents[1] if (PACKAGE.parents[1] / "run_all.sh").is_file() else None
NODE_VARIABLE = "RACKBOOK_NODE"  # in a pod, whose host name is not that of its node

_TUNING = re.compile(
    r"(NCCL|RCCL|TORCH_NCCL|GLOO|FI|OFI_NCCL|UCX|UCC|SHARP|NVSHMEM|OMP|KMP|MKL|HSA|OMPI_MCA)_\w+"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(DEVICE_\w+|LAUNCH_BLOCKING|MODULE_LOADING)"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF"
)


def is_tuning(name: str) -> bool:
    return bool(_TUNING.fullmatch(name)) and not is_secret(name)


def tuning_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The allow-listed variables. The whole environment would hold secrets."""
    return {name: value for name, value in sorted(environment.items()) if is_tuning(name)}


def hostname() -> str:
    """This node's name, as the scheduler spells it if there is one."""
    given = os.environ.get(NODE_VARIABLE) or os.environ.get("SLURMD_NODENAME")
    return given or socket.gethostname().partition(".")[0]


def driver() -> dict[str, Any]:
    """The environment of the process that drives a notebook. A probe adds that of the ranks."""
    return {
        "host": hostname(),
        "pid": os.getpid(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "versions": {
            "rackbook": metadata.version("rackbook"),
            "commit": _commit(),
            "python": platform.python_version(),
        },
        "variables": tuning_variables(),  # replaced by those of the ranks
        "shell": tuning_variables(),
    }


def _commit() -> str | None:
    if CHECKOUT and (CHECKOUT / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return output_of(*command, cwd=CHECKOUT).strip() or None
    with suppress(metadata.PackageNotFoundError):  # pip notes the commit of a git URL
        origin = metadata.distribution("rackbook").read_text("direct_url.json") or ""
        if match := re.search(r'"commit_id":\s*"(\w+)"', origin):
            return match[1]
    return None


def output_of(*command: str, cwd: Path | None = None) -> str:
    """What a command prints, or nothing where it is absent or hangs."""
    try:
        return subprocess.run(
            command, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=30
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
