"""TorchRec's quantized modules with random weights, and the float model to check them against."""

from collections.abc import Sequence
from typing import Any

import torch
import torchrec
from torch.nn.functional import embedding_bag
from torchrec import KeyedJaggedTensor
from torchrec.quant.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from rackbook.qebc.worker.traffic import feature_names
from rackbook.qebc.workload import BITS, Table

# Tables repeat this many normally distributed rows, each table from a different offset. Lookup
# time does not depend on the values, and the float model then needs almost no memory.
_DISTINCT_ROWS = 4_099
_SHIFT = 157


class Model:
    def __init__(self, tables: list[Table], weighted: bool, device: torch.device, seed: int):
        self.tables, self.weighted, self.device = tables, weighted, device
        self.keys = feature_names(tables)
        random, dim = torch.Generator().manual_seed(seed), max(table.dim for table in tables)
        self._floats = torch.randn(_DISTINCT_ROWS, dim, generator=random)

    def float_rows(self, index: int, ids: torch.Tensor) -> torch.Tensor:
        return self._floats[(ids + index * _SHIFT) % _DISTINCT_ROWS, : self.tables[index].dim]

    def quantized(self, dtype: str, *, pooled: bool = True) -> Any:
        """Build a QEBC with new tables. If `pooled` is false, build a QEC instead."""
        configs = [self._config(index, dtype, pooled) for index in range(len(self.tables))]
        # Sharding needs separate scale and bias entries in the state_dict.
        options = {"device": self.device, "quant_state_dict_split_scale_bias": True}
        if pooled:
            module = EmbeddingBagCollection(configs, self.weighted, **options)
        else:
            module = EmbeddingCollection(configs, **options)
        blocks = {dim: self._block(dim, dtype) for dim in {table.dim for table in self.tables}}
        for tbe in module._emb_modules:
            for (name, *_), views in zip(
                tbe.embedding_specs, tbe.split_embedding_weights(), strict=True
            ):
                index = int(name.removeprefix("table_"))
                for view, block in zip(views, blocks[self.tables[index].dim], strict=False):
                    _repeat(block.roll(-index * _SHIFT, 0).to(self.device), view)
        return module

    def float_output(self, request: KeyedJaggedTensor) -> torch.Tensor:
        """The output of the model before quantization."""
        bags = request.to(torch.device("cpu")).to_dict()
        rows = [self.float_rows(index, bags[key].values()) for index, key in enumerate(self.keys)]
        return self._pool(rows, bags)

    def pooled(self, output: Any, request: KeyedJaggedTensor) -> torch.Tensor:
        """Convert any variant's output to the layout of `float_output`, in feature order."""
        if isinstance(output, dict):
            rows = [output[key].values().cpu() for key in self.keys]
            return self._pool(rows, request.to(torch.device("cpu")).to_dict())
        by_key = output.to_dict()
        return torch.cat([by_key[key] for key in self.keys], dim=1).cpu()

    def _pool(self, rows: Sequence[torch.Tensor], bags: dict[str, Any]) -> torch.Tensor:
        columns = []
        for table, key, values in zip(self.tables, self.keys, rows, strict=True):
            bag, each = bags[key], torch.arange(len(values))
            sums = embedding_bag(
                each,
                values.contiguous(),
                bag.offsets()[:-1].long(),
                mode="sum",
                per_sample_weights=bag.weights_or_none(),
            )
            columns.append(sums / bag.lengths().clamp(min=1)[:, None] if table.mean else sums)
        return torch.cat(columns, dim=1)

    def _config(self, index: int, dtype: str, pooled: bool) -> Any:
        table = self.tables[index]
        fields = {
            "name": f"table_{index}",
            "num_embeddings": table.rows,
            "embedding_dim": table.dim,
            "feature_names": [self.keys[index]],
            "data_type": torchrec.DataType[dtype.upper()],
        }
        if not pooled:
            return torchrec.EmbeddingConfig(**fields)
        pooling = torchrec.PoolingType.MEAN if table.mean else torchrec.PoolingType.SUM
        return torchrec.EmbeddingBagConfig(**fields, pooling=pooling)

    def _block(self, dim: int, dtype: str) -> list[torch.Tensor]:
        """The distinct rows as TorchRec quantizes them: codes, and then scale and bias."""
        floats = self._floats[:, :dim].contiguous()
        if dtype == "fp16":
            return [floats.half().view(torch.uint8)]
        fused = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(floats, BITS[dtype])
        return [fused[:, :-4], fused[:, -4:]]


def _repeat(block: torch.Tensor, table: torch.Tensor) -> None:
    whole = len(table) - len(table) % len(block)
    table[:whole].unflatten(0, (whole // len(block), len(block))).copy_(block)
    table[whole:].copy_(block[: len(table) - whole])


def relative_error(values: torch.Tensor, truth: torch.Tensor) -> float:
    """The RMS of the difference, divided by the RMS of `truth`. NaN gives an infinite error."""
    if values.shape != truth.shape:
        return float("inf")
    error = (values - truth).norm() / truth.norm().clamp(min=1e-30)
    return float(error.nan_to_num(float("inf"), float("inf")))
