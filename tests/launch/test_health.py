import copy
import math

import pytest

from rackbook.launch import health
from rackbook.launch.cluster import refuse_shared_gpus
from rackbook.launch.links import ring_gbit_s
from rackbook.launch.rank import hardware
from rackbook.launch.watch import RankError

NODE = {
    "cpu": "Xeon",
    "gpus": [{"name": "H100"} for _ in range(8)],
    "gpus_on_bus": 8,
    "gpus_given": 0,
    "gpu_errors": [],
    "nvlink_gbit_s": [3825] * 8,
    "links": [
        {
            "name": f"mlx5_{i}:1",
            "kind": "infiniband",
            "up": True,
            "gbit_s": 400.0 if i < 8 else 200.0,
        }
        for i in range(10)
    ],
    "versions": {"driver": "570", "nccl": "2.27.3", "torch": "2.8", "cuda": "12.8"},
    "nccl_conf": {},
}


def cluster(count=4):
    return [copy.deepcopy(NODE) | {"host": f"node{i + 1}"} for i in range(count)]


def findings(nodes, asked=0):
    return [
        *health.silent_gpus(nodes, asked),
        *health.weak_nvlinks(nodes),
        *health.differences(nodes),
    ]


def test_like_nodes_raise_nothing():
    assert findings(cluster(), asked=8) == []


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda node: node["gpus"].pop(), "7 of 8"),
        (lambda node: node["links"][3].update(up=False), "mlx5_3:1 is down"),
        (lambda node: node["links"][3].update(gbit_s=100.0), "mlx5_3:1 is at 100 Gbit/s"),
        (lambda node: node["links"].pop(3), "mlx5_3:1 is missing"),
        (lambda node: node.update(nvlink_gbit_s=[3612] * 8), "3612"),
        (lambda node: node["versions"].update(driver="550"), "550 on node3"),
        (lambda node: node["versions"].update(nccl="2.21.5"), "NCCL version: 2.21.5"),
    ],
)
def test_the_node_that_differs_is_named_and_no_other(damage, words):
    nodes = cluster()
    damage(nodes[2])
    (found,) = findings(nodes)
    assert (found.level, found.subjects) == ("problem", ["node3"])
    assert words in found.text
    assert "--exclude=node3" in found.text


def test_of_two_nodes_that_differ_neither_is_accused():
    nodes = cluster(2)
    nodes[1]["versions"]["driver"] = "550"
    (found,) = findings(nodes)
    assert sorted(found.subjects) == ["node1", "node2"]
    assert "exclude" not in found.text


def test_gpus_that_are_all_silent_are_a_problem_but_a_share_of_a_node_is_not():
    nodes = cluster(1)
    nodes[0]["gpus"] = nodes[0]["gpus"][:2]
    assert findings(nodes) == []
    nodes[0]["gpus"] = []
    assert [found.code for found in findings(nodes)] == ["gpu-missing"]


def test_a_node_alone_shows_its_missing_gpu_and_its_weak_nvlink():
    (node,) = cluster(1)
    node.update(gpus=node["gpus"][:7], gpus_given=8, nvlink_gbit_s=[3825] * 6 + [1900])
    missing, weak = findings([node])
    assert "7 of 8 GPUs" in missing.text
    assert "GPU 6 has 1900" in weak.text


def test_a_link_rate_is_not_overstated():
    nodes = cluster(2)
    for node in nodes:
        kinds = ["infiniband", "infiniband", "roce", "roce"]
        node["links"] = [{"kind": kind, "up": True, "gbit_s": 200} for kind in kinds]
    assert ring_gbit_s({"device": "cuda", "nodes": nodes, "ranks": [{}] * 16}, "all") == 400
    assert math.isnan(ring_gbit_s({"device": "cuda", "nodes": nodes[:1], "ranks": [{}] * 2}, "all"))


def test_two_ranks_on_one_gpu_are_refused():
    places = [("a", "u1"), ("b", "u1"), ("b", "u2"), ("b", "u2")]
    ranks = [{"rank": i, "host": host, "gpu": {"uuid": u}} for i, (host, u) in enumerate(places)]
    refuse_shared_gpus(ranks[:3])
    with pytest.raises(RankError, match="ranks 2 and 3 on b"):
        refuse_shared_gpus(ranks)


def test_ports_are_read_from_sysfs(tmp_path):
    rdma, ethernet = ("state", "rate", "link_layer"), ("type", "speed", "operstate", "device")
    files = {
        "infiniband/mlx5_0/ports/1": (rdma, ["4: ACTIVE", "400 Gb/sec (4X NDR)", "InfiniBand"]),
        "infiniband/mlx5_1/ports/1": (rdma, ["1: DOWN", "40 Gb/sec", "Ethernet"]),
        "net/ens1": (ethernet, ["1", "25000", "up", ""]),
        "net/eth0": (ethernet, ["1", "10000", "up"]),
        "net/veth9": (ethernet, ["1", "10000", "up"]),
    }
    for folder, contents in files.items():
        (tmp_path / folder).mkdir(parents=True)
        for name, text in zip(*contents, strict=False):
            (tmp_path / folder / name).write_text(text + "\n")
    assert [tuple(link.values()) for link in hardware.links(tmp_path)] == [
        ("mlx5_0:1", "infiniband", True, 400),
        ("mlx5_1:1", "roce", False, 40),
        ("ens1", "ethernet", True, 25),
        ("eth0", "ethernet", True, None),
    ]


@pytest.mark.parametrize(
    ("nodes", "ranks", "groups", "gbit_s"),
    [(2, 16, "all", 3200), (2, 2, "all", 400), (2, 16, "rail", 400), (1, 8, "all", 3825)],
)
def test_the_link_rate_is_that_of_the_ports_that_the_ranks_use(nodes, ranks, groups, gbit_s):
    environment = {"device": "cuda", "nodes": cluster(nodes), "ranks": [{}] * ranks}
    assert ring_gbit_s(environment, groups) == gbit_s
