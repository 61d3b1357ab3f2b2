"""Small stock modules and their inputs, to compare `accelerate` with."""

import copy
from unittest import mock

import torch
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.quant.embedding_modules import (
    EmbeddingBagCollection,
)

from rackbook.qebc import accelerate, accelerated

BITS = {DataType.INT8: 8, DataType.INT4: 4, DataType.INT2: 2, DataType.FP16: 16, DataType.FP32: 32}
OUTPUTS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int32, torch.int64]
ROWS = 11


def table(features="a", dim=16, kind=DataType.INT8, pooling=PoolingType.SUM, rows=ROWS, name=None):
    names = {"name": name or f"table_{features}", "feature_names": list(features)}
    return EmbeddingBagConfig(rows, dim, data_type=kind, pooling=pooling, **names)


def quantized(config):
    rows, dim, bits = config.num_embeddings, config.embedding_dim, BITS[config.data_type]
    if bits > 8:
        values = torch.randn(rows, dim)
        return (values.half() if bits == 16 else values).view(torch.uint8), None
    codes = torch.randint(256, (rows, dim * bits // 8), dtype=torch.uint8)
    return codes, torch.randn(rows, 2).half().view(torch.uint8)  # and each row's scale and bias


def qebc(*tables, weighted=False, kind=EmbeddingBagCollection, **options):
    tables = list(tables or [table("a"), table("b", 128)])
    options["table_name_to_quantized_weights"] = {each.name: quantized(each) for each in tables}
    return kind(tables, weighted, torch.device("cpu"), **options)


def bags(keys="ab", batch=3, most=5, rows=ROWS, ids=torch.int64, lengths=torch.int32):
    sizes = torch.randint(most + 1, (len(keys) * batch,), dtype=lengths)
    values = torch.randint(rows, (int(sizes.sum()),), dtype=ids)
    return KeyedJaggedTensor(list(keys), values, torch.randn(len(values)), sizes)


def assert_same(fast, module, features):
    ours, theirs = fast(copy.deepcopy(features)), module(copy.deepcopy(features))
    assert (ours.keys(), ours.length_per_key()) == (theirs.keys(), theirs.length_per_key())
    # The bits are those of FBGEMM's AVX2 code. With AVX-512 a tie in bf16 may round the other way.
    ties = torch.backends.cpu.get_cpu_capability() == "AVX512" and ours.values().dtype == OUTPUTS[2]
    torch.testing.assert_close(ours.values(), theirs.values(), rtol=2**-7 * ties, atol=0)


def without_the_stock_code(fast):
    """A test of the kernel must not pass because every call was handed on."""

    def call(features):
        with mock.patch.object(EmbeddingBagCollection, "forward", side_effect=AssertionError):
            return fast(features)

    return call


def without_a_compiler(module):
    with mock.patch.object(accelerated, "_compiled", side_effect=NotImplementedError("no cc")):
        return accelerate(module)
