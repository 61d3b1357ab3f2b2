"""Real faults on the test bed's links."""

import pytest

import rackbook

pytestmark = pytest.mark.slurm

NODES = ["node1", "node2", "node3", "node4"]


@pytest.fixture
def survey(tmp_path, cluster):
    def run(caps, *values, exit_status=3):
        for node in NODES:
            cluster.admin("limit", node, caps.get(node, "200mbit"))
        # Other tests share the cores, and can slow a healthy link by more than the default 10%.
        values += ("message_bytes=2M", "iterations=3", "tolerance=0.3")
        options = [f"-p{value}" for value in values]
        job = ["--slurm", "--nodelist", "node[1-4]", "--wait", "--out", "o"]
        cluster.assert_nothing_is_left(
            cluster.cli("run", "node_pairs", *job, *options).finish(exit_status)
        )
        return rackbook.load(tmp_path / "o/node_pairs")

    yield run
    for node in NODES:
        cluster.admin("limit", node, "off")


def problems(result):
    return [(found.code, found.subjects) for found in result.findings if found.level == "problem"]


def test_a_capped_node_is_named_on_each_of_two_rails_that_share_its_link(survey):
    result = survey({"node3": "50mbit"}, "ranks_per_node=2")
    assert problems(result) == [("slow-node", ["node3"])]
    assert (result.folder.path / "exclude.txt").read_text() == "--exclude=node3\n"
    links = result.tables["links"]
    assert set(links["rail"]) == {0, 1}
    assert links["alone"].any()
    assert links["busbw_gb_s"].max() * 8000 < 220


def test_a_partitioned_pair_fails_and_the_others_are_measured(cluster, survey):
    route = ["on", "node3", "ip", "route"]
    address = cluster.ask("getent", "hosts", "node4").split()[0]
    cluster.admin(*route, "add", "blackhole", address)
    try:
        result = survey({}, "timeout=5")
    finally:
        cluster.admin(*route, "del", "blackhole", address)
    assert problems(result) == [("failed-pair", ["node3", "node4"])]
    assert list(result.tables["pairs"]["verdict"]) == ["ok"] * 5 + ["failed"]
