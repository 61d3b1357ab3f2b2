"""The entry point of a process that times the plans.

A shard is the part of the sequence that a plan gives to one rank. If there are fewer processes
than the plan has ranks, each process times several shards, one after another.
"""

import gc
import os
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rackbook.context_parallel.planning import plan_file
from rackbook.context_parallel.planning.plans import Plan
from rackbook.inputs.units import format_size
from rackbook.launch.rank import Rank, hardware
from rackbook.record.provenance import output_of

_MIN_CORES = 4  # fewer may be hyperthreads of one core, and are shared with the notebook


class Shape(NamedTuple):
    batch_size: int
    heads: int
    head_dim: int
    dtype: str


def main(rank: Rank, plans: str, processes: int, iterations: int, **shape: Any) -> None:
    # CPU processes take turns if they outnumber the cores, so no two are timed on one core.
    rank.takes_turns = rank.device.type == "cpu"
    if rank.index >= processes:
        return
    rank.world_size = processes
    rank.join()
    given = plan_file.read(Path(plans))
    first, machine = next(iter(given.values())), Machine(rank)
    own_reason = reason_to_skip(rank, first, Shape(**shape), machine)
    if reasons := list(filter(None, _all_gather(own_reason))):
        rank.record(skipped=reasons[0])
        return
    gc.disable()  # importing the compiler creates many objects and little garbage
    # Imported after the check, because the import fails with an old torch.
    from rackbook.context_parallel.worker.benchmark import Benchmark

    benchmark = Benchmark(rank, first, **shape)
    rank.record(compiles=benchmark.compile(first, machine.is_leader), in_turn=machine.turns > 1)
    gc.freeze()  # otherwise a full garbage collection would slow down some timed calls
    gc.enable()
    with torch.compiler.set_stance("fail_on_recompile"):
        for name, error in benchmark.check(given).items():
            rank.record(plan=name, error=error)
        # Plans alternate, so that a temporary slowdown affects all of them.
        rounds = list(product(range(iterations), given))
        for done, (iteration, name) in enumerate(rounds):
            rank.progress(f"the timing of the {name} plan", done / len(rounds))
            for sample in benchmark.time(given[name], machine.turn, machine.turns):
                rank.record(plan=name, iteration=iteration, **sample)


def _all_gather(own: Any) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


class Machine:
    """The processes that share this one's cores and memory, even under different host names."""

    def __init__(self, rank: Rank) -> None:
        identity = hardware.machine_id() or rank.host
        machines: dict[str, dict[int, list[int]]] = {}
        for index, (name, cpus) in enumerate(_all_gather((identity, hardware.cpus()))):
            machines.setdefault(name, {})[index] = cpus
        crowded = [
            len(processes)
            for processes in machines.values()
            if len(set().union(*processes.values())) < max(len(processes), _MIN_CORES)
        ]
        self.processes = len(machines[identity])
        self.is_leader = rank.index == min(machines[identity])
        self.turns = max(crowded, default=1) if rank.device.type == "cpu" else 1
        self.turn = list(machines[identity]).index(rank.index) % self.turns


def reason_to_skip(rank: Rank, plan: Plan, shape: Shape, machine: Machine) -> str | None:
    """Return the reason why flex_attention cannot be compiled or run here, if there is one."""
    mask, cuda = plan.mask, rank.device.type == "cuda"
    if torch.__version__ < (2, 6):  # type: ignore[operator]
        return f"{rank.host} has torch {torch.__version__}. Run the ranks with 2.6 or later."
    variable, language, default = ("CC", "C", "gcc") if cuda else ("CXX", "C++", "g++")
    if not output_of(compiler := os.environ.get(variable, default), "--version"):
        return (
            f"flex_attention needs a {language} compiler, and {compiler} does not run on "
            f"{rank.host}. Install {default}, or set {variable}."
        )
    if cuda and not find_spec("triton"):
        return f"flex_attention needs Triton on GPUs, and {rank.host} has none. Install it."
    if cuda and mask.block % 128:
        return "on GPUs, the block size must be a multiple of 128. Set `-p block=128`."
    if not cuda and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return f"on CPUs, flex_attention needs x86 with AVX2, which {rank.host} lacks. Use GPUs."
    # Keys, values, their gradients, the copies made by the gather, and the data for the check.
    sequence = shape.heads * mask.blocks * mask.block * shape.head_dim
    itemsize = getattr(torch, shape.dtype).itemsize
    needed = sequence * (shape.batch_size * itemsize * (10 if cuda else 7) + (64 if cuda else 32))
    free = torch.cuda.mem_get_info()[0] if cuda else hardware.free_memory() // machine.processes
    if needed > free:
        return (
            f"a rank needs about {format_size(needed)}, but only {format_size(free)} is free on "
            f"{rank.host}. Reduce `batch_size`, `heads` or `tokens`."
        )
    return None
