"""One rank's part in a sweep of collectives."""

from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rackbook.collectives.calls import Call, Group, agree_on_least, prepare
from rackbook.collectives.check import Checker
from rackbook.collectives.spec import Sweep
from rackbook.errors import UsageError
from rackbook.inputs.units import format_size
from rackbook.launch.rank import Rank, hardware
from rackbook.launch.rank.timing import Timing, time_calls

_LATENCY_BYTES = 1 << 20  # for the time left: a call costs as much as moving this many more
_GPU_SPARE_BYTES = 2 << 30  # for NCCL's own buffers and the check
_ALIGNMENT = 512


class Case(NamedTuple):
    collective: str
    bytes: int
    in_place: bool


def main(rank: Rank, **fields: Any) -> None:
    sweep = Sweep(**fields)
    if sweep.cuda_graph and rank.device.type != "cuda":
        raise UsageError("cuda_graph needs GPUs, and these ranks are on CPUs. Leave it out.")
    rank.join()
    group = form_group(rank, sweep.groups)
    cases = _choose_cases(rank, sweep, group)
    bench = Bench(sweep, group, rank.device, max((case.bytes for case in cases), default=0))
    checker = Checker(group, sweep.reduction, rank.seed, bench.buffers[0])
    total, done = sum(case.bytes + _LATENCY_BYTES for case in cases), 0
    for case in cases:
        doing = f"{case.collective} at {format_size(case.bytes)}"
        rank.progress(doing, done / total)
        calls = bench.calls(case)
        bench.warm_up(calls)
        rank.progress(doing)
        timing = bench.time(calls)
        wrong = checker.count_wrong(case.collective, calls[0])
        rank.record(**case._asdict(), **timing._asdict(), wrong=wrong, ranks=group.size)
        done += case.bytes + _LATENCY_BYTES
    agree_on_least(0, rank.device)  # nobody leaves while another still receives


def form_group(rank: Rank, groups: str) -> Group:
    """All ranks, those of this node, or those with this local index. All groups run at once."""
    world, per_node = list(range(rank.world_size)), rank.per_node
    if groups == "all":
        return Group(world, rank.index)
    nodes = [world[first : first + per_node] for first in world[::per_node]]
    partition = nodes if groups == "node" else [world[local::per_node] for local in range(per_node)]
    for members in partition:  # every rank takes part in making every group
        rank.progress("the forming of the groups")
        handle = dist.new_group(members)
        if rank.index in members:
            own = Group(members, members.index(rank.index), handle)
    return own


def _choose_cases(rank: Rank, sweep: Sweep, group: Group) -> list[Case]:
    """The cases that can run. Rank 0 records the others, with the reason."""
    if rank.device.type == "cuda":
        room = (torch.cuda.mem_get_info(rank.device)[0] - _GPU_SPARE_BYTES) // 2
    else:  # two buffers of ours, up to two of Gloo's, and something for everyone else
        room = hardware.free_memory() // rank.per_node // 5
    room = agree_on_least(room, rank.device)
    cases = []
    for collective in sweep.collectives:
        for size in sweep.sizes_of(collective, group.size):
            alone = collective == "sendrecv" and group.size == 1
            reason = "alone" if alone else "empty" if not size else "memory" if size > room else ""
            if not reason:
                cases += [Case(collective, size, p) for p in sweep.placements_of(collective)]
            elif rank.index == 0:
                rank.record(collective=collective, bytes=size, skipped=reason, ranks=group.size)
    return cases


class Bench:
    """Two buffers, made once, and timing on them."""

    def __init__(self, sweep: Sweep, group: Group, device: torch.device, most_bytes: int) -> None:
        self._sweep, self._group, self._device = sweep, group, device
        dtype = getattr(torch, sweep.dtype)
        self.buffers = [
            torch.ones(most_bytes // dtype.itemsize, dtype=dtype, device=device) for _ in range(2)
        ]
        # nccl-tests moves through its buffers, or small sizes would sit in the GPU's cache.
        self.rotate = device.type == "cuda"

    def calls(self, case: Case) -> list[Call]:
        """The case's call on each stretch of the buffers that it will use."""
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
        # Repeated in place, most values overflow or vanish, and a CPU is slow on denormals.
        for call in calls:
            call.send.fill_(1)
        return calls

    def warm_up(self, calls: list[Call]) -> None:
        # As in nccl-tests there is always one call, since the first one makes the connections.
        for call in islice(cycle(calls), self._sweep.warmup + 1):
            call.run()

    def time(self, calls: list[Call]) -> Timing:
        runs = [call.run for call in islice(cycle(calls), self._sweep.iterations)]
        barrier = partial(agree_on_least, 0, self._device)
        return time_calls(runs, self._device, graph=self._sweep.cuda_graph, ready=barrier)
