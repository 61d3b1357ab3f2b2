"""The whole notebook: on real ranks, on saved files, and on 8,192 simulated GPUs."""

import os

import rackbook
from simulated_gpus import write_simulated_notebook
from support import SHARED, need, options, shown

# Rank 1 gets one wrong element in its 20th product, and rank 2's device fails during the load.
FAULTS = """
import itertools, os
if os.environ.get("RANK") in ("1", "2"):
    import torch
    multiply, calls = torch.mm, itertools.count()
    def faulty(a, b, out=None):
        result = multiply(a, b, out=out)
        if next(calls) == 20:
            if os.environ["RANK"] == "2":
                raise RuntimeError("CUDA error: unspecified launch failure")
            result[0, 0] += 1
        return result
    torch.mm = faulty
"""


def test_ranks_that_compute_wrongly_or_fail_are_faulty_and_the_rest_is_measured(tmp_path, spawn):
    (tmp_path / "fault").mkdir()
    (tmp_path / "fault/sitecustomize.py").write_text(FAULTS)
    env = {"PYTHONPATH": f"{tmp_path / 'fault'}:{os.environ.get('PYTHONPATH', '')}"}
    # Other tests share the cores, so no speed may count as slow.
    values = options(ranks_per_node=3, device="cpu", burn_in=1, tolerance=0.99, storage_bytes="4M")
    command = shown("node_health.md", "storage=", {"/scratch": tmp_path})
    spawn(*command, "--out", "o", *values, env=env).finish(3).assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/node_health")
    devices = result.tables["devices"]
    assert list(devices["verdict"]) == ["ok", "faulty", "faulty"]
    assert (devices[["gemm_tflop_s", "memory_gb_s", "gemm_ratio"]].iloc[0] > 0).all()
    assert "launch failure" in devices["evidence"].iloc[2]
    assert {"gpu-fault", "cpu", "not-checked"} <= {found.code for found in result.findings}
    assert (result.folder.path / "exclude.txt").read_text() == f"--exclude={devices['host'][0]}\n"
    assert "storage" in set(result.tables["samples"]["kind"])


def test_saved_files_are_explained_without_launching_anything(tmp_path, spawn):
    data = SHARED / "data" / "node-health"
    need(data.is_dir(), "the real output of GPU nodes is not beside the checkout")
    spawn(*shown("node_health.md", "files=", {"saved/": data}), "--out", "o").finish(3)
    result = rackbook.load(tmp_path / "o/node_health")
    assert result.tables["devices"]["verdict"].value_counts().to_dict() == {"ok": 11, "faulty": 9}
    assert {found.code for found in result.findings if found.level == "problem"} == {"gpu-fault"}
    assert "nodes" not in result.environment


def test_the_report_of_8192_gpus_stays_small(tmp_path, cli):
    write_simulated_notebook(tmp_path / "node_health.ipynb", "example(1024)")
    cli("run", "node_health.ipynb", "--out", "o").finish(3)
    result = rackbook.load(tmp_path / "o/node_health")
    assert len(result.tables["devices"]) == 8192
    assert (result.folder.path / "exclude.txt").read_text() == "--exclude=node3,node7\n"
    assert result.folder.report.stat().st_size < 2 << 20


def test_the_acceptance_command_asks_for_whole_nodes(spawn):
    script = spawn(*shown("node_health.md", "--dry-run")).finish(0).output
    assert {"#SBATCH --nodes=32", "#SBATCH --exclusive"} <= set(script.splitlines())
