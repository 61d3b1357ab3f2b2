"""The arithmetic of a training step: its FLOPs, its memory and the messages that it sends."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

PARALLELISMS = ("ddp", "fsdp", "hsdp")
DIMENSIONS = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
# The shapes of Llama 3.2 1B, and of Llama 3.1 8B and 70B.
MODELS = {
    "tiny": (2, 192, 4, 2, 512, 1024),
    "1B": (16, 2048, 32, 8, 8192, 128_256),
    "8B": (32, 4096, 32, 8, 14_336, 128_256),
    "70B": (80, 8192, 64, 8, 28_672, 128_256),
}

_FLOAT32_BYTES = 4  # of the master weights and the gradients
_STATE_BYTES = 16  # per parameter: the weight, its gradient and AdamW's two moments
_DDP_FIRST_BUCKET_BYTES, _DDP_BUCKET_BYTES = 1 << 20, 25 << 20


class Message(NamedTuple):
    phase: str  # the pass that can hide it (forward or backward), or serial if none can
    collective: str
    group: str  # all, node (the ranks of one node) or rail (the same local rank of each node)
    ranks: int  # in the group
    nodes: int
    bytes: int  # of the whole buffer, as in nccl-tests


@dataclass(frozen=True)
class Workload:
    """A Llama-style decoder, and the batch that each rank trains it on."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    sequence_length: int
    batch_size: int
    dtype: str
    checkpointing: bool
    compile: bool
    device: str
    ranks_per_node: int

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Workload":
        return cls(**{field.name: row[field.name] for field in fields(cls)})

    @property
    def item_bytes(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def tokens_per_rank(self) -> int:
        return self.batch_size * self.sequence_length

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def units(self) -> list[list[int]]:
        """The elements of each weight, in order of use, for the embedding, blocks and output."""
        norm, table = self.hidden, self.vocab * self.hidden
        square, kv, ffn = (self.hidden * width for width in (self.hidden, self.kv_width, self.ffn))
        block = [norm, square, kv, kv, square, norm, ffn, ffn, ffn]
        return [[table], *[block] * self.layers, [norm, table]]

    @property
    def parameters(self) -> int:
        return sum(map(sum, self.units))

    @property
    def flops_per_token(self) -> int:
        """torchtitan's convention: no recomputation, and nothing taken off for the causal mask."""
        multiplied = self.parameters - self.vocab * self.hidden
        return 6 * multiplied + 12 * self.layers * self.hidden * self.sequence_length

    def shards(self, parallelism: str, nodes: int) -> int:
        """The number of ranks that share one copy of the weights."""
        per_node = self.ranks_per_node
        return {"ddp": 1, "fsdp": nodes * per_node, "hsdp": per_node}[parallelism]

    @property
    def activation_bytes(self) -> int:
        """An estimate of what the forward pass keeps for the backward pass."""
        block = (11 * self.hidden + 4 * self.ffn) * self.item_bytes
        inputs = self.layers * self.hidden * _FLOAT32_BYTES
        blocks = inputs + block if self.checkpointing else self.layers * block
        return self.tokens_per_rank * (blocks + self.vocab * _FLOAT32_BYTES)

    def memory_bytes(self, parallelism: str, nodes: int) -> int:
        """An estimate of a rank's peak memory."""
        state = _STATE_BYTES * self.parameters // self.shards(parallelism, nodes)
        loss_gradients = 2 * self.tokens_per_rank * self.vocab * _FLOAT32_BYTES
        if parallelism == "ddp":  # its buckets while it rebuilds them, or autocast's weights
            copies = self.parameters * _FLOAT32_BYTES
        else:  # two gathered units, and the gradients of one
            copies = max(map(sum, self.units)) * (3 * self.item_bytes + _FLOAT32_BYTES)
        return state + copies + self.activation_bytes + loss_gradients

    def messages(self, parallelism: str, nodes: int) -> list[Message]:
        """Every collective that a rank takes part in during one step."""
        per_node = self.ranks_per_node
        groups = {"all": (nodes * per_node, nodes), "node": (per_node, 1), "rail": (nodes, nodes)}
        calls = self._ddp_calls() if parallelism == "ddp" else self._sharded_calls(parallelism)
        return [
            Message(phase, collective, group, *groups[group], size)
            for phase, collective, group, size in calls
            if groups[group][0] > 1
        ]

    def _ddp_calls(self) -> Iterator[tuple[str, str, str, int]]:
        """DDP fills a bucket as gradients become ready, and never splits a weight."""
        *weights, embedding = [weight for unit in self.units for weight in unit][::-1]
        size, limit = 0, _DDP_FIRST_BUCKET_BYTES
        for weight in weights:
            size += weight * _FLOAT32_BYTES
            if size >= limit:
                yield "backward", "all_reduce", "all", size
                size, limit = 0, _DDP_BUCKET_BYTES
        yield "serial", "all_reduce", "all", size + embedding * _FLOAT32_BYTES

    def _sharded_calls(self, parallelism: str) -> Iterator[tuple[str, str, str, int]]:
        group = "all" if parallelism == "fsdp" else "node"
        for index, elements in enumerate(map(sum, self.units)):
            # The first unit has no compute before its gather, or after its reduction. FSDP overlaps
            # by means of CUDA streams, so on CPUs every call blocks.
            on_gpu = self.device != "cpu"
            forward, backward = ("forward", "backward") if on_gpu else ("serial", "serial")
            gather, reduction = (forward, backward) if index else ("serial", "serial")
            gradients = elements * _FLOAT32_BYTES
            yield gather, "all_gather", group, elements * self.item_bytes
            if index <= self.layers:  # the output layer stays gathered for the backward pass
                yield backward, "all_gather", group, elements * self.item_bytes
            yield reduction, "reduce_scatter", group, gradients
            if parallelism == "hsdp":
                yield reduction, "all_reduce", "rail", gradients // self.ranks_per_node
