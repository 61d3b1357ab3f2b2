"""The sweep on one rank: form the groups, then time and check each collective at each size."""

from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rackbook.collectives.spec import Sweep
from rackbook.collectives.worker.calls import Call, Group, global_min, prepare
from rackbook.collectives.worker.checker import Checker
from rackbook.errors import UsageError
from rackbook.inputs.units import format_size
from rackbook.launch.rank import Rank, hardware
from rackbook.launch.rank.timing import Timing, time_calls

_LATENCY_BYTES = 1 << 20  # the fixed cost of a call, in bytes, for estimating the time left
_GPU_SPARE_BYTES = 2 << 30  # for NCCL's own buffers and the correctness check
_ALIGNMENT = 512


class Case(NamedTuple):
    collective: str
    bytes: int
    in_place: bool


def main(rank: Rank, **fields: Any) -> None:
    """Record one sample per collective, size and placement. `fields` are those of a `Sweep`."""
    sweep = Sweep(**fields)
    if sweep.cuda_graph and rank.device.type != "cuda":
        raise UsageError("cuda_graph needs GPUs, but the ranks run on CPUs. Set it to false.")
    rank.join()
    group = form_group(rank, sweep.groups)
    cases = _choose_cases(rank, sweep, group)
    bench = Bench(sweep, group, rank.device, max((case.bytes for case in cases), default=0))
    checker = Checker(group, sweep.reduction, rank.seed, bench.buffers[0])
    total, done = sum(case.bytes + _LATENCY_BYTES for case in cases), 0
    for case in cases:
        stage = f"{case.collective} at {format_size(case.bytes)}"
        rank.progress(stage, done / total)
        calls = bench.calls(case)
        bench.warm_up(calls)
        rank.progress(stage)
        timing = bench.time(calls)
        wrong = checker.count_wrong(case.collective, calls[0])
        rank.record(**case._asdict(), **timing._asdict(), wrong=wrong, ranks=group.size)
        done += case.bytes + _LATENCY_BYTES
    global_min(0, rank.device)  # no rank may exit while another is still receiving


def form_group(rank: Rank, groups: str) -> Group:
    """Return this rank's group: all ranks, those of its node, or those with its local rank."""
    world, local = list(range(rank.world_size)), rank.index % rank.per_node
    if groups == "all":
        return Group(world, rank.index)
    first = rank.index - local
    members = (
        world[first : first + rank.per_node] if groups == "node" else world[local :: rank.per_node]
    )
    rank.progress("process group creation")
    # Every rank names only its own group, so NCCL forms all groups in one split of the world.
    handle = dist.new_group(members, use_local_synchronization=True)
    return Group(members, members.index(rank.index), handle)


def _choose_cases(rank: Rank, sweep: Sweep, group: Group) -> list[Case]:
    """Return the cases that can run. Rank 0 records why the others are skipped."""
    if rank.device.type == "cuda":
        limit = (torch.cuda.mem_get_info(rank.device)[0] - _GPU_SPARE_BYTES) // 2
    else:  # two buffers here, up to two inside Gloo, and one share for other processes
        limit = hardware.free_memory() // rank.per_node // 5
    limit = global_min(limit, rank.device)
    cases = []
    for collective in sweep.collectives:
        for size in sweep.sizes_of(collective, group.size):
            alone = collective == "sendrecv" and group.size == 1
            reason = "alone" if alone else "empty" if not size else "memory" if size > limit else ""
            if not reason:
                cases += [Case(collective, size, p) for p in sweep.placements_of(collective)]
            elif rank.index == 0:
                rank.record(collective=collective, bytes=size, skipped=reason, ranks=group.size)
    return cases


class Bench:
    """Times collectives on two buffers that are allocated once."""

    def __init__(self, sweep: Sweep, group: Group, device: torch.device, max_bytes: int) -> None:
        self._sweep, self._group, self._device = sweep, group, device
        dtype = getattr(torch, sweep.dtype)
        self.buffers = [
            torch.ones(max_bytes // dtype.itemsize, dtype=dtype, device=device) for _ in range(2)
        ]
        # As in nccl-tests, calls rotate through the buffers to keep them out of the GPU's cache.
        self.rotate = device.type == "cuda"

    def calls(self, case: Case) -> list[Call]:
        """Prepare one call per region of the buffers that the case rotates through."""
        first, second = self.buffers
        length = case.bytes // first.itemsize
        stride = -(-length // _ALIGNMENT) * _ALIGNMENT
        starts = range(0, len(first) - length + 1, stride)
        calls = [
            prepare(
                case.collective,
                first[start : start + length],
                second[start : start + length],
                case.in_place,
                self._group,
                self._sweep.reduction,
            )
            for start in starts[: self._sweep.iterations if self.rotate else 1]
        ]
        # Repeated in-place reductions make most values overflow or underflow, and CPUs are slow
        # on denormal numbers.
        for call in calls:
            call.send.fill_(1)
        return calls

    def warm_up(self, calls: list[Call]) -> None:
        # As in nccl-tests, one extra call always runs, because the first call opens connections.
        for call in islice(cycle(calls), self._sweep.warmup + 1):
            call.run()

    def time(self, calls: list[Call]) -> Timing:
        runs = [call.run for call in islice(cycle(calls), self._sweep.iterations)]
        barrier = partial(global_min, 0, self._device)
        return time_calls(runs, self._device, graph=self._sweep.cuda_graph, ready=barrier)
