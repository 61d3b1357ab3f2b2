"""`accelerate`, compared with the stock module bit for bit."""

import copy
import ctypes
import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrec import KeyedJaggedTensor, PoolingType

from qebc.stock import (
    BITS,
    INTEGERS,
    OUTPUTS,
    ROWS,
    assert_same,
    bags,
    qebc,
    table,
    without_a_compiler,
    without_the_stock_code,
)
from rackbook.qebc import accelerate

pytestmark = pytest.mark.usefixtures("kernel")


@st.composite
def models(draw, poolings=(PoolingType.SUM, PoolingType.MEAN), narrowest=8):
    tables = []
    for index in range(draw(st.integers(1, 5))):
        kind = draw(st.sampled_from(list(BITS)))
        step = max(1, 8 // BITS[kind])
        dim = step * draw(st.integers(narrowest // step, 280 // step))
        features = draw(st.lists(st.sampled_from("abcd"), min_size=1, max_size=3, unique=True))
        pooling, rows = draw(st.sampled_from(poolings)), draw(st.integers(ROWS, 40))
        tables.append(table(features, dim, kind, pooling, rows, f"t{index}"))
    return qebc(
        *tables,
        weighted=draw(st.booleans()),
        output_dtype=draw(st.sampled_from(OUTPUTS)),
        row_alignment=draw(st.sampled_from([1, 8, 16, 128])),
        register_tbes=draw(st.booleans()),
    )


inputs = st.builds(
    bags,
    keys=st.sampled_from(["abcd", "abcdxy"]).flatmap(st.permutations),
    batch=st.sampled_from([1, 2, 7, 130]),
    most=st.sampled_from([0, 1, 4, 70]),
    ids=st.sampled_from(INTEGERS),
    lengths=st.sampled_from(INTEGERS),
)


@settings(max_examples=150)
@given(models(), inputs, inputs)
def test_the_kernel_gives_the_stock_modules_bits_for_any_model_and_input(module, first, second):
    fast = accelerate(module)
    assert (fast.engine, fast.reason) == ("rackbook", "")
    for features in (first, second):
        assert_same(without_the_stock_code(fast), module, features)


@given(models(narrowest=4) | models([PoolingType.MEAN], narrowest=4), inputs)
def test_without_a_compiler_the_output_is_still_the_same(module, features):
    fast = without_a_compiler(module)
    assert fast.engine == ("fbgemm" if len(module._emb_modules) == 1 else "stock")
    assert_same(fast, module, features)


@pytest.mark.parametrize("keys", ["ab", "xba"])
def test_without_a_compiler_fbgemm_is_called_directly(keys):
    module = qebc(weighted=True)
    assert_same(without_the_stock_code(without_a_compiler(module)), module, bags(keys))


@pytest.mark.parametrize("make", [accelerate, without_a_compiler])
@pytest.mark.parametrize("bad", [-1, -2, ROWS, 2**31, 2**61, -(2**63)])
def test_an_id_outside_its_table_does_what_it_does_to_the_stock_module(make, bad):
    module = qebc()
    ours, theirs = (
        KeyedJaggedTensor(["a", "b"], torch.tensor([1, bad, bad]), lengths=torch.tensor([2, 1]))
        for _ in range(2)
    )
    assert torch.equal(make(module)(ours).values(), module(theirs).values())
    assert torch.equal(ours.values(), theirs.values())


@pytest.mark.parametrize("kind", list(BITS))
@pytest.mark.parametrize("dim", [8, 12, 100])
def test_nothing_is_read_past_the_end_of_a_table(kind, dim):
    module = qebc(table("a", dim, kind), row_alignment=1)
    features = KeyedJaggedTensor(["a"], torch.tensor([0, ROWS - 1]), lengths=torch.tensor([2]))
    expected, tbe = module(features).values(), module._emb_modules[0]
    used = tbe.split_embedding_weights_with_scale_bias(0)[0][0].numel()
    memory = torch.frombuffer(mmap.mmap(-1, 3 * 4096), dtype=torch.uint8)
    tbe.weights_host = memory[8192 - used : 8192].copy_(tbe.weights_host[:used])
    fence = ctypes.c_void_p(memory.data_ptr() + 8192)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(4096), 0) == 0
    assert torch.equal(without_the_stock_code(accelerate(module))(features).values(), expected)


def outcome(module, **parts):
    given = {"keys": ["a", "b"], "values": torch.arange(6), "weights": torch.ones(6)}
    try:
        return module(KeyedJaggedTensor(**copy.deepcopy(given | parts))).values().tolist()
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("make", [accelerate, without_a_compiler])
@pytest.mark.parametrize(
    "parts",
    [
        {"keys": ["a", "c"]},
        {"keys": ["b", "a", "b"], "lengths": torch.tensor([1, 2, 3])},
        {"lengths": torch.tensor([1, 1, 1, 1])},
        {"lengths": torch.tensor([4, 4, 4, 4])},
        {"lengths": torch.tensor([5, -1, 1, 1])},
        {"lengths": torch.tensor([1, 2, 3])},
        {"lengths": torch.tensor([[1, 2], [3, 0]])},
        {"lengths": None, "offsets": torch.tensor([0, 1, 1, 4, 6])},
        {"lengths": torch.tensor([1, 2, 3]), "stride_per_key_per_rank": [[2], [1]]},
        {"lengths": torch.arange(0), "values": torch.arange(0), "weights": torch.ones(0)},
        {"values": torch.arange(12)[::2]},
        {"values": torch.arange(6.0)},
        {"weights": None},
        {"weights": torch.ones(6, dtype=torch.float64)},
        {"weights": torch.ones(5)},
    ],
    ids=str,
)
def test_an_odd_input_gets_the_stock_modules_answer_or_its_error(make, parts):
    module, parts = qebc(weighted=True), {"lengths": torch.tensor([1, 2, 3, 0])} | parts
    assert outcome(make(module), **parts) == outcome(module, **parts)
