"""Interpret and shorten the names of kernels, collectives, copies and ranges."""

import re
from functools import lru_cache

from rackbook.inputs.nccl_conventions import ROOTED
from rackbook.prose import squash

POINT_TO_POINT = ("send", "recv", "sendrecv")
FILL = "[CUDA memset]"

# A name must come before any shorter name that it contains.
_OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", *ROOTED, "sendrecv")
_SPELLINGS = {squash(name): name for name in (*_OPERATIONS, "send", "recv", "barrier")}
_SPELLINGS["bcast"] = "broadcast"
_COMMUNICATION = re.compile(r"(?:void )?[nr]ccl|gloo:|mscclKernel")
_FUNCTOR = re.compile(
    r"\w*Functor\w*|\w+_kernel_(?:cuda|impl)\b|\w+KernelImpl|\w+Ops\b|cutlass_\w+"
)
_SERIAL = re.compile(r", (?:op_id|seq) = \d+")
_PLACES = {"H": "Host", "D": "Device", "A": "Array", "P": "Peer"}
_MAX_LENGTH = 56


@lru_cache(1024)
def operation(name: str) -> str:
    """Translate `ncclAllGather`, `_allgather_base` or `gloo:all_gather` to `all_gather`."""
    plain = squash(name.partition("(")[0])
    return next((ours for theirs, ours in _SPELLINGS.items() if theirs in plain), "other")


def is_communication(kernel: str) -> bool:
    return bool(_COMMUNICATION.match(kernel))


def copy(direction: str, *, unified: bool = False) -> str:
    """Name a copy as nsys does. The `direction` of a copy from host to device is `HD`."""
    source, target = (_PLACES[letter] for letter in direction)
    return f"[CUDA memcpy {'Unified ' * unified}{source}-to-{target}]"


def without_serial(name: str) -> str:
    """Remove the serial number that PyTorch's emit_nvtx adds to every range."""
    return _SERIAL.sub("", name)


def short(kernel: str) -> str:
    """A kernel's name without namespaces and arguments, but with its distinguishing functor."""
    whole = re.sub(r"^void |\(anonymous namespace\)::|<unnamed>::", "", kernel)
    name = re.split(r"[<(]", whole, maxsplit=1)[0].strip() or whole
    if not name.startswith("aten::") and whole != name:
        hints = _FUNCTOR.findall(whole[len(name) :])
        name = name.rpartition("::")[2].rpartition(" ")[2] or name
        name += f"<{hints[-1]}>" if hints else ""
    return name if len(name) <= _MAX_LENGTH else f"{name[: _MAX_LENGTH - 1]}…"
