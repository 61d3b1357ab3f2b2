"""Timing the collectives, the training step, and the step's local work."""

import gc
import resource
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rackbook.errors import Error
from rackbook.launch.rank import Rank
from rackbook.launch.rank.timing import Call, time_calls
from rackbook.training.worker.trainer import Trainer
from rackbook.training.workload import Workload

_REPEATS = 3  # timings per collective and size
_MAX_TURNS = 8


def main(
    rank: Rank,
    workload: dict[str, Any],
    parallelisms: list[str],
    collectives: list[dict[str, Any]],
    warmup: int,
    iterations: int,
) -> None:
    """Record samples of four kinds: `collective`, `step`, `state` and `compute`."""
    if parallelisms != ["ddp"] and torch.__version__ < "2.6":
        raise Error("FSDP2 needs torch 2.6 or later. Upgrade it, or use `-p parallelism=ddp`.")
    rank.join()
    meshes = {"fsdp": init_device_mesh(rank.device.type, (rank.world_size,))}
    groups = {"all": dist.group.WORLD}
    if "hsdp" in parallelisms:
        shape, names = (rank.world_size // rank.per_node, rank.per_node), ("rail", "node")
        meshes["hsdp"] = init_device_mesh(rank.device.type, shape, mesh_dim_names=names)
        groups |= {name: meshes["hsdp"].get_group(name) for name in names}
    for case in collectives:
        _time_collective(rank, case, groups[case["group"]])
    for index, parallelism in enumerate(parallelisms):
        rank.progress(f"building the model for {parallelism}", index / len(parallelisms))
        _release_memory(rank)
        _train(rank, Workload(**workload), parallelism, meshes.get(parallelism), warmup, iterations)
    dist.barrier()  # a rank that exits early would disturb the timings of its neighbours


def _release_memory(rank: Rank) -> None:
    gc.collect()
    if rank.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _peak_bytes(rank: Rank) -> int:
    if rank.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _time_ms(rank: Rank, call: Call) -> float:
    return time_calls([call], rank.device).time_us / 1e3


def _time_collective(rank: Rank, case: dict[str, Any], group: Any) -> None:
    """All groups of one kind run at the same time, as they do in a step."""
    rank.progress(f"{case['collective']} of {case['bytes']:,} bytes")
    part = torch.zeros(-(-case["bytes"] // (4 * case["ranks"])), device=rank.device)
    whole = part.repeat(case["ranks"])
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    call = {
        "all_reduce": partial(dist.all_reduce, whole, group=group),
        "all_gather": partial(gather, whole, part, group=group),
        "reduce_scatter": partial(scatter, part, whole, group=group),
    }[case["collective"]]
    dist.barrier()
    call()
    calls = 10 if rank.device.type == "cuda" else 2
    times = [rank.time(call, calls, warmup=0) for _ in range(_REPEATS)]
    for repeat, time_us in enumerate(times):
        rank.record(kind="collective", **case, repeat=repeat, time_us=time_us)


def _train(
    rank: Rank,
    work: Workload,
    parallelism: str,
    mesh: DeviceMesh | None,
    warmup: int,
    iterations: int,
) -> None:
    trainer = Trainer(rank, work, mesh)
    record = partial(rank.record, parallelism=parallelism)
    steps = []
    for step in range(-warmup, iterations):
        rank.progress(f"{parallelism} step {step + warmup + 1} of {warmup + iterations}")
        steps.append({"step": step, "step_ms": _time_ms(rank, trainer.step)})
        steps[-1]["loss"] = trainer.loss.item()
    for sample in steps:
        record(kind="step", **sample)
    record(kind="state", peak_memory_bytes=_peak_bytes(rank), checksum=trainer.checksum())

    # CPU ranks may share cores, so they are also timed in turn, to compare them with each other.
    turns = min(rank.world_size, _MAX_TURNS) if work.device == "cpu" else 0
    with trainer.without_collectives():
        trainer.step()  # a warm-up, which also shows whether the collectives can be removed
    with trainer.without_collectives():
        for step in range(iterations):
            rank.progress(f"{parallelism} without collectives")
            dist.barrier()
            times = {
                "forward_ms": _time_ms(rank, trainer.forward),
                "backward_ms": _time_ms(rank, trainer.backward),
                "optimizer_ms": _time_ms(rank, trainer.update),
            }
            compute_ms = own_ms = sum(times.values())
            for turn in range(turns):
                dist.barrier()
                if turn == rank.index % turns:
                    own_ms = _time_ms(rank, trainer.step)
            dist.barrier()
            record(kind="compute", step=step, **times, compute_ms=compute_ms, own_ms=own_ms)
