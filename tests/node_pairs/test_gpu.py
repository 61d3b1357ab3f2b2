"""The CUDA path. It needs only torch, numpy, pytest and two GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are no two CUDA devices"),
]
BOOT = Path(__file__).resolve().parents[2] / "lib/rackbook/launch/rank/boot.py"


def test_every_pair_of_gpus_is_measured_on_nccl_in_forked_children(tmp_path):
    gpus = torch.cuda.device_count()
    task = {"worker": "rackbook.node_pairs.worker:main", "folder": str(tmp_path), "device": "cuda"}
    task["arguments"] = {"timeout": 60}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={gpus}"]
    subprocess.run([*torchrun, "--standalone", BOOT, json.dumps(task)], check=True, timeout=600)
    rows = list(map(json.loads, next(tmp_path.rglob("*.jsonl")).read_text().splitlines()))
    assert len({(row["node_a"], row["node_b"]) for row in rows}) == gpus * (gpus - 1) // 2
    assert all(row["a_to_b_gb_s"] > 1 and row["latency_us"] < 1000 for row in rows)
