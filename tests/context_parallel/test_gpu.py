"""The CUDA paths. These need only torch, numpy and pytest: `pytest --noconftest -m gpu THIS`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
ROOT = Path(__file__).resolve().parents[2]


def torchrun(processes, *command):
    start = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "lib")}
    done = subprocess.run(
        [*start, "--standalone", *command], env=env, capture_output=True, timeout=600
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float32", 0.005)])
def test_outputs_and_gradients_are_right_and_time_follows_work(
    tmp_path, monkeypatch, dtype, tolerance
):
    monkeypatch.syspath_prepend(ROOT / "lib")
    from rackbook.context_parallel import handover, plan

    plans = {name: plan([7000, 90, 900], 4, method=name) for name in ("contiguous", "balanced")}
    handover.write(tmp_path / "plans.npz", plans)
    processes = max(n for n in (1, 2, 4) if n <= torch.cuda.device_count())
    arguments = {"plans": str(tmp_path / "plans.npz"), "processes": processes, "iterations": 1}
    arguments |= {"batch_size": 16, "heads": 16, "head_dim": 64, "dtype": dtype}
    task = {"worker": "rackbook.context_parallel.worker:main", "arguments": arguments}
    task |= {"folder": str(tmp_path), "device": "cuda"}
    torchrun(processes, ROOT / "lib/rackbook/launch/boot.py", json.dumps(task))
    lines = (line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines())
    rows = list(map(json.loads, lines))
    assert [row["error"] < tolerance for row in rows if "error" in row] == [True, True]
    contiguous, balanced = (
        max(row["time_us"] for row in rows if "share" in row and row["plan"] == name)
        for name in plans
    )
    assert contiguous > 1.2 * balanced


def test_the_example_runs_on_gpus():
    printed = torchrun(
        min(2, torch.cuda.device_count()), ROOT / "examples/context_parallel_torch.py"
    )
    assert "rank 0: " in printed
