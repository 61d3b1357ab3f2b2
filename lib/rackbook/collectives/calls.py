"""Each collective as a torch.distributed call on given buffers. This runs on a rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rackbook.inputs.nccl_conventions import CHUNKED


@dataclass(frozen=True)
class Group:
    """The ranks that take part. The first is the root."""

    members: list[int]
    index: int  # this rank's place among them
    handle: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return len(self.members)


@dataclass(frozen=True)
class Call:
    run: Callable[[], object]
    send: Tensor
    receive: Tensor


def prepare(
    collective: str, first: Tensor, second: Tensor, in_place: bool, group: Group, reduction: str
) -> Call:
    """A call on two buffers of the whole size, with nothing left to do but communicate."""
    root = group.members[0]
    ours: dict[str, Any] = {"group": group.handle}
    op = getattr(dist.ReduceOp, "PRODUCT" if reduction == "prod" else reduction.upper())
    chunks = list(first.chunk(group.size)) if collective in CHUNKED else []
    # In place, a rank's chunk lies where it belongs in the whole buffer.
    own = (chunks[group.index] if in_place else second[: len(chunks[0])]) if chunks else second
    at_root = chunks if group.index == 0 else None
    match collective:
        case "all_reduce":
            return Call(partial(dist.all_reduce, first, op, **ours), first, first)
        case "reduce":
            return Call(partial(dist.reduce, first, root, op, **ours), first, first)
        case "broadcast":
            return Call(partial(dist.broadcast, first, root, **ours), first, first)
        case "all_gather":
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return Call(partial(gather, first, own, **ours), own, first)
        case "reduce_scatter":
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return Call(partial(scatter, own, first, op, **ours), first, own)
        case "gather":
            return Call(partial(dist.gather, own, at_root, root, **ours), own, first)
        case "scatter":
            return Call(partial(dist.scatter, own, at_root, root, **ours), first, own)
        case "alltoall":
            return Call(partial(dist.all_to_all_single, second, first, **ours), first, second)
        case _:
            ring = [
                dist.P2POp(
                    dist.isend, first, group.members[(group.index + 1) % group.size], **ours
                ),
                dist.P2POp(dist.irecv, second, group.members[group.index - 1], **ours),
            ]
            return Call(partial(_exchange, ring), first, second)


def _exchange(ring: list[dist.P2POp]) -> None:
    for request in dist.batch_isend_irecv(ring):
        request.wait()


def agree_on_least(value: int, device: torch.device) -> int:
    """The least of every rank's value. It also makes the ranks wait for each other."""
    shared = torch.tensor([value], device=device)
    dist.all_reduce(shared, dist.ReduceOp.MIN)
    return int(shared.item())
