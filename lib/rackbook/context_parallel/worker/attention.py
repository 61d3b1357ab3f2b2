"""Compiled flex_attention on a shard of the queries, and the unsharded reference."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from rackbook.context_parallel.planning.masks import Ints, Mask
from rackbook.errors import Error


def block_mask(mask: Mask, queries: Ints, device: torch.device) -> BlockMask:
    """Build the mask of these query tokens (whole blocks) over all keys in sequence order.

    Masks differ only in the values of their tensors, so one compiled kernel serves them all.
    """
    start, stop = mask.spans(queries)
    edges = np.arange(mask.blocks) * mask.block
    attended = mask.dense(queries[:: mask.block] // mask.block)
    full = attended & (start.reshape(-1, mask.block).max(axis=1)[:, None] <= edges)
    full &= edges + mask.block <= stop.reshape(-1, mask.block).min(axis=1)[:, None]

    def tensor(array: Ints) -> Tensor:
        return torch.tensor(array, dtype=torch.int32, device=device)

    listed = [
        tensor(array[None, None])
        for kind in (attended & ~full, full)
        for array in (kind.sum(axis=1), np.argsort(~kind, axis=1, kind="stable"))
    ]
    starts, stops = tensor(start), tensor(stop)

    def attends(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[query] <= key) & (key < stops[query])

    partial_count, partial_blocks, full_count, full_blocks = listed
    return BlockMask.from_kv_blocks(
        partial_count, partial_blocks, full_count, full_blocks, mask.block, attends
    )


@torch.compile(fullgraph=True, dynamic=False, backend="inductor")
def _flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> tuple[object, bool]:
    return flex_attention(query, key, value, block_mask=mask), torch.compiler.is_compiling()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    disabled = getattr(torch._dynamo.config, "disable", False)
    output, compiled = (None, False) if disabled else _flex(query, key, value, mask)
    if not compiled:
        raise Error(
            "flex_attention is not compiled, and in eager mode it computes every block, which "
            "hides the imbalance. Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE."
        )
    assert isinstance(output, Tensor)
    return output


def unsharded(mask: Mask, data: list[Tensor], heartbeat: Callable[[], None]) -> list[Tensor]:
    """Compute the reference output, and the gradients if `data` includes the output's gradient.

    This is plain attention in float32, one row of blocks at a time, independent of any plan.
    """
    backward, device = len(data) == 4, data[0].device
    results = [torch.zeros_like(data[0], dtype=torch.float32) for _ in range(4 if backward else 1)]
    for row in np.flatnonzero(mask.work).tolist():
        if row % 16 == 0:
            heartbeat()
        queries = np.arange(row * mask.block, min((row + 1) * mask.block, mask.tokens))
        keys = np.flatnonzero(mask.dense(np.array([row]))[0].repeat(mask.block))
        start, stop, here, there = (
            torch.tensor(array, device=device) for array in (*mask.spans(queries), queries, keys)
        )
        places = [here, there, there]
        query, key, value = (
            whole[:, :, at].float().requires_grad_(backward)
            for whole, at in zip(data, places, strict=False)
        )
        allowed = (start[:, None] <= there) & (there < stop[:, None])
        parts = [scaled_dot_product_attention(query, key, value, allowed)]
        if backward:
            parts += torch.autograd.grad(parts[0], (query, key, value), data[3][:, :, here].float())
        for result, at, part in zip(results, [here, *places], parts, strict=False):
            result.index_add_(2, at, part.detach())
    return results


def error(found: Tensor, expected: Tensor, block: int) -> float:
    """The relative error of the worst block. Misplaced random data gives about 1.4."""
    size, miss = (
        tensor.unflatten(2, (-1, block)).square().sum(dim=(0, 1, 3, 4)).sqrt()
        for tensor in (expected, found.float() - expected)
    )
    # The expected output of padding is zero, so the denominator needs a minimum.
    return float((miss / size.clamp(min=size.max() / 1000)).nan_to_num(nan=1e9).max())
