"""Each collective as a torch.distributed call on given buffers."""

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
    index: int  # this rank's index in `members`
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
    """Bind a collective to two buffers of the full size, so that running it only communicates."""
    root = group.members[0]
    options: dict[str, Any] = {"group": group.handle}
    op = getattr(dist.ReduceOp, "PRODUCT" if reduction == "prod" else reduction.upper())
    chunks = list(first.chunk(group.size)) if collective in CHUNKED else []
    # In place, a rank's chunk is a view of the full buffer.
    own = (chunks[group.index] if in_place else second[: len(chunks[0])]) if chunks else second
    at_root = chunks if group.index == 0 else None
    match collective:
        case "all_reduce":
            return Call(partial(dist.all_reduce, first, op, **options), first, first)
        case "reduce":
            return Call(partial(dist.reduce, first, root, op, **options), first, first)
        case "broadcast":
            return Call(partial(dist.broadcast, first, root, **options), first, first)
        case "all_gather":
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return Call(partial(gather, first, own, **options), own, first)
        case "reduce_scatter":
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return Call(partial(scatter, own, first, op, **options), first, own)
        case "gather":
            return Call(partial(dist.gather, own, at_root, root, **options), own, first)
        case "scatter":
            return Call(partial(dist.scatter, own, at_root, root, **options), first, own)
        case "alltoall":
            return Call(partial(dist.all_to_all_single, second, first, **options), first, second)
        case _:
            ring = [
                dist.P2POp(
                    dist.isend, first, group.members[(group.index + 1) % group.size], **options
                ),
                dist.P2POp(dist.irecv, second, group.members[group.index - 1], **options),
            ]
            return Call(partial(_exchange, ring), first, second)


def _exchange(ring: list[dist.P2POp]) -> None:
    for request in dist.batch_isend_irecv(ring):
        request.wait()


def global_min(value: int, device: torch.device) -> int:
    """Return the minimum of `value` over all ranks. This also acts as a barrier."""
    shared = torch.tensor([value], device=device)
    dist.all_reduce(shared, dist.ReduceOp.MIN)
    return int(shared.item())
