"""The CUDA paths. These need only torch, numpy and pytest: `tests/gpu.sh` runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rackbook.context_parallel import Mask, plan
from rackbook.context_parallel.planning import plan_file
from rackbook.context_parallel.worker import main as worker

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
def test_outputs_and_gradients_are_right_and_time_follows_work(tmp_path, dtype, tolerance):
    plans = {name: plan([7000, 90, 900], 4, method=name) for name in ("contiguous", "balanced")}
    plan_file.write(tmp_path / "plans.npz", plans)
    processes = max(n for n in (1, 2, 4) if n <= torch.cuda.device_count())
    arguments = {"plans": str(tmp_path / "plans.npz"), "processes": processes, "iterations": 1}
    arguments |= {"batch_size": 16, "heads": 16, "head_dim": 64, "dtype": dtype}
    task = {"worker": "rackbook.context_parallel.worker.main:main", "arguments": arguments}
    task |= {"folder": str(tmp_path), "device": "cuda"}
    torchrun(processes, ROOT / "lib/rackbook/launch/rank/boot.py", json.dumps(task))
    lines = (line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines())
    rows = list(map(json.loads, lines))
    assert [row["error"] < tolerance for row in rows if "error" in row] == [True, True]
    contiguous, balanced = (
        max(row["time_us"] for row in rows if "share" in row and row["plan"] == name)
        for name in plans
    )
    assert contiguous > 1.2 * balanced
    assert all(row["gather_us"] > 0 for row in rows if "share" in row)


def test_lengths_and_block_masks_may_lie_on_a_gpu():
    lengths = torch.tensor([4096, 300], device="cuda")
    assert plan(lengths, 4).owner.tolist() == plan([4096, 300], 4).owner.tolist()
    assert Mask.from_blocks(torch.ones(3, 3, device="cuda").tril()).work.tolist() == [1, 2, 3]


def test_small_blocks_and_too_little_memory_are_reasons_not_to_run():
    rank = SimpleNamespace(host="node1", device=torch.device("cuda"))
    small, huge = worker.Shape(1, 1, 64, "bfloat16"), worker.Shape(4096, 1024, 64, "bfloat16")
    assert worker.reason_to_skip(rank, plan([8192], 4), small, None) is None
    assert "block=128" in worker.reason_to_skip(rank, plan([8192], 4, 64), small, None)
    assert "`batch_size`" in worker.reason_to_skip(rank, plan([8192], 4), huge, None)


def test_the_example_runs_on_gpus():
    printed = torchrun(
        min(2, torch.cuda.device_count()), ROOT / "examples/context_parallel_torch.py"
    )
    assert "rank 0: " in printed
