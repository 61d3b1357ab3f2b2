"""Interpret and shorten the names of kernels, collectives, copies and ranges."""

import fnmatch
import re
from collections.abc import Sequence
from functools import lru_cache

from rackbook.inputs.nccl_conventions import ROOTED
from rackbook.prose import squash

POINT_TO_POINT = ("send", "recv", "sendrecv")
FILL = "[CUDA memset]"

# A name must come before any shorter name that it contains.
_OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", *ROOTED, "sendrecv")
_SPELLINGS = {squash(name): name for name in (*_OPERATIONS, "send", "recv", "barrier")}
_SPELLINGS["bcast"] = "broadcast"
_COLLECTIVE = re.compile(r"(?:void )?[nr]ccl|gloo:|mscclKernel")
# These two are searched in a kernel's function name, in snake case and without its arguments.
_COMMUNICATION = re.compile(
    r"""
    (?<![a-z])(all_?(reduce|gather|to_?all|2all)|reduce_?scatter)  # in any library
    | cross_device_reduce  # the custom all-reduce of vLLM, SGLang and AITER
    | multimem_ | symm(etric)?_mem | ^(barrier|put_signal|wait_signal)_kernel$  # PyTorch
    | deep_ep | dpsk::ep:: | hybrid_ep::(dispatch|combine|device_sync)  # DeepEP
    | (nv|roc)shmem | _on_stream_kernel | ^exchange_split_and_offset  # NVSHMEM, and PyTorch on it
    | moe_comm:: | moe_a2a | userbuffers  # TensorRT-LLM and Transformer Engine
    | mscclpp
    """,
    re.VERBOSE,
)
# Work before or after a transfer, or fused with one. Inductor names a kernel after the operators
# around it, as in triton_poi_fused_add_all_reduce_0.
_LOCAL = re.compile(r"gemm|matmul|copy|layout|epilogue|^triton_(poi|red|per|tem|for)_")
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


def is_collective(kernel: str) -> bool:
    """Whether NCCL, RCCL or Gloo runs this kernel. Only their calls are matched across ranks."""
    return bool(_COLLECTIVE.match(kernel))


def is_communication(kernel: str, patterns: Sequence[str] = ()) -> bool:
    """Whether a kernel moves data between ranks, or matches one of the user's `patterns`."""
    if is_collective(kernel) or any(matches(pattern, kernel) for pattern in patterns):
        return True
    function = re.sub("(?<=[a-z])(?=[A-Z])", "_", _split(kernel)[0]).lower()
    return bool(_COMMUNICATION.search(function)) and not _LOCAL.search(function)


def matches(pattern: str, kernel: str) -> bool:
    """Whether `pattern` occurs in the name, as text, as a regular expression or with wildcards."""
    if fnmatch.fnmatchcase(kernel.lower(), f"*{pattern.lower().replace('[', '[[]')}*"):
        return True
    try:
        return bool(re.search(pattern, kernel, re.IGNORECASE))
    except re.error:
        return False


def copy(direction: str, *, unified: bool = False) -> str:
    """Name a copy as nsys does. The `direction` of a copy from host to device is `HD`."""
    source, target = (_PLACES[letter] for letter in direction)
    return f"[CUDA memcpy {'Unified ' * unified}{source}-to-{target}]"


def without_serial(name: str) -> str:
    """Remove the serial number that PyTorch's emit_nvtx adds to every range."""
    return _SERIAL.sub("", name)


def without_numbers(name: str) -> str:
    """Give the ranges of all steps or layers one name, such as `blocks.N`."""
    return re.sub(r"(?<![^\W_])\d+(?![^\W_])", "N", without_serial(name))


def _split(kernel: str) -> tuple[str, str]:
    """A kernel's function name with its namespaces, and its template and function arguments."""
    whole = re.sub(r"^void |\(anonymous namespace\)::|<unnamed>::", "", kernel)
    name = re.split(r"[<(]", whole, maxsplit=1)[0].strip() or whole
    return name, whole[len(name) :]


def short(kernel: str) -> str:
    """A kernel's name without namespaces and arguments, but with its distinguishing functor."""
    name, arguments = _split(kernel)
    if arguments and not name.startswith("aten::"):
        hints = _FUNCTOR.findall(arguments)
        name = name.rpartition("::")[2].rpartition(" ")[2] or name
        name += f"<{hints[-1]}>" if hints else ""
    return name if len(name) <= _MAX_LENGTH else f"{name[: _MAX_LENGTH - 1]}…"
