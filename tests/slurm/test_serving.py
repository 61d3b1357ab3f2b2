"""examples/serving.sbatch, with real replicas behind real nginx."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import rackbook
from rackbook.serving.measuring import small_model
from serving.measuring import need_small_model
from support import ROOT, TWO_NODES, need, options, shown

pytestmark = pytest.mark.slurm

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"


def submit(cluster, server, *arguments):
    need(shutil.which("nginx", path=PATH), "nginx is not installed")
    sbatch, script, _, *rest = shown("serving.md", "sbatch")
    # The test bed's GPUs are pretend, and serve here to show that they are counted.
    job = ["--wait", "--output=job.log", "--gpus-per-node=2", "--time=10", *TWO_NODES]
    env = {"PATH": PATH, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    return cluster.login(sbatch, *job, ROOT / script, server, *rest, *arguments, env=env)


def test_two_replicas_share_the_load_behind_nginx_and_are_stopped(tmp_path, cluster):
    need_small_model()
    server = shlex.join(small_model.command(small_model.MODEL, "cpu", 0))
    values = options(
        concurrency=2, launches=1, warmup=0, rounds=2, input_tokens=32, output_tokens=8
    )
    command = submit(cluster, f"{server} --host 0.0.0.0 --port $PORT", *values).finish(timeout=600)
    assert command.process.returncode == 0, (tmp_path / "job.log").read_text()
    cluster.assert_nothing_is_left(command)
    result = rackbook.load(next(tmp_path.glob("outputs/*/serving")))
    point = result.tables["summary"].iloc[0]
    assert point[["deployment", "gpus", "requests", "errors"]].tolist() == ["2 replicas", 4, 4, 0]
    assert point["buffered_share"] == 0
    log = next(tmp_path.glob("outputs/*-servers/requests.log")).read_text().splitlines()
    assert len({line.split()[0] for line in log if line.endswith("completions 200")}) == 2


def test_a_replica_that_dies_ends_the_job_with_its_last_words(tmp_path, cluster):
    server = '[ "$SLURM_NODEID" = 0 ] && exec sleep 600; echo no such model; exit 1'
    cluster.assert_nothing_is_left(submit(cluster, server).finish(1))
    assert "no such model" in (tmp_path / "job.log").read_text()
