"""The CUDA paths. These need only TorchRec and pytest: `pytest --noconftest -m gpu THIS`."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
LIB = Path(__file__).resolve().parents[2] / "lib"


@pytest.fixture(autouse=True)
def _cuda_build(monkeypatch):
    monkeypatch.syspath_prepend(LIB)
    if getattr(pytest.importorskip("fbgemm_gpu"), "__variant__", "cuda") == "cpu":
        pytest.skip("this FBGEMM is the CPU build")


def workload(rows, **changes):
    """Made without `Lookups`, which needs the notebook's packages."""
    from rackbook.qebc.workload import Table, Workload

    fields = {"tables": [Table(f"table_{index}", rows, 128) for index in range(26)]}
    fields |= {"dtypes": ["int8"], "batch_sizes": [1, 8192], "pooling": [20], "calls": 20}
    fields |= {"ragged": False, "weighted": False, "variants": ["eager"], "shards": 1}
    return Workload(**fields | changes, threads=[1], replicas=None, cores=None)


@pytest.mark.parametrize("weighted", [False, True])
def test_accelerate_gives_the_stock_output_on_a_gpu_with_keys_in_any_order(weighted):
    from rackbook.qebc import accelerate
    from rackbook.qebc.worker.models import Model
    from rackbook.qebc.worker.traffic import Shape, Traffic

    spec, gpu = workload(999, ragged=True, weighted=weighted), torch.device("cuda:0")
    module = Model(spec.tables, weighted, gpu, 0).quantized("int4")
    fast, request = accelerate(module), Traffic(spec, gpu, [0]).request(Shape(9, (5,) * 26))
    assert fast.engine == "fbgemm"
    for features in (request, request.permute(list(reversed(range(26))))):
        assert torch.equal(fast(features).values(), module(features).values())
    request.values()[::3] = 10**6
    ours, theirs = (it(copy.deepcopy(request)).values() for it in (fast, module))
    assert torch.equal(ours, theirs)


def test_a_cpu_module_that_was_sent_to_a_gpu_without_its_tables_is_left_to_the_stock_code():
    from torchrec import DataType, EmbeddingBagConfig, quant

    from rackbook.qebc import accelerate

    tables = [EmbeddingBagConfig(9, 16, "table", DataType.INT8, ["feature"])]
    module = quant.EmbeddingBagCollection(tables, False, torch.device("cpu"), register_tbes=True)
    assert accelerate(module.cuda()).engine == "stock"


def test_every_variant_is_right_on_a_gpu_and_its_time_is_the_devices(tmp_path):
    names = [
        "eager",
        "script",
        "accelerated",
        "table_wise",
        "row_wise",
        "column_wise",
        "qec",
        "aot",
    ]
    path = tmp_path / "workload.npz"
    workload(100_000, variants=names, shards=min(2, torch.cuda.device_count())).save(path)
    arguments = {"workload_file": str(path), "run_id": tmp_path.name}
    task = {"worker": "rackbook.qebc.worker.main:main", "folder": str(tmp_path), "device": "cuda"}
    boot = LIB / "rackbook/launch/rank/boot.py"
    command = [sys.executable, boot, json.dumps(task | {"arguments": arguments})]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout
    rows = list(map(json.loads, next(tmp_path.rglob("*.jsonl")).read_text().splitlines()))
    assert [row["device"] for row in rows if row["kind"] == "node"] == ["cuda"]
    assert [row["status"] for row in rows if row["kind"] == "variant"] == ["ok"] * 8
    small, large = (r["p50_us"] for r in rows if r["kind"] == "timing" and r["variant"] == "qec")
    split = [r for r in rows if r["kind"] == "timing" and r["variant"] == "eager"]
    assert split[0]["python_share"] > max(0.5, split[1]["python_share"])  # batch sizes 1 and 8,192
    assert large > 1.5 * small  # its 2 GB of output take longer than any launch
