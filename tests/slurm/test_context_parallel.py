import pytest

import rackbook

pytestmark = pytest.mark.slurm


def test_two_of_three_nodes_stand_in_for_four_ranks_and_the_third_keeps_out(tmp_path, cluster):
    values = [
        "mask=sliding_window",
        "plans=balanced",
        "ranks_per_node=1",
        "launches=1",
        "iterations=1",
    ]
    command = cluster.cli(
        *("run", "context_parallel", "--slurm", "--nodes", "3", "--wait", "--out", "o"),
        *(word for value in [*values, "device=cpu"] for word in ("-p", value)),
    )
    command.finish(0, timeout=400)
    result = rackbook.load(tmp_path / "o/context_parallel")
    first, second, _ = (node["host"] for node in result.environment["nodes"])
    timings = result.tables["timings"].query("plan == 'balanced'")
    assert list(timings["host"]) == [first, first, second, second]
    assert (result.tables["launches"]["error"] < 1e-4).all()
    assert "stand-ins" in [finding.code for finding in result.findings]
