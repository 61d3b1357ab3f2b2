"""Training steps, with and without their collectives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from rackbook.launch.rank import Rank
from rackbook.training.worker.model import decoder, initialize, shard
from rackbook.training.workload import Workload


def _gather_locally(output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
    """Fill the buffer with real weights, because a GPU's speed depends on the values."""
    output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.clone())


def _scatter_locally(output: Tensor, input: Tensor, **_: Any) -> None:
    output.copy_(input[: output.numel()])


# What FSDP calls in torch.distributed, by its names in older and newer versions.
_LOCAL_CALLS = {
    "all_gather_into_tensor": _gather_locally,
    "all_gather_single": _gather_locally,
    "reduce_scatter_tensor": _scatter_locally,
    "reduce_scatter_single": _scatter_locally,
    "all_reduce": lambda *_, **__: None,
}


class Trainer:
    """A rank's part of the model, its optimizer and its batch. Without a mesh, it uses DDP."""

    def __init__(self, rank: Rank, work: Workload, mesh: DeviceMesh | None) -> None:
        self.work, self.device, self.is_sharded = work, rank.device, mesh is not None
        self.units = decoder(work)
        self.model: Any = self.units
        if mesh is None:
            initialize(self.units, self.device, rank.seed)
            self.model = DistributedDataParallel(self.units, gradient_as_bucket_view=True)
        else:
            shard(self.units, work, mesh)
            initialize(self.units, self.device, rank.seed + rank.index % mesh.shape[-1])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        generator = torch.Generator().manual_seed(rank.seed + rank.index)
        shape = (work.batch_size, work.sequence_length + 1)
        self.tokens = torch.randint(work.vocab, shape, generator=generator).to(self.device)

    def loss_of(self, tokens: Tensor) -> Tensor:
        # FSDP casts the weights itself, as it gathers them.
        casts = self.work.dtype == "bfloat16" and not self.is_sharded
        with torch.autocast(self.device.type, torch.bfloat16, enabled=casts):
            logits = self.model(tokens[:, :-1])
        return cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

    def forward(self) -> None:
        self.loss = self.loss_of(self.tokens)

    def backward(self) -> None:
        self.loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        # DDP's gradients stay in its buckets, or a step without collectives would need more memory.
        self.optimizer.zero_grad(set_to_none=self.is_sharded)

    def step(self) -> None:
        self.forward()
        self.backward()
        self.update()

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """Steps in this block do the same local work, but send nothing. The ranks then diverge."""
        with ExitStack() as stack:
            if self.is_sharded:
                stack.enter_context(patch.multiple(dist, create=True, **_LOCAL_CALLS))
            else:
                stack.enter_context(self.model.no_sync())
            yield

    @torch.no_grad()
    def checksum(self) -> int:
        """A sum over the bits of all weights, as this rank would use them in the next step."""
        total = 0
        unit: Any
        for unit in self.units:
            if self.is_sharded:
                unit.unshard()
            for weight in unit.parameters():
                total += int(weight.flatten().view(torch.int32).sum(dtype=torch.int32))
            if self.is_sharded:
                unit.reshard()
        return total
