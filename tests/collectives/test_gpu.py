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
LIB = Path(__file__).resolve().parents[2] / "lib"


def run_ranks(folder, worker, ranks, **arguments):
    """The worker's samples, and what it printed."""
    task = {"worker": worker, "folder": str(folder), "arguments": arguments, "device": "cuda"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command = [*torchrun, "--standalone", LIB / "rackbook/launch/rank/boot.py", json.dumps(task)]
    env = os.environ | {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = (line for path in folder.rglob("*.jsonl") for line in path.read_text().splitlines())
    return list(map(json.loads, lines)), done.stdout


@pytest.mark.parametrize("graph", [False, True])
def test_cuda_events_time_the_device_and_not_the_launch(monkeypatch, graph):
    monkeypatch.syspath_prepend(LIB)
    from rackbook.launch.rank.timing import time_calls

    device, data = torch.device("cuda:0"), torch.ones(1 << 28, device="cuda:0")
    data.neg_()
    large = time_calls([data.neg_] * 20, device, graph=graph)
    quarter = time_calls([data[: 1 << 26].neg_] * 20, device, graph=graph)
    assert 3 < large.time_us / quarter.time_us < 5
    assert large.host_us < large.time_us / 2


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_collective_is_right_on_nccl(tmp_path, graph, dtype):
    sweep = {"sizes": "4K,64M,512T", "placement": "both", "cuda_graph": graph, "dtype": dtype}
    worker = "rackbook.collectives.worker:main"
    rows, _ = run_ranks(tmp_path, worker, torch.cuda.device_count(), **sweep)
    timed = [row for row in rows if "skipped" not in row]
    assert len({row["collective"] for row in timed}) >= 8
    assert all(row["wrong"] == 0 and row["bytes"] <= 64 << 20 for row in timed)
    assert "Using network" in (tmp_path / "logs/rank-0.log").read_text()


def test_the_probe_finds_every_gpu_and_the_versions(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(LIB)
    from rackbook.launch.rank.protocol import Decoder

    _, printed = run_ranks(tmp_path, "rackbook.launch.rank.probe:describe", 1, gpus=True)
    events = [decoded[1] for decoded in map(Decoder().feed, printed.splitlines()) if decoded]
    node = next(event["returned"] for event in events if "returned" in event)
    assert len({gpu["uuid"] for gpu in node["gpus"]}) == torch.cuda.device_count()
    assert all(node["versions"].values())
