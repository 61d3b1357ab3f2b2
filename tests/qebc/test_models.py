"""The rank's side, on the real TorchRec: models, traffic, variants and the bench."""

import gc
import json
import os
import sys
import threading
from importlib import import_module
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor
from torchrec.inference.modules import quantize_embeddings

from rackbook.errors import UsageError
from rackbook.launch.rank import Rank
from rackbook.launch.rank.protocol import Task
from rackbook.qebc import Lookups
from rackbook.qebc.worker import memory, timing, variants
from rackbook.qebc.worker.main import main
from rackbook.qebc.worker.models import Model, relative_error
from rackbook.qebc.worker.replicas import Replicas
from rackbook.qebc.worker.traffic import Shape, Traffic
from rackbook.qebc.workload import BITS, VARIANTS, Load, Table, model_bytes
from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
CPU = torch.device("cpu")
SMALL = {"tables": "uniform", "table_count": 2, "max_rows": 9_000}


def traffic(**parameters):
    return Traffic(Lookups(**SMALL | parameters).workload(), CPU, [0])


def test_the_model_is_what_torchrec_makes_of_the_float_one():
    tables = [Table("a", 9_000, 128), Table("b", 9_000, 32, mean=True)]
    model, request = Model(tables, False, CPU, 0), traffic(ragged=True).request(Shape(50, (3, 3)))
    floats = EmbeddingBagCollection([model._config(index, "fp32", True) for index in (0, 1)])
    for index, weight in enumerate(floats.state_dict().values()):
        weight.copy_(model.float_rows(index, torch.arange(9_000)))
    torch.testing.assert_close(model.float_output(request), floats(request).values())
    theirs = quantize_embeddings(torch.nn.Sequential(floats), torch.qint8, inplace=False)
    assert torch.equal(model.quantized("int8")(request).values(), theirs(request).values())


@pytest.mark.parametrize("dtype", BITS)
def test_a_models_size_is_known_before_it_is_built(dtype):
    tables = [Table("a", 4_096, 128), Table("b", 64, 24)]
    built = Model(tables, False, CPU, 0).quantized(dtype)._emb_modules[0].weights_host
    assert model_bytes(tables, dtype) == built.numel()


def test_no_request_is_repeated_and_ids_cover_their_table():
    source, shape = traffic(ragged=True, weighted=True), Shape(2_000, (5, 1))
    first, second = source.request(shape), source.request(shape)
    assert first.values()[:9].tolist() != second.values()[:9].tolist()
    bags = first["feature_0"]
    assert (bags.lengths().min(), bags.lengths().max()) == (0, 10)
    assert float(bags.lengths().float().mean()) == pytest.approx(5, rel=0.05)
    assert 0 <= bags.values().min() < 9 and 8_990 < bags.values().max() < 9_000
    assert first.weights().std() > 0.2


@pytest.mark.parametrize("exponent", [0.5, 1, 1.5])
def test_zipf_ids_follow_their_power_law_and_the_popular_rows_are_not_neighbours(exponent):
    ids = traffic(ids="zipf", zipf_exponent=exponent).request(Shape(10_000, (99, 1)))["feature_0"]
    counts, rows = np.bincount(ids.values()), np.argsort(-np.bincount(ids.values()))
    assert counts[rows[1]] / counts[rows[7]] == pytest.approx(4**exponent, rel=0.12)
    assert len(counts) <= 9_000 and np.diff(np.sort(rows[:3])).min() > 1


def test_recorded_ids_are_used_in_their_order_and_counted_when_they_run_out(tmp_path):
    np.savez(tmp_path / "ids.npz", table_0=np.arange(10), table_1=[9_001])
    source = traffic(ids=tmp_path / "ids.npz")
    first, second = (source.request(Shape(1, (3, 1))).values().tolist() for _ in range(2))
    assert [(n - first[0]) % 10 for n in first[:3] + second[:3]] == list(range(6))
    assert (first[3], source.passes) == (1, 2)
    assert source.request(Shape(1, (1, 1))).values().dtype == torch.int64


def test_a_difference_that_is_not_a_number_is_never_small():
    assert relative_error(torch.tensor([float("nan")]), torch.ones(1)) == float("inf")
    assert relative_error(torch.zeros(3), torch.zeros(3)) == 0


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """The worker in this process. It gives its samples by kind."""
    monkeypatch.setattr(memory, "stream_bytes", lambda **_: 1 << 20)
    monkeypatch.setattr(Rank, "_send", lambda *_, **__: None)
    threads, cores = torch.get_num_threads(), os.sched_getaffinity(0)

    def run(**parameters):
        defaults = {**SMALL, "batch_sizes": "1,3", "pooling": 4, "calls": 5, "dtypes": "int8"}
        defaults |= {"threads": 1, "variants": "script,accelerated"}
        Lookups(**defaults | parameters).workload().save(path := tmp_path / "workload.npz")
        main(Rank(Task(worker="", folder=str(tmp_path))), str(path), "a")
        lines = next(tmp_path.rglob("*.jsonl")).read_text().splitlines()
        rows = list(map(json.loads, lines))
        return {kind: [r for r in rows if r["kind"] == kind] for kind in ("variant", "timing")}

    yield run
    torch.set_num_threads(threads)
    os.sched_setaffinity(0, cores)
    gc.unfreeze()
    gc.enable()


def test_every_variant_gives_eagers_output_or_is_refused_with_torchrecs_reason(bench):
    names = [name for name in VARIANTS if name not in ("compile", "aot")]
    found = bench(variants=names, dtypes="int4", dim=256, weighted=True, ragged=True)
    (refused,) = (row for row in found["variant"] if row["status"] != "ok")
    assert "not supported column_wise for cpu" in refused["reason"]
    assert {row["variant"] for row in found["timing"]} == {*names} - {"qec_column_wise"}


def test_torchrecs_row_wise_mean_is_the_sum_of_its_shards_means_and_so_is_not_timed(bench):
    model = Model([Table("a", 10, 8, mean=True)], False, CPU, 0)
    eager = model.quantized("int8")
    request = KeyedJaggedTensor(model.keys, torch.tensor([0, 9]), lengths=torch.tensor([2]))
    sharded = variants.Builder(model, "int8", eager, request).build("row_wise")
    torch.testing.assert_close(sharded(request).values(), 2 * eager(request).values())
    found = bench(tables=ROOT / "examples/qebc-tables.csv", variants="row_wise,table_wise")
    assert {row["variant"] for row in found["timing"]} == {"eager", "table_wise"}


def test_a_model_that_would_not_fit_is_refused_with_its_size(bench):
    with pytest.raises(UsageError, match="194 TiB"):
        bench(table_count=26, max_rows=2e9, dim=4096)


def test_a_rank_imports_no_reader_of_files():
    def ours():
        return {name for name in sys.modules if name.startswith("rackbook")}

    with mock.patch.dict(sys.modules):
        for name in ours():
            del sys.modules[name]
        import_module("rackbook.qebc.worker.main")
        import_module("rackbook.qebc.worker.benchmark")
        loaded = ours()
    assert "rackbook.qebc.workload" in loaded
    assert not loaded & {"rackbook.inputs.files", "rackbook.qebc.readers", "rackbook.qebc.spec"}


def test_sharding_fp16_is_refused_with_its_cause(bench):
    assert "scale and bias" in bench(variants="row_wise", dtypes="fp16")["variant"][1]["reason"]


def test_each_dtype_has_the_error_that_its_bits_imply(bench):
    errors = [row["error"] for row in bench(dtypes=list(BITS), variants="eager")["variant"]]
    steps = [5.2 / (2**bits - 1) for bits in (8, 4, 2)]  # 128 normal values span about 5.2
    assert errors[:3] == pytest.approx([step / 12**0.5 for step in steps], rel=0.1)
    assert 0 < errors[3] < 2**-11


def test_a_dtype_that_cannot_hold_the_dim_is_refused_and_the_others_are_timed(bench):
    found = bench(dtypes="int2,int8", dim=6)
    assert [row["status"] for row in found["variant"]] == ["refused", "ok", "ok", "ok"]
    assert {row["dtype"] for row in found["timing"]} == {"int8"}


def test_a_variant_with_a_wrong_output_is_not_timed(bench):
    def slightly_off(module):
        def serve(request):
            right = module(request)
            return KeyedTensor(right.keys(), right.length_per_key(), right.values() * 1.001)

        return mock.Mock(side_effect=serve, engine="", reason="", huge_pages=0)

    with mock.patch.object(variants, "accelerate", slightly_off):
        found = bench(variants="accelerated")
    assert [row["status"] for row in found["variant"]] == ["ok", "wrong"]
    assert {row["variant"] for row in found["timing"]} == {"eager"}


def test_a_model_of_zeros_fails_the_check_against_floats(bench):
    with mock.patch("rackbook.qebc.worker.models._repeat"):
        found = bench(dtypes="int2")
    assert ([row["status"] for row in found["variant"]], found["timing"]) == (["wrong"], [])


def test_variants_take_turns_and_no_timed_request_was_seen_before(bench):
    calls = []

    def timed(serve, request, now):
        calls.append((serve, request))
        return 1.0

    with mock.patch("rackbook.qebc.worker.timing.latency_us", timed):
        bench(variants="script", batch_sizes="2", calls=60)
    calls = [(serve, request) for serve, request in calls if serve is not torch.sum]
    assert len({tuple(request.values().tolist()) for _, request in calls}) == len(calls) > 120
    turns = [a is not b for (a, _), (b, _) in pairwise(calls)]
    assert sum(turns) >= 3


def test_fbgemms_check_of_the_ids_is_not_counted_as_python():
    eager = Model(Lookups(**SMALL).capped_tables(), False, CPU, 0).quantized("int8")
    check, clock = torch.ops.fbgemm.bounds_check_indices, [0.0]

    def slow_check(*arguments, **named):
        clock[0] += 1
        return check(*arguments, **named)

    with (
        mock.patch.object(torch.ops.fbgemm, "bounds_check_indices", slow_check),
        mock.patch("time.perf_counter", lambda: clock[0]),
    ):
        shares = timing.shares(eager, traffic(), Shape(2, (3, 3)), CPU)
    assert shares == {"python_share": 0, "memory_share": 0}


def test_replicas_wait_for_each_other_and_are_pinned_to_cores_of_their_own(tmp_path):
    def join(index):
        rank = mock.Mock(local_index=index, per_node=2, launch=0, host=tmp_path.name)
        replicas[index] = Replicas(rank, str(os.getpid()), "all")

    replicas, waits = {}, []
    with mock.patch("rackbook.launch.rank.hardware.cpus", side_effect=[[0, 1], [4, 5]]):
        other = threading.Thread(target=join, args=[1])
        other.start()
        join(0)
        other.join()
    replicas[0].barrier(5, among=1, meanwhile=lambda: waits.append("alone"))
    replicas[0].barrier(6, meanwhile=lambda: (waits.append("both"), replicas[1].barrier(6)))
    assert waits == ["both"]
    with mock.patch("os.sched_setaffinity") as pin:
        replicas[1].pin(Load(threads=2, replicas=2))
    assert {tuple(call.args[1]) for call in pin.call_args_list} == {(4, 5)}


@pytest.mark.skipif(not os.environ.get("TEST_COMPILERS"), reason="minutes: set TEST_COMPILERS=1")
def test_torch_compile_and_aotinductor_give_eagers_output_at_every_batch_size(bench):
    found = bench(variants="compile,aot", weighted=True, ragged=True)
    assert [row["status"] for row in found["variant"]] == ["ok"] * 3
    assert len(found["timing"]) == 6


def test_what_aotinductor_is_given_can_be_exported_for_any_batch_size():
    model, source = Model(Lookups(**SMALL).capped_tables(), False, CPU, 0), traffic()
    eager, request = model.quantized("int8"), source.request(Shape(7, (2, 5)))
    program = variants.exported(eager, source.request(Shape(4, (3, 3))))
    ours = program.module()(request.values(), request.lengths())
    assert torch.equal(ours, eager(request).values())
