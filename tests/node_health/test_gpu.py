"""The CUDA path. It needs only torch, numpy, pytest and a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rackbook.inputs.gpu_models import find_model
from rackbook.node_health.worker import load

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
BOOT = Path(__file__).resolve().parents[2] / "lib/rackbook/launch/rank/boot.py"
ROUNDS = 8


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """The samples of one launch on every GPU, by kind."""
    folder = tmp_path_factory.mktemp("run")
    task = {"worker": "rackbook.node_health.worker:main", "folder": str(folder), "device": "cuda"}
    task["arguments"] = {"seconds": 16, "rounds": ROUNDS}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=gpu"]
    subprocess.run([*torchrun, "--standalone", BOOT, json.dumps(task)], check=True, timeout=600)
    kinds = {}
    for path in folder.rglob("*.jsonl"):
        for row in map(json.loads, path.read_text().splitlines()):
            kinds.setdefault(row["kind"], []).append(row)
    return kinds


def test_every_gpu_is_measured_at_a_plausible_speed(rows):
    assert "error" not in rows
    assert len(rows["round"]) == ROUNDS * torch.cuda.device_count()
    model = find_model(rows["device"][0]["model"])
    for row in rows["round"]:
        assert 1 < row["gemm_tflop_s"] < (model.peak_tflop_s if model else 10_000)
        assert 50 < row["memory_gb_s"] < (model.peak_memory_gb_s if model else 30_000)
        assert 0.5 < row["host_to_device_gb_s"] < 500
        assert 0.5 < row["device_to_host_gb_s"] < 500


def test_identical_gpus_give_identical_results(rows):
    kinds = {row["rank"]: (row["model"], row["build"]) for row in rows["device"]}
    results = {(kinds[row["rank"]], row["digest"]) for row in rows["round"]}
    assert len(results) == len(set(kinds.values()))
    assert not any(row["wrong"] for row in rows["round"])


def test_one_flipped_bit_is_noticed():
    kernel = load.gemm(torch.device("cuda:0"), 0)
    assert kernel.wrong == 0
    kernel.expected.view(torch.int16)[5, 5] ^= 1
    kernel.run()
    assert kernel.wrong > 0


@pytest.mark.skipif(bool(torch.version.hip), reason="AMD GPUs are not inspected")
def test_nvidia_smi_sees_the_measured_gpus_under_load(rows):
    snapshots = [json.loads(row["snapshot"]) for row in rows["snapshot"]]
    assert [it["stage"] for it in snapshots] == ["before", "load", "after"]
    by_uuid = {gpu["uuid"]: gpu for gpu in snapshots[1]["gpus"]}
    for device in rows["device"]:
        gpu = by_uuid[device["uuid"]]
        assert gpu["utilization"] >= 50
        assert gpu["bus_id"] == device.get("bus_id", gpu["bus_id"])
