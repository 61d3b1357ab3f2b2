"""What a rank runs: it sees that TorchRec is there and that the model fits, and then times it."""

import logging
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from rackbook.errors import UsageError, one_line
from rackbook.launch.rank import Rank, hardware
from rackbook.qebc import memory
from rackbook.qebc.replicas import Replicas
from rackbook.qebc.spec import Lookups


def main(rank: Rank, meeting: str, **parameters: Any) -> None:
    spec = Lookups(**parameters)
    rank.progress("the import of TorchRec")
    if cause := _absent("fbgemm_gpu") or (not find_spec("torchrec") and "no torchrec"):
        rank.record(kind="absent", reason=cause)
        return
    has_cuda = getattr(import_module("fbgemm_gpu"), "__variant__", "cuda") != "cpu"
    device = rank.device if has_cuda else torch.device("cpu")

    rank.progress("the check of memory")
    loads = spec.loads(rank.per_node)
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else hardware.free_memory()
    memory.refuse_if_too_large(spec, loads, free, on_gpu=on_gpu)

    rank.progress("the import of TorchRec")
    if cause := _absent("torchrec"):
        rank.record(kind="absent", reason=cause)
        return
    logging.getLogger("torchrec.distributed.utils").setLevel(logging.ERROR)  # a line a shard
    from rackbook.qebc.bench import Bench

    replicas = Replicas(rank, meeting, spec.cores)
    if (needed := loads[0].threads * loads[0].replicas) > len(replicas.cores):
        raise UsageError(
            f"the first values of threads and replicas need {needed} cores, and there are "
            f"{len(replicas.cores)}. Lower them."
        )
    Bench(rank, spec, device, replicas, meeting).run()


def _absent(module: str) -> str:
    """Why a module cannot be had. A build for another torch fails in many ways."""
    try:
        import_module(module)
    except Exception as error:
        return one_line(error)[:200]
    return ""
