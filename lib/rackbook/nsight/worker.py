"""The built-in job: data-parallel training of a few layers on random data, under a profiler."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from rackbook.errors import Error, UsageError
from rackbook.launch.processes import describe_exit
from rackbook.launch.rank import Rank, hardware, protocol
from rackbook.nsight.wrapper.command import run_profiled
from rackbook.nsight.wrapper.marks import mark_steps
from rackbook.nsight.wrapper.options import Capture
from rackbook.record.folder import safe_name, whole

_LAYERS, _WARMUP = 4, 3
_LATE_S = 0.05  # the minimum delay. It is at least one step too, to show on slow machines.


def main(rank: Rank, folder: str, nsys: bool | None = None, **job: Any) -> None:
    """Write this rank's capture to `folder`, with nsys on a GPU and otherwise torch.profiler."""
    if (job["late_rank"] or 0) >= rank.world_size:
        raise UsageError(
            f"late_rank is {job['late_rank']}, but the highest rank is {rank.world_size - 1}."
        )
    out = Path(folder, f"launch-{rank.launch}")
    name = f"rank{rank.index:04}-{safe_name(rank.host)}"
    if rank.device.type == "cuda" and shutil.which("nsys") if nsys is None else nsys:
        _under_nsys(rank, out, job)
        # If the export failed, return the report, so that the reader can explain the problem.
        made = sorted(out.glob(f"{name}.*"))[-1:]
    else:
        _under_torch(rank, path := out / f"{name}.json", job)
        made = [path]
    if not made:
        raise Error("nsys wrote no capture. See the rank's log for the reason.")
    rank.record(capture=str(made[0]))


def _under_nsys(rank: Rank, out: Path, job: dict[str, Any]) -> None:
    rank.progress("training under nsys")
    again = replace(rank.task, worker=f"{__name__}:train", arguments=job, env={})
    # Capture the whole process, because only NCCL's start-up records the communicator's size.
    command = [sys.executable, str(protocol.BOOT), json.dumps(vars(again))]
    if status := run_profiled(Capture(out=str(out)), command):
        raise Error(f"the job {describe_exit(status)} under nsys")


def train(rank: Rank, steps: int, **job: Any) -> None:
    step = _trainer(rank, **job)
    for _ in mark_steps(range(steps)):
        step()
    _finish(rank)


def _under_torch(rank: Rank, path: Path, job: dict[str, Any]) -> None:
    from torch.profiler import profile, record_function

    steps = job.pop("steps")
    step = _trainer(rank, **job)
    with profile(record_shapes=True) as profiler:
        profiler.add_metadata("rackbook_node", rank.host)  # a pod's host name is not its node's
        _finish(rank)  # the profiler takes a different time to start on each rank
        for done in range(steps):
            rank.progress("training", done / steps)
            with record_function("step"):
                step()
        _finish(rank)
    with whole(path) as temporary:
        profiler.export_chrome_trace(str(temporary))


def _finish(rank: Rank) -> None:
    import torch

    torch.distributed.barrier()
    if rank.device.type == "cuda":
        torch.cuda.synchronize()


def _rotating_cores(rank: Rank) -> Iterator[set[int]]:
    """For a single-threaded CPU rank, yield a different core for each step. Otherwise, no core.

    Virtual cores can differ in speed for seconds, so a rank that stayed on a slow core would be
    late. Gloo's threads already exist at the first step, and are not pinned.
    """
    import torch

    cores = hardware.cpus()
    moves = rank.device.type == "cpu" and torch.get_num_threads() == 1
    for turn in count(rank.index):
        yield {cores[turn % len(cores)]} if moves and len(cores) >= rank.world_size else set()


def _trainer(rank: Rank, parallelism: str, width: int, late_rank: int | None) -> Callable[[], None]:
    """Build the model, warm it up, and return a function that runs one training step."""
    import torch
    from torch import nn

    rank.join()
    rank.progress("warming up")
    torch.manual_seed(rank.seed)
    layers = [
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()).to(rank.device)
        for _ in range(_LAYERS)
    ]
    model: nn.Module = nn.Sequential(*layers)
    if parallelism == "fsdp":
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import init_device_mesh

        if not hasattr(fsdp, "fully_shard"):
            raise Error("parallelism=fsdp needs torch 2.6 or later. Use ddp.")
        mesh = init_device_mesh(rank.device.type, (rank.world_size,))
        for module in (*layers, model):
            fsdp.fully_shard(module, mesh=mesh)
    else:  # one bucket per layer, so that communication can overlap the backward pass
        model = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=-(-width * width * 4 // 2**20)
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch, delay = torch.randn(width, width), 0.0

    cores = _rotating_cores(rank)

    def step() -> None:
        if core := next(cores):
            os.sched_setaffinity(0, core)
        time.sleep(delay)
        optimizer.zero_grad()
        loss = model(batch.to(rank.device)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()

    for _ in range(_WARMUP):
        began = time.perf_counter()
        step()
    if rank.index == late_rank:
        delay = max(_LATE_S, time.perf_counter() - began)
    return step
