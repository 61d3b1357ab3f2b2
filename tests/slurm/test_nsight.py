"""`rackbook profile` behind srun, with the real nsys."""

import shutil
import sys

import pytest

from rackbook import nsight
from support import RACKBOOK, TWO_NODES, need

pytestmark = pytest.mark.slurm

TRAINING = """
import os, time
from rackbook.nsight import mark_steps
for batch in mark_steps(range(6)):
    time.sleep(0.02)
rank, wrapped = os.environ["SLURM_PROCID"], "RACKBOOK_PROFILE_STEPS" in os.environ
print(f"rank {rank} is done, wrapped: {wrapped}")
raise SystemExit(3 * (rank == "2"))
"""


def test_one_rank_a_node_is_captured_and_srun_gets_the_jobs_status(cluster, tmp_path):
    need(shutil.which("nsys"), "nsys is not on PATH")
    srun = ["srun", *TWO_NODES, "--nodes=2", "--ntasks-per-node=2", "--wait=0"]
    wrapper = [*RACKBOOK, "profile", "--ranks=one-per-node", "--steps=2-4", "--metrics", "--"]
    command = cluster.login(*srun, *wrapper, sys.executable, "-c", TRAINING).finish(3)
    for rank in range(4):
        assert f"rank {rank} is done, wrapped: {rank % 2 == 0}" in command.output
    exports = sorted(path.name for path in tmp_path.glob("captures/*.sqlite"))
    assert exports == ["rank0000-node1.sqlite", "rank0002-node2.sqlite"]
    profile = nsight.read(tmp_path / "captures")
    assert profile.ranks[["rank", "host"]].to_numpy().tolist() == [[0, "node1"], [2, "node2"]]
    assert profile.summary("ranges", by_rank=True).query("name == 'step'")["count"].tolist() == [
        3,
        3,
    ]
    command.assert_nothing_is_left()
