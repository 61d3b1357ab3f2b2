"""One process's part in timing the plans.

A share is what a plan gives to one of its ranks. With as many processes as the plan has ranks
each takes one share, and with fewer each takes several, one after another.
"""

import os
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rackbook.context_parallel import handover
from rackbook.context_parallel.plans import Plan
from rackbook.inputs.units import format_size
from rackbook.launch.rank import Rank, hardware
from rackbook.record.provenance import output_of


class Shape(NamedTuple):
    batch_size: int
    heads: int
    head_dim: int
    dtype: str


def main(rank: Rank, plans: str, processes: int, iterations: int, **shape: Any) -> None:
    # On CPUs no two are timed on one core: they take turns wherever they outnumber the cores.
    rank.takes_turns = rank.device.type == "cpu"
    if rank.index >= processes:
        return
    rank.world_size = processes
    rank.join()
    given = handover.read(Path(plans))
    first, machine = next(iter(given.values())), Machine(rank)
    if reasons := list(filter(None, _from_all(obstacle(rank, first, Shape(**shape), machine)))):
        rank.record(skipped=reasons[0])
        return
    from rackbook.context_parallel.bench import Bench  # an old torch cannot even import it

    bench = Bench(rank, first, **shape)
    rank.record(compiles=bench.compile(first, machine.leads), in_turn=machine.turns > 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        for name, error in bench.check(given).items():
            rank.record(plan=name, error=error)
        # Plans alternate, so that a slow spell of the machine falls on all of them.
        rounds = list(product(range(iterations), given))
        for done, (iteration, name) in enumerate(rounds):
            rank.progress(f"the timing of {name}", done / len(rounds))
            for sample in bench.time(given[name], machine.turn, machine.turns):
                rank.record(plan=name, iteration=iteration, **sample)


def _from_all(own: Any) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


class Machine:
    """The processes that share this one's cores and memory, whatever their hosts are called."""

    def __init__(self, rank: Rank) -> None:
        identity = hardware.read(Path("/proc/sys/kernel/random/boot_id")) or rank.host
        machines: dict[str, dict[int, list[int]]] = {}
        for index, (name, cpus) in enumerate(_from_all((identity, hardware.cpus()))):
            machines.setdefault(name, {})[index] = cpus
        crowds = [len(m) for m in machines.values() if len(m) > len(set().union(*m.values()))]
        self.processes = len(machines[identity])
        self.leads = rank.index == min(machines[identity])
        self.turns = max(crowds, default=1) if rank.device.type == "cpu" else 1
        self.turn = list(machines[identity]).index(rank.index) % self.turns


def obstacle(rank: Rank, plan: Plan, shape: Shape, machine: Machine) -> str | None:
    """Why flex_attention cannot be compiled or run here."""
    mask, cuda = plan.mask, rank.device.type == "cuda"
    if torch.__version__ < (2, 6):  # type: ignore[operator]
        return f"{rank.host} has torch {torch.__version__}. Run the ranks with 2.6 or later."
    variable, language, usual = ("CC", "C", "gcc") if cuda else ("CXX", "C++", "g++")
    if not output_of(compiler := os.environ.get(variable, usual), "--version"):
        return (
            f"flex_attention needs a {language} compiler, and {compiler} does not run on "
            f"{rank.host}. Install {usual}, or set {variable}."
        )
    if cuda and not find_spec("triton"):
        return f"flex_attention needs Triton on GPUs, and {rank.host} has none. Install it."
    if cuda and mask.block % 128:
        return "on GPUs flex_attention needs a block that is a multiple of 128. Set block=128."
    if not cuda and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return f"on CPUs flex_attention needs x86 with AVX2, which {rank.host} lacks. Use GPUs."
    # Keys, values and their gradients with the copies that gathering makes, and the check's data.
    sequence = shape.heads * mask.blocks * mask.block * shape.head_dim
    itemsize = getattr(torch, shape.dtype).itemsize
    needed = sequence * (shape.batch_size * itemsize * (10 if cuda else 7) + (64 if cuda else 32))
    free = torch.cuda.mem_get_info()[0] if cuda else hardware.free_memory() // machine.processes
    if needed > free:
        return (
            f"a rank needs about {format_size(needed)}, and has {format_size(free)} on "
            f"{rank.host}. Lower batch_size, heads or tokens."
        )
    return None
