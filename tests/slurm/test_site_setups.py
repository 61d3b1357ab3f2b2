"""The ways that sites and users ask Slurm for GPUs, partitions and clusters."""

import json
import os
import sys

import pytest

import rackbook
from support import wait_until, write_benchmark, write_notebook

pytestmark = pytest.mark.slurm

# Prints what the launcher expects, and which GPUs the two ranks of each node can see.
STEP = """
import json, pathlib, sys
from rackbook.launch.site import Site
from rackbook.launch.slurm.launcher import Slurm
slurm = Slurm(int(sys.argv[1]), Site(), pathlib.Path(), print)
(step,) = slurm.start(["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"], 2, {})
seen = [len(line.split(b",")) if line.strip() else 0 for line in step.stdout]
print(json.dumps([slurm.gpus_asked, seen, [found.code for found in slurm.findings()]]))
"""


@pytest.mark.parametrize(
    ("options", "nodes", "asked", "visible"),
    [
        ("--nodes=2 --ntasks-per-node=4 --gpus-per-task=1", 2, 4, 4),
        ("--nodes=2 --exclusive", 2, 0, 4),
        ("--nodes=2 --gres=gpu:3", 2, 3, 3),
        ("--nodes=2 --gpus-per-node=2 --exclusive", 2, 2, 2),
        ("--nodes=4 --gpus=16", 1, 4, 4),
        ("--nodes=1", 1, 0, 0),
    ],
)
def test_every_rank_sees_the_gpus_that_the_job_holds(cluster, options, nodes, asked, visible):
    step = ["salloc", "--quiet", *options.split(), sys.executable, "-c", STEP, nodes]
    output = cluster.login(*step).finish(0).output
    assert json.loads(output.splitlines()[-1]) == [asked, [visible] * 2 * nodes, []]


def test_nothing_is_measured_if_the_requested_gpus_do_not_respond(tmp_path, cluster):
    """The test bed's GPUs are pretend. The site's variables ask for another job altogether."""
    write_benchmark(tmp_path / "own.ipynb")
    site = {"SBATCH_PARTITION": "absent", "SBATCH_GRES": "gpu:1", "SBATCH_ARRAY_INX": "1-3"}
    job = ["--slurm", "--partition", "main", "--gpus-per-node", "4", "--wait", "--out", "o"]
    cluster.cli("run", "own", *job, env=site).finish(1)
    result = rackbook.load(tmp_path / "o/own")
    assert (result.status, list(result.tables)) == ("failed", [])
    assert [found.code for found in result.findings] == ["gpu-missing"]
    assert "0 of 4 GPUs" in result.error
    assert "ArrayJobId" not in cluster.ask(
        "scontrol", "show", "job", result.environment["slurm_job"]
    )


def test_a_job_on_another_cluster_is_followed_and_cancelled_there(tmp_path, cluster):
    """The test bed is one cluster. Wrappers make it answer only to `--clusters=far`."""
    (tmp_path / "bin").mkdir()
    far = (
        "unset SLURM_CLUSTERS SLURM_JWT SLURM_CONF_SERVER\n"
        '[[ " $* " == *" --clusters=far "* ]] || exit 0\nset -- ${@/--clusters=far/}\n'
    )
    wrappers = {
        "sbatch": f"env >{tmp_path}/env\nunset SLURM_CLUSTERS SLURM_JWT SLURM_CONF_SERVER\n"
        'echo "$(/usr/bin/sbatch "$@");far"',
        "squeue": f'{far}echo "CLUSTER: far"\n/usr/bin/squeue "$@"',
        "scancel": f'{far}/usr/bin/scancel "$@"',
    }
    for name, text in wrappers.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    write_notebook(tmp_path / "own.ipynb", "pass")
    path = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    connection = {"SLURM_CLUSTERS": "far", "SLURM_JWT": "hush", "SLURM_CONF_SERVER": "login"}
    job = ["--slurm", "--sbatch=--hold", "--out", "o"]
    cluster.cli("run", "own", *job, env=path | connection).finish(0)
    assert {f"{k}={v}" for k, v in connection.items()} <= set(
        (tmp_path / "env").read_text().split()
    )
    assert "PENDING" in cluster.cli("status", "o", env=path).finish(0).output
    cluster.cli("cancel", "o", env=path).finish(0)
    assert not cluster.jobs()


def test_a_heterogeneous_job_is_followed_and_says_what_it_leaves_out(tmp_path, cluster):
    write_benchmark(tmp_path / "own.ipynb", "def worker(rank):\n    rank.record(value=1)")
    second = ["--sbatch=hetjob", "--sbatch=--nodes=1"]
    cluster.cli("run", "own", "--slurm", *second, "--wait", "--out", "o").finish(0)
    wait_until(lambda: not cluster.jobs())
    assert "partial-allocation" in [it.code for it in rackbook.load(tmp_path / "o/own").findings]
