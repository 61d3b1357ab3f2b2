"""The entry point of a rank: check TorchRec, memory and cores, and then run the benchmark."""

import gc
import logging
from importlib import import_module
from pathlib import Path

import torch

from rackbook.errors import Error, UsageError, one_line
from rackbook.launch.rank import Rank, hardware
from rackbook.qebc.worker import memory
from rackbook.qebc.worker.heartbeat import heartbeat
from rackbook.qebc.worker.replicas import Replicas
from rackbook.qebc.workload import Workload, loads
from rackbook.record.folder import comes_true


def main(rank: Rank, workload_file: str, run_id: str) -> None:
    rank.progress("the import of TorchRec")
    gc.disable()  # the import creates many objects and little garbage
    if cause := _import_error("fbgemm_gpu") or _import_error("torchrec"):
        rank.record(kind="absent", reason=cause)
        return
    has_cuda = getattr(import_module("fbgemm_gpu"), "__variant__", "cuda") != "cpu"
    device = rank.device if has_cuda else torch.device("cpu")

    with heartbeat(rank, "the loading of the workload"):
        if not comes_true(Path(workload_file).exists):
            raise Error(f"cannot find {workload_file}. Put the run folder on a shared file system.")
        workload = Workload.load(Path(workload_file))

    rank.progress("the memory check")
    wanted = loads(workload.threads, workload.replicas, rank.per_node)
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else hardware.free_memory()
    memory.refuse_if_too_large(workload, wanted, free, on_gpu=on_gpu)

    logging.getLogger("torchrec.distributed.utils").setLevel(logging.ERROR)  # it logs every shard
    from rackbook.qebc.worker.benchmark import Benchmark

    replicas = Replicas(rank, run_id, workload.cores)
    if (needed := wanted[0].threads * wanted[0].replicas) > len(replicas.cores):
        raise UsageError(
            f"the first values of `threads` and `replicas` need {needed} cores, but there are "
            f"only {len(replicas.cores)}. Lower them."
        )
    gc.freeze()  # otherwise a full garbage collection would slow down some timed calls
    gc.enable()
    Benchmark(rank, workload, device, replicas, run_id).run()


def _import_error(module: str) -> str:
    """Why a module cannot be imported, if so. A build for another torch can raise any error."""
    try:
        import_module(module)
    except Exception as error:
        return one_line(error.__cause__ or error)[:200]  # only the cause names a missing library
    return ""
