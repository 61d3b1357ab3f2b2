"""Training steps, with and without their collectives."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from rackbook.errors import Error
from rackbook.launch.rank import Rank
from rackbook.training.worker.model import decoder, initialize, shard
from rackbook.training.workload import Workload


def _gather_locally(output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
    """Fill the buffer with real weights, because a GPU's speed depends on the values."""
    output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.clone())


def _scatter_locally(output: Tensor, input: Tensor, **_: Any) -> None:
    output.copy_(input[: output.numel()])


# What FSDP calls in torch.distributed, by its names in older and newer versions.
_LOCAL_CALLS: dict[str, Any] = {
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
        self.shards = 1 if mesh is None else mesh.shape[-1]
        self.units = decoder(work)
        self.model: Any = self.units
        if mesh is None:
            initialize(self.units, self.device, rank.seed)
            self.model = DistributedDataParallel(self.units, gradient_as_bucket_view=True)
        else:
            shard(self.units, work, mesh)
            initialize(self.units, self.device, rank.seed + rank.index % self.shards)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        generator = torch.Generator().manual_seed(rank.seed + rank.index)
        shape = (work.batch_size, work.sequence_length + 1)
        self.tokens = torch.randint(work.vocab, shape, generator=generator).to(self.device)

    def forward(self) -> None:
        # FSDP casts the weights itself, as it gathers them.
        casts = self.work.dtype == "bfloat16" and not self.is_sharded
        with torch.autocast(self.device.type, torch.bfloat16, enabled=casts):
            logits = self.model(self.tokens[:, :-1])
        self.loss = cross_entropy(logits.flatten(0, 1).float(), self.tokens[:, 1:].flatten())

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
        if not self.is_sharded:
            with self.model.no_sync():
                yield
            return
        used = set()

        def replacement(name: str, *arguments: Any, **options: Any) -> None:
            used.add(_LOCAL_CALLS[name])
            _LOCAL_CALLS[name](*arguments, **options)

        calls: dict[str, Any] = {name: partial(replacement, name) for name in _LOCAL_CALLS}
        with patch.multiple(dist, create=True, **calls):
            yield
        if self.shards > 1 and not (_gather_locally in used and _scatter_locally in used):
            raise Error(
                f"rackbook cannot remove the collectives of FSDP in torch {torch.__version__}, so "
                "it cannot time the compute. Use `-p parallelism=ddp`, or torch 2.6 to 2.13."
            )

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
