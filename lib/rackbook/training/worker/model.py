"""A Llama-style decoder, and its distribution over the ranks."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rackbook.training.workload import Workload


def _rotate(x: Tensor) -> Tensor:
    """Apply rotary position embeddings to a tensor of (batch, head, position, feature)."""
    length, width = x.shape[-2:]
    frequencies = 500_000.0 ** -(torch.arange(0, width, 2, device=x.device) / width)
    angles = torch.arange(length, device=x.device)[:, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    """Grouped-query attention and a SwiGLU network, each behind an RMSNorm."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.work = work
        self.attention_norm = nn.RMSNorm(work.hidden, eps=1e-5)
        self.query = nn.Linear(work.hidden, work.hidden, bias=False)
        self.key = nn.Linear(work.hidden, work.kv_width, bias=False)
        self.value = nn.Linear(work.hidden, work.kv_width, bias=False)
        self.output = nn.Linear(work.hidden, work.hidden, bias=False)
        self.ffn_norm = nn.RMSNorm(work.hidden, eps=1e-5)
        self.gate = nn.Linear(work.hidden, work.ffn, bias=False)
        self.up = nn.Linear(work.hidden, work.ffn, bias=False)
        self.down = nn.Linear(work.ffn, work.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.work.checkpointing:
            return cast(Tensor, checkpoint(self._transform, x, use_reentrant=False))
        return self._transform(x)

    def _transform(self, x: Tensor) -> Tensor:
        x = x + self.output(self._attend(self.attention_norm(x)))
        normed = self.ffn_norm(x)
        return cast(Tensor, x + self.down(functional.silu(self.gate(normed)) * self.up(normed)))

    def _attend(self, x: Tensor) -> Tensor:
        head_width = self.work.hidden // self.work.heads
        query, key, value = (
            project(x).unflatten(-1, (-1, head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        # Not every fused attention kernel accepts fewer key heads than query heads.
        repeats = self.work.heads // self.work.kv_heads
        key, value = (it.repeat_interleave(repeats, dim=1) for it in (_rotate(key), value))
        heads = functional.scaled_dot_product_attention(_rotate(query), key, value, is_causal=True)
        return heads.transpose(1, 2).flatten(2)


def decoder(work: Workload) -> nn.Sequential:
    """The model without storage, so that it can be sharded before it takes any memory."""
    with torch.device("meta"):
        blocks = [Block(work) for _ in range(work.layers)]
        output = nn.Linear(work.hidden, work.vocab, bias=False)
        head = nn.Sequential(nn.RMSNorm(work.hidden, eps=1e-5), output)
        model = nn.Sequential(nn.Embedding(work.vocab, work.hidden), *blocks, head)
    if work.compile:
        for block in blocks:
            block.compile()
    return model


def shard(model: nn.Sequential, work: Workload, mesh: DeviceMesh) -> None:
    """Apply FSDP2 as torchtitan does: one unit per block, with gradients reduced in float32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(getattr(torch, work.dtype), reduce_dtype=torch.float32)
    for unit in model:
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=unit is not model[-1])
    fully_shard(model, mesh=mesh, mp_policy=policy)


@torch.no_grad()
def initialize(model: nn.Module, device: torch.device, seed: int) -> None:
    """Give the rank's part of each weight its storage and a random value."""
    model.to_empty(device=device)
    generator = torch.Generator(device).manual_seed(seed)
    for weight in model.parameters():
        local = weight.to_local() if hasattr(weight, "to_local") else weight
        if weight.ndim == 1:
            local.fill_(1)
        else:
            local.normal_(std=0.02, generator=generator)
