"""What the names in a capture mean, and how to make them short enough to read."""

import re
from functools import lru_cache

from rackbook.inputs.nccl_conventions import ROOTED
from rackbook.prose import squash

POINT_TO_POINT = ("send", "recv", "sendrecv")
FILL = "[CUDA memset]"

# Each comes before any other that it contains.
_OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", *ROOTED, "sendrecv")
_SPELLINGS = {squash(name): name for name in (*_OPERATIONS, "send", "recv", "barrier")}
_SPELLINGS["bcast"] = "broadcast"
_COMMUNICATION = re.compile(r"(?:void )?[nr]ccl|gloo:|mscclKernel")
_FUNCTOR = re.compile(
    r"\w*Functor\w*|\w+_kernel_(?:cuda|impl)\b|\w+KernelImpl|\w+Ops\b|cutlass_\w+"
)
_SERIAL = re.compile(r", (?:op_id|seq) = \d+")
_PLACES = {"H": "Host", "D": "Device", "A": "Array", "P": "Peer"}
_LONGEST = 56


@lru_cache(1024)
def operation(name: str) -> str:
    """`ncclAllGather`, `_allgather_base` and `gloo:all_gather` as rackbook's `all_gather`."""
    plain = squash(name.partition("(")[0])
    return next((ours for theirs, ours in _SPELLINGS.items() if theirs in plain), "other")


def is_communication(kernel: str) -> bool:
    return bool(_COMMUNICATION.match(kernel))


def copy(direction: str, *, unified: bool = False) -> str:
    """A copy from host to device is `HD`. It is named as nsys does, whatever the capture's kind."""
    source, target = (_PLACES[letter] for letter in direction)
    return f"[CUDA memcpy {'Unified ' * unified}{source}-to-{target}]"


def without_serial(name: str) -> str:
    """PyTorch's emit_nvtx numbers every range, which makes each name unique."""
    return _SERIAL.sub("", name)


def short(kernel: str) -> str:
    """A kernel without its namespaces and arguments, but with the functor that tells it apart."""
    whole = re.sub(r"^void |\(anonymous namespace\)::|<unnamed>::", "", kernel)
    name = re.split(r"[<(]", whole, maxsplit=1)[0].strip() or whole
    if not name.startswith("aten::") and whole != name:
        hints = _FUNCTOR.findall(whole[len(name) :])
        name = name.rpartition("::")[2].rpartition(" ")[2] or name
        name += f"<{hints[-1]}>" if hints else ""
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST - 1]}…"
