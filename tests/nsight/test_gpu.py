"""The CUDA paths. These need only torch, numpy and pytest: `pytest --noconftest -m gpu THIS`."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
with_nsys = pytest.mark.skipif(not shutil.which("nsys"), reason="nsys is not on PATH")
LIB = Path(__file__).resolve().parents[2] / "lib"

STEPPING = """
import torch
from rackbook.nsight import mark_steps
data = torch.ones(1 << 26, device="cuda")
for _ in mark_steps(range(10)):
    data.neg_()
"""
WRAPPER = f"""
import sys
from rackbook.nsight.wrapper.command import run_profiled
from rackbook.nsight.wrapper.options import Capture
sys.exit(run_profiled(Capture(steps="3-6", metrics=True), [sys.executable, "-c", {STEPPING!r}]))
"""
# NCCL's kernels that were not launched within one of its ranges, which is how they find their call.
LOOSE_KERNELS = """
CUPTI_ACTIVITY_KIND_KERNEL AS kernel JOIN StringIds ON id = demangledName
WHERE value LIKE 'nccl%' AND NOT EXISTS (
    SELECT 1 FROM CUPTI_ACTIVITY_KIND_RUNTIME AS launch JOIN NVTX_EVENTS AS call USING (globalTid)
    WHERE launch.correlationId = kernel.correlationId
        AND call.domainId > 0 AND launch.start BETWEEN call.start AND call.end
)
"""


def train(folder, **arguments):
    job = {"folder": str(folder), "width": 1024, "steps": 5, "late_rank": None} | arguments
    task = {"worker": "rackbook.nsight.worker:main", "folder": str(folder), "device": "cuda"}
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=gpu",
    ]
    boot = [LIB / "rackbook/launch/rank/boot.py", json.dumps(task | {"arguments": job})]
    subprocess.run([*torchrun, *boot], check=True, timeout=600)


def count(export, rows):
    with closing(sqlite3.connect(export)) as db:
        return db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]


@with_nsys
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_the_built_in_job_leaves_kernels_steps_and_sizes_under_nsys(tmp_path, parallelism):
    train(tmp_path, parallelism=parallelism)
    exports = list(tmp_path.glob("launch-0/*.sqlite"))
    assert len(exports) == torch.cuda.device_count()
    assert count(exports[0], "CUPTI_ACTIVITY_KIND_KERNEL") > 50
    assert count(exports[0], "NVTX_EVENTS WHERE text = 'step'") == 5
    assert count(exports[0], "NVTX_EVENTS WHERE length(binaryData) > 32") > 0
    assert count(exports[0], LOOSE_KERNELS) == 0


def test_without_nsys_torch_traces_the_kernels(tmp_path):
    train(tmp_path, parallelism="ddp", nsys=False)
    events = json.loads(next(tmp_path.glob("launch-0/*.json")).read_text())["traceEvents"]
    assert sum(event.get("cat") == "kernel" for event in events) > 50


@with_nsys
def test_a_capture_by_steps_holds_the_kernels_of_just_those_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(LIB))
    subprocess.run([sys.executable, "-c", WRAPPER], cwd=tmp_path, check=True, timeout=600)
    assert count(next(tmp_path.glob("captures/*.sqlite")), "CUPTI_ACTIVITY_KIND_KERNEL") == 4
