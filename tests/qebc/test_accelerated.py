"""`accelerate`, held to the stock module bit for bit."""

import copy
import ctypes
import mmap
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.fx import symbolic_trace
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.quant.embedding_modules import (
    EmbeddingBagCollection,
    FeatureProcessedEmbeddingBagCollection,
)

from rackbook.qebc import accelerate, accelerated
from support import need

BITS = {DataType.INT8: 8, DataType.INT4: 4, DataType.INT2: 2, DataType.FP16: 16, DataType.FP32: 32}
OUTPUTS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int32, torch.int64]
ROWS = 11


@pytest.fixture(autouse=True)
def _kernel():
    capable = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    need(capable and shutil.which("cc"), "lookup.c needs AVX2 and a C compiler")
    torch.manual_seed(0)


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
    torch.testing.assert_close(ours.values(), theirs.values(), rtol=0, atol=0)


def without_the_stock_code(fast):
    """A test of the kernel must not pass because every call was handed on."""

    def call(features):
        with mock.patch.object(EmbeddingBagCollection, "forward", side_effect=AssertionError):
            return fast(features)

    return call


def without_a_compiler(module):
    with mock.patch.object(accelerated, "_compiled", side_effect=NotImplementedError("no cc")):
        return accelerate(module)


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


def test_a_large_batch_on_several_threads_has_the_same_bits():
    module, before = qebc(table("abc", 256), table("d", 64)), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_same(without_the_stock_code(accelerate(module)), module, bags("dcba", 1500, 9))
    finally:
        torch.set_num_threads(before)


def test_several_threads_may_call_at_once_with_keys_in_their_own_orders():
    module = qebc()
    requests = [bags(keys, batch) for keys in ("ab", "ba", "xab") for batch in (1, 40, 300)] * 30
    expected = [module(features).values() for features in requests]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(accelerate(module), requests))
    assert all(torch.equal(a.values(), e) for a, e in zip(answers, expected, strict=True))


@pytest.mark.parametrize("make", [accelerate, without_a_compiler])
@pytest.mark.parametrize("how", ["load ours", "load theirs", "replace", "share"])
def test_weights_that_are_loaded_again_serve_both_modules_at_once(make, how):
    module, newer, features = qebc(), qebc(), bags()
    fast = make(module)
    assert list(fast.state_dict()) == list(module.state_dict())
    assert not torch.equal(fast(features).values(), newer(features).values())
    if how == "replace":
        module._emb_modules[0].weights_host = newer._emb_modules[0].weights_host
    else:
        if how == "share":
            module.share_memory()
        (fast if how == "load ours" else module).load_state_dict(newer.state_dict())
    assert_same(fast, newer, features)
    assert_same(module, newer, features)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_reads_its_own_tables(duplicate):
    module, features = qebc(), bags()
    twin, expected = duplicate(accelerate(module)), module(features).values()
    module._emb_modules[0].weights_host.zero_()
    assert torch.equal(without_the_stock_code(twin)(features).values(), expected)


def test_tables_that_are_pruned_later_go_to_the_stock_code():
    module = qebc(table("a"))
    fast = accelerate(module)
    module._emb_modules[0].set_index_remappings([torch.arange(ROWS).flip(0).int()])
    assert_same(fast, module, bags("a", ids=torch.int32))
    assert (fast.engine, "pruned" in fast.reason) == ("stock", True)


def test_keys_are_found_by_name_even_where_the_module_caches_their_order():
    torch.manual_seed(1)
    fast = accelerate(qebc(cache_features_order=True))
    torch.manual_seed(1)
    module = qebc()
    for keys, rows in [("ab", ROWS), ("ba", 99), ("ab", 99)]:
        assert_same(fast, module, bags(keys, rows=rows))


def test_a_feature_processor_still_runs():
    processor = PositionWeightedModuleCollection({"a": 9, "b": 9})
    for weights in processor.parameters():
        torch.nn.init.normal_(weights)
    kind = FeatureProcessedEmbeddingBagCollection
    module = qebc(weighted=True, kind=kind, feature_processor=processor)
    with torch.inference_mode():
        assert_same(without_the_stock_code(accelerate(module)), module, bags())


class Server(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, ids, lengths):
        return self.sparse(KeyedJaggedTensor(["a", "b"], ids, lengths=lengths)).values()


@pytest.mark.filterwarnings("ignore")
def test_a_tracer_sees_the_stock_code_and_not_one_calls_output():
    module, lengths = qebc(register_tbes=True), torch.tensor([1, 1])
    graph = symbolic_trace(Server(accelerate(module)), ["IntNBitTableBatchedEmbeddingBagsCodegen"])
    traced = torch.jit.trace(Server(accelerate(module)), (torch.tensor([1, 2]), lengths))
    for server in (graph, traced):
        ids = torch.tensor([3, 4])
        assert torch.equal(server(ids, lengths), Server(module)(ids, lengths))


def test_another_kind_of_module_comes_back_as_it_is_with_a_warning():
    module = torch.nn.EmbeddingBag(3, 8)
    with pytest.warns(UserWarning, match="EmbeddingBag is not TorchRec's quantized EBC"):
        assert accelerate(module) is module


def test_the_tables_move_onto_huge_pages_where_linux_has_them_and_are_not_copied():
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        pytest.skip("transparent huge pages are off")
    module = EmbeddingBagCollection([table("a", 128, rows=400_000)], False, torch.device("cpu"))
    address = module.state_dict()["embedding_bags.table_a.weight"].data_ptr()
    fast = accelerate(module)
    assert fast.state_dict()["embedding_bags.table_a.weight"].data_ptr() == address
    if not fast.huge_pages:
        pytest.skip("Linux had no huge pages to give")
    assert 0 < fast.huge_pages <= 1
    assert accelerate(qebc()).huge_pages == 0


def test_the_file_works_by_itself_without_rackbook_pandas_or_its_kernel(tmp_path):
    shutil.copy(accelerated.__file__, tmp_path)
    torch.save((qebc(), bags()), tmp_path / "saved.pt")
    server = """
import sys
sys.modules.update(rackbook=None, pandas=None)
import torch
from accelerated import accelerate
module, features = torch.load("saved.pt", weights_only=False)
fast = accelerate(module)
print(fast.engine, torch.equal(fast(features).values(), module(features).values()), fast.reason)
"""
    done = subprocess.run([sys.executable, "-c", server], capture_output=True, text=True)
    assert done.stdout.startswith("fbgemm True lookup.c could not be built"), done.stderr
