"""Training on two nodes with capped links, one of which computes slowly."""

import os

import pytest

import rackbook
from support import TWO_NODES, options, shown

pytestmark = pytest.mark.slurm

# On node2, each forward pass of the whole model takes much longer, even on a loaded machine.
SLOW_COMPUTE = """
import socket, sys, time
if socket.gethostname() == "node2" and "training.worker" in " ".join(sys.orig_argv):
    import torch
    torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: time.sleep(0.4) if isinstance(module, torch.nn.Embedding) else None
    )
"""


def test_the_slow_node_is_named_and_hsdp_sends_its_shards_across_the_links(tmp_path, cluster):
    (tmp_path / "fault").mkdir()
    (tmp_path / "fault/sitecustomize.py").write_text(SLOW_COMPUTE)
    env = {"PYTHONPATH": f"{tmp_path / 'fault'}:{os.environ.get('PYTHONPATH', '')}"}
    command = shown("training.md", "--slurm", {"model=8B": "model=tiny", "8": 4})
    values = options(device="cpu", ranks_per_node=2, parallelism="hsdp", iterations=3)
    cluster.admin("limit", "node1", "200mbit")
    try:
        job = cluster.login(*command, *TWO_NODES, "--out", "o", *values, env=env)
        cluster.assert_nothing_is_left(job.finish(3))
    finally:
        cluster.admin("limit", "node1", "off")
    result = rackbook.load(tmp_path / "o/training")
    problems = [(it.code, it.subjects) for it in result.findings if it.level == "problem"]
    assert problems == [("slow-rank", ["node2", "rank 2", "rank 3"])]
    (row,) = result.tables["summary"].itertuples()
    assert (row.nodes, row.ranks, row.compute_ms > 400) == (2, 4, True)
    # Both rails share the link, so all gradients cross it once. A burst can exceed the cap.
    at_the_cap_ms = 32 * result.tables["workload"]["parameters"].item() / 200e3
    assert result.tables["messages"].query("group == 'rail'")["total_ms"].sum() > at_the_cap_ms / 2
    assert "link rate" not in set(result.tables["forecast"]["basis"])
