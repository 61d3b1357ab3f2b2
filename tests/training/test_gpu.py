"""The CUDA path. It needs only torch, numpy, pytest and a GPU. Two GPUs also test NCCL."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
import torch

from rackbook.training.workload import PARALLELISMS, Workload

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
BOOT = Path(__file__).resolve().parents[2] / "lib/rackbook/launch/rank/boot.py"
SHAPE = (4, 1024, 8, 2, 3584, 32_000)


@pytest.mark.parametrize("checkpointing_and_compile", [False, True])
def test_each_parallelism_trains_in_bfloat16_within_the_estimated_memory(
    tmp_path, checkpointing_and_compile
):
    gpus = torch.cuda.device_count()
    work = Workload(*SHAPE, 2048, 2, "bfloat16", *[checkpointing_and_compile] * 2, "cuda", gpus)
    layout = {"group": "all", "ranks": gpus, "nodes": 1, "bytes": 64 << 20}
    names = ["all_reduce", "all_gather", "reduce_scatter"]
    task = {"worker": "rackbook.training.worker:main", "folder": str(tmp_path), "device": "cuda"}
    task["arguments"] = {
        "workload": vars(work),
        "parallelisms": PARALLELISMS,
        "collectives": [layout | {"collective": name} for name in names],
        "warmup": 2,
        "iterations": 5,
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={gpus}"]
    subprocess.run([*torchrun, "--standalone", BOOT, json.dumps(task)], check=True, timeout=900)
    lines = (line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines())
    rows = list(map(json.loads, lines))

    def values(name, **where):
        return [row[name] for row in rows if name in row and where.items() <= row.items()]

    assert all(min(values("time_us", collective=name)) > 0 for name in names)
    for name in PARALLELISMS:
        first, last = (sum(values("loss", parallelism=name, step=step)) for step in (-2, 4))
        assert 0 < last < first
        assert len(set(values("checksum", parallelism=name))) == 1
        peak = max(values("peak_memory_bytes", parallelism=name))
        assert 0.4 < peak / work.memory_bytes(name, 1) < 1.15
        # Without waiting for the GPU, a time could imply more FLOP/s than any GPU has.
        compute_ms = median(values("compute_ms", parallelism=name))
        assert work.flops_per_token * work.tokens_per_rank / compute_ms / 1e9 < 2500
