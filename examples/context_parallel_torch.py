"""A rackbook plan in PyTorch's own context parallelism.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel_torch.py

The names with an underscore are private to PyTorch and may change. This is tested with torch 2.13.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental._attention import (
    _context_parallel_shard,
    _ContextParallel,
    context_parallel_unshard,
)
from torch.distributed.tensor.experimental._context_parallel._load_balancer import _LoadBalancer
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from rackbook.context_parallel import plan


class PlanBalancer(_LoadBalancer):
    """Pass this to any torch function that takes a load balancer."""

    def __init__(self, chosen, device):
        self.order = torch.tensor(chosen.permutation, device=device)[None]
        self.restore = torch.tensor(chosen.inverse, device=device)[None]

    def _generate_indices(self, restore=False):
        return self.restore if restore else self.order


class Attention(torch.nn.Module):
    def forward(self, query, key, value, block_mask):
        return flex_attention(query, key, value, block_mask=block_mask)  # compile it, for speed


device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

# The same lengths give the same plan, so each rank computes it without communication.
documents = [1400, 90, 430]
chosen = plan(documents, mesh.size())
balancer = PlanBalancer(chosen, device)

tokens = sum(documents) + chosen.padding
document = torch.repeat_interleave(torch.tensor([*documents, chosen.padding], device=device))


def attends(batch, head, query, key):
    return (document[query] == document[key]) & (key <= query) & (query < sum(documents))


torch.manual_seed(0)
inputs = list(torch.randn(3, 1, 2, tokens, 64).to(device))
inputs.append(create_block_mask(attends, 1, 1, tokens, tokens, device))

*shards, mask = _context_parallel_shard(mesh, inputs, [2, 2, 2, 2], balancer)
style = _ContextParallel(seq_dim=2, attention_type=_ContextParallel.AttentionType.FLEX)
share = parallelize_module(Attention(), mesh, style)(*shards, mask)
(output,) = context_parallel_unshard(mesh, [share], [2], balancer)

torch.testing.assert_close(output, Attention()(*inputs), atol=1e-4, rtol=1e-4)
work, rank = int(mask.to_dense().sum()), dist.get_rank()
print(f"rank {rank}: {work} blocks ({chosen.work[rank]} planned)\n", end="")
dist.destroy_process_group()
