"""Sharding, gathering, checking and timing. All processes make the same calls."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from rackbook.context_parallel.planning.masks import Ints
from rackbook.context_parallel.planning.plans import Plan
from rackbook.context_parallel.worker import attention
from rackbook.launch.rank import Rank
from rackbook.launch.rank.timing import LAUNCH_BOUND, time_calls

_GPU_CALLS = 10  # back to back in one timing, so that the host runs ahead of the device
_QUERY, _KEY, _VALUE, _GRADIENT = range(4)

Step = Callable[[], list[Tensor]]


class Benchmark:
    """Random data, sharded by one plan after another. Every sequence of the batch is the same."""

    def __init__(
        self, rank: Rank, plan: Plan, batch_size: int, heads: int, head_dim: int, dtype: str
    ) -> None:
        self._rank, self._batch_size, self._mask = rank, batch_size, plan.mask
        self._shards = plan.ranks // rank.world_size
        self.backward = rank.device.type == "cuda"
        if rank.device.type == "cpu":
            # Threads get equal numbers of rows, which is equal work only for whole heads.
            torch.set_num_threads(math.gcd(torch.get_num_threads(), batch_size * heads))
        # With `rand`, all output rows are similar, so a wrong order would pass the check.
        torch.manual_seed(rank.seed)
        size = (4, 1, heads, plan.mask.blocks * plan.mask.block, head_dim)
        self._data = torch.randn(size, dtype=getattr(torch, dtype), device=rank.device)
        dist.broadcast(self._data, 0)

    def compile(self, plan: Plan, is_leader: bool) -> int:
        """Compile in one process per machine, and load in the others. Return the cache misses."""
        step = next(self._steps(plan, *self._gather(plan)[1:]))
        for turn in (True, False):
            self._rank.progress("the compilation of flex_attention")
            if turn == is_leader:
                step()
            dist.barrier()
        return int(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"])

    def check(self, plans: dict[str, Plan]) -> dict[str, float]:
        """On rank 0, return each plan's error compared with unsharded attention. Also warms up."""
        heartbeat = partial(self._rank.progress, "the check of the results")
        data = list(self._data if self.backward else self._data[:_GRADIENT])
        expected = [] if self._rank.index else attention.unsharded(self._mask, data, heartbeat)
        errors = {}
        for name, plan in plans.items():
            found = self._results(plan, heartbeat)
            if expected:
                pairs = zip(found, expected, strict=True)
                errors[name] = max(attention.error(*pair, self._mask.block) for pair in pairs)
        return errors

    def time(self, plan: Plan, own_turn: int, turns: int) -> Iterator[dict[str, Any]]:
        """One sample for each shard of this process."""
        gather_us, key, value = self._gather(plan)
        steps = self._steps(plan, key, value)
        for shard, step in enumerate(steps, start=self._rank.index * self._shards):
            for turn in range(turns):
                dist.barrier()
                if turn == own_turn:
                    timing = _time(step, key.device)
            dist.barrier()  # do not disturb the processes that are still being timed
            yield {"share": shard, **timing, "gather_us": gather_us}

    def _own_tokens(self, plan: Plan) -> Ints:
        own: Ints = plan.permutation.reshape(self._rank.world_size, -1)[self._rank.index]
        return own

    def _batch_of(self, which: int, tokens: Ints) -> Tensor:
        places = torch.tensor(tokens, device=self._rank.device)
        return self._data[which].index_select(2, places).repeat(self._batch_size, 1, 1, 1)

    def _gather(self, plan: Plan) -> tuple[float, Tensor, Tensor]:
        """Gather all keys and values. Return the time in µs, the keys and the values."""
        key_us, key = self._in_order(self._batch_of(_KEY, self._own_tokens(plan)), plan)
        value_us, value = self._in_order(self._batch_of(_VALUE, self._own_tokens(plan)), plan)
        return key_us + value_us, key, value

    def _in_order(self, own: Tensor, plan: Plan) -> tuple[float, Tensor]:
        """Gather the tokens of all processes in sequence order. Only the all-gather is timed."""
        world = self._rank.world_size
        gathered = own.new_zeros((world * len(own), *own.shape[1:]))
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        timing = time_calls([partial(gather, gathered, own)], own.device, ready=dist.barrier)
        gathered = gathered.unflatten(0, (world, -1)).movedim(0, 2).flatten(2, 3)
        inverse = torch.tensor(plan.inverse, device=own.device)
        return timing.time_us, gathered.index_select(2, inverse)

    def _steps(self, plan: Plan, key: Tensor, value: Tensor) -> Iterator[Step]:
        """For each shard of this process, the call to time."""
        for tokens in self._own_tokens(plan).reshape(self._shards, -1):
            inputs = self._batch_of(_QUERY, tokens), key, value
            for tensor in inputs:
                tensor.requires_grad_(self.backward)
            gradient = self._batch_of(_GRADIENT, tokens) if self.backward else None
            yield partial(
                _step, inputs, attention.block_mask(self._mask, tokens, key.device), gradient
            )

    def _results(self, plan: Plan, heartbeat: Callable[[], None]) -> list[Tensor]:
        """The output and any gradients of the batch's last sequence, from all processes."""
        by_query, by_key = [], torch.zeros(())
        for step in self._steps(plan, *self._gather(plan)[1:]):
            heartbeat()
            results = [result.detach()[-1:].float() for result in step()]
            by_query.append(torch.cat(results[:2]))
            if self.backward:  # every shard adds to the gradients of all keys and values
                by_key = by_key + torch.cat(results[2:])
        found = list(self._in_order(torch.cat(by_query, dim=2), plan)[1].split(1))
        if self.backward:
            dist.all_reduce(by_key)
            found += by_key.split(1)
        return found


def _time(step: Step, device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        time_us, host_us = time_calls([step] * _GPU_CALLS, device)
        return {"time_us": time_us, "launch_bound": host_us >= LAUNCH_BOUND * time_us}
    wall_us, thread_us = time_calls([step], device)
    # With one thread, its CPU time is used, which excludes the time taken by other programs.
    return {
        "time_us": thread_us if torch.get_num_threads() == 1 else wall_us,
        "launch_bound": False,
    }


def _step(
    inputs: tuple[Tensor, Tensor, Tensor], mask: BlockMask, gradient: Tensor | None
) -> list[Tensor]:
    output = attention.attend(*inputs, mask)
    if gradient is None:
        return [output]
    return [output, *torch.autograd.grad(output, inputs, gradient)]
