"""Checks on Slurm, with a capped link and nodes that die."""

import shlex

import pytest

import rackbook
from support import RACKBOOK, TWO_NODES, options, shown, wait_until, write_benchmark

pytestmark = pytest.mark.slurm


def test_a_capped_link_and_a_node_that_dies_are_named_and_the_rest_is_measured(tmp_path, cluster):
    command = shown("README.md", "check --slurm", {"32": 4, "8": 4})
    small = options(device="cpu", burn_in=1, collectives="all_reduce", sizes="1M", iterations=3)
    cluster.admin("limit", "node3", "100mbit")
    try:
        job = cluster.login(*command, *small, "-p", "message_bytes=1M", "--out", "o")
        wait_until((tmp_path / "o/collectives/logs/rank-3.log").exists)
        cluster.admin("kill", "node4")
        cluster.assert_nothing_is_left(job.finish(3, timeout=600))
    finally:
        cluster.admin("limit", "node3", "off")
        cluster.admin("revive", "node4")
    page = rackbook.load(tmp_path / "o/check")
    faults = page.tables["faults"].dropna(subset="node")
    assert dict(zip(faults["node"], faults["cause"], strict=True)) == {
        "node3": "network",
        "node4": "down",
    }
    assert (page.folder.path / "exclude.txt").read_text() == "--exclude=node3,node4\n"
    steps = page.tables["steps"].set_index("case")
    assert steps["nodes"].to_dict() == {"now": 3, "repaired": 4, "without the bad nodes": 2}
    assert steps["step_ms"]["now"] > steps["step_ms"]["repaired"]


def test_a_node_that_slurm_has_already_removed_from_the_job_is_lost(tmp_path, cluster):
    write_benchmark(tmp_path / "own.ipynb")
    down = "scontrol update NodeName=node2 State=down Reason=test"
    script = f"{down} && {shlex.join(RACKBOOK)} run own.ipynb --out o"
    try:
        cluster.login("salloc", "--no-kill", *TWO_NODES, "sh", "-c", script).finish(1)
    finally:
        cluster.admin("revive", "node2")
    assert rackbook.load(tmp_path / "o/own").environment["lost"] == ["node2"]
