"""`accelerate` in a server: threads, forks, new weights, copies and tracers."""

import copy
import gc
import mmap
import multiprocessing
import pickle
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torchrec import KeyedJaggedTensor
from torchrec.fx import symbolic_trace
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.quant.embedding_modules import (
    EmbeddingBagCollection,
    FeatureProcessedEmbeddingBagCollection,
)

from qebc.stock import (
    ROWS,
    assert_same,
    bags,
    qebc,
    table,
    without_a_compiler,
    without_the_stock_code,
)
from rackbook.qebc import accelerate, accelerated

pytestmark = pytest.mark.usefixtures("kernel")


def test_a_large_batch_on_several_threads_has_the_same_bits():
    module, before = qebc(table("abc", 256), table("d", 64)), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_same(without_the_stock_code(accelerate(module)), module, bags("dcba", 1500, 9))
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("imported", ["before the fork", "after the fork"])
def test_a_forked_server_does_not_wait_for_its_parents_threads(imported):
    def serve():
        if imported == "before the fork":
            return fast(features)
        return runpy.run_path(accelerated.__file__)["accelerate"](module)(features)

    module, features, before = qebc(), bags(batch=200, most=90), torch.get_num_threads()
    fast = accelerate(module)
    torch.set_num_threads(2)
    fast(features)
    child = multiprocessing.get_context("fork").Process(target=serve)
    child.start()
    torch.set_num_threads(before)
    child.join(60)
    child.kill()
    assert child.exitcode == 0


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


def test_a_hook_on_the_tables_still_runs():
    module = qebc(register_tbes=True)
    fast = accelerate(module)
    module.tbes[0].register_forward_hook(lambda _, __, output: 2 * output)
    assert_same(fast, module, bags())


def test_a_hook_on_loading_outlives_the_module_that_was_replaced():
    module, loads = qebc(), []
    module.register_load_state_dict_pre_hook(lambda *_: loads.append(1))
    module = accelerate(module)
    gc.collect()
    module.load_state_dict(qebc().state_dict())
    assert loads == [1]


def test_the_kernel_is_never_given_another_devices_addresses():
    fast = accelerate(qebc(register_tbes=True).to("meta"))
    assert (fast.engine, "device" in fast.reason) == ("stock", True)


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
    record = make_fx(Server(accelerate(module)), _error_on_data_dependent_ops=False)
    for server in (graph, traced, record(torch.tensor([1, 2]), lengths)):
        ids = torch.tensor([3, 4])
        assert torch.equal(server(ids, lengths), Server(module)(ids, lengths))


@pytest.mark.filterwarnings("ignore")
def test_tensors_with_no_memory_behind_them_go_to_the_stock_code():
    fast, features = accelerate(qebc()), bags().sync()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fast(features).values().shape == (3, 144)
    with pytest.raises(RuntimeError, match="storage"):
        torch.func.functionalize(Server(fast))(torch.tensor([1, 2]), torch.tensor([1, 1]))


def test_another_kind_of_module_comes_back_as_it_is_with_a_warning():
    module = torch.nn.EmbeddingBag(3, 8)
    with pytest.warns(UserWarning, match="EmbeddingBag "):
        assert accelerate(module) is module


def small_pages(size):
    """Memory that is in use, and that is not on huge pages even if they are the default."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    memory.write(bytes(size))
    return memory


def skip_unless_linux_gives_huge_pages(size):
    """Ask Linux directly, so that a fault in `accelerate` cannot cause a skip."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        pytest.skip("transparent huge pages are off")
    with small_pages(size) as control:
        try:
            control.madvise(mmap.MADV_HUGEPAGE)
            control.madvise(25)  # MADV_COLLAPSE fails unless the whole range is moved
        except OSError as error:
            pytest.skip(f"Linux gives no huge pages: {error}")


def test_the_tables_move_to_huge_pages_in_place():
    module = EmbeddingBagCollection([table("a", 128, rows=400_000)], False, torch.device("cpu"))
    tbe = module._emb_modules[0]
    size = tbe.weights_host.numel()
    tbe.weights_host = torch.frombuffer(small_pages(size), dtype=torch.uint8)
    address = tbe.weights_host.data_ptr()
    skip_unless_linux_gives_huge_pages(size)
    fast = accelerate(module)
    assert fast._emb_modules[0].weights_host.data_ptr() == address
    assert 0.5 < fast.huge_pages <= 1


def test_small_tables_are_not_copied_and_not_reported_on_huge_pages():
    module, key = qebc(), "embedding_bags.table_a.weight"
    address = module.state_dict()[key].data_ptr()
    fast = accelerate(module)
    assert (fast.state_dict()[key].data_ptr(), fast.huge_pages) == (address, 0)


@pytest.mark.slow
def test_the_file_works_by_itself_without_rackbook_pandas_or_its_kernel(tmp_path):
    shutil.copy(accelerated.__file__, tmp_path)
    torch.save((qebc(), bags()), tmp_path / "saved.pt")
    server = """
import gc, os, sys
gc.disable()
sys.modules.update(rackbook=None, pandas=None)
import torch
from accelerated import accelerate
module, features = torch.load("saved.pt", weights_only=False)
fast = accelerate(module)
print(fast.engine, torch.equal(fast(features).values(), module(features).values()), fast.reason)
sys.stdout.flush()
os._exit(0)
"""
    done = subprocess.run([sys.executable, "-c", server], capture_output=True, text=True)
    assert done.stdout.startswith("fbgemm True lookup.c"), done.stderr
