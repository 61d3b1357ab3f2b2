"""Racks whose nodes share an NVLink domain, as in a GB200 NVL72. All of this is simulated."""

from contextlib import nullcontext
from itertools import combinations
from types import SimpleNamespace

import pandas as pd
import pytest

from fabric import names, simulate, slow_nodes
from rackbook.launch.cluster import Cluster
from rackbook.node_pairs import (
    Survey,
    answer,
    explain,
    from_logs,
    link_table,
    measure,
    metrics,
    plot_map,
)


def rack_of(node):
    return (int(node[4:]) - 1) // 18


def alarms(verdicts):
    return [(found.code, found.subjects) for found in explain(verdicts) if found.level != "info"]


@pytest.mark.parametrize(("count", "mode"), [(36, "all"), (36, "auto"), (18, "auto"), (55, "auto")])
def test_healthy_racks_have_no_boundary(count, mode):
    verdicts = simulate(count, mode=mode, rack=18)
    assert alarms(verdicts) == alarms(link_table(verdicts)) == []
    medians = metrics(verdicts).query("case.str.endswith('median pair')")
    expected = {"NVLink median pair": 700} | ({"median pair": 50} if count > 18 else {})
    assert medians.set_index("case")["value"].to_dict() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("mode", ["all", "screen"])
@pytest.mark.parametrize("on_nvlink", [False, True])
def test_a_node_that_is_slow_on_only_one_fabric_is_named(mode, on_nvlink):
    def share(a, b, *_):
        return slow_nodes({"node7"})(a, b) if (rack_of(a) == rack_of(b)) == on_nvlink else 1

    verdicts = simulate(36, share, mode=mode, rack=18)
    assert (alarms(verdicts), verdicts.excluded) == ([("slow-node", ["node7"])], ["node7"])
    assert ("NVLink" in explain(verdicts)[0].text) == on_nvlink


def test_a_rack_with_slow_nvlink_is_a_lead():
    verdicts = simulate(36, lambda a, b, *_: 0.7 if rack_of(a) else 1, mode="screen", rack=18)
    assert "domain of node19" in answer(verdicts)


def test_domains_that_are_no_faster_than_the_network_are_a_warning():
    verdicts = simulate(36, lambda a, b, *_: 1 / 14 if rack_of(a) == rack_of(b) else 1, rack=18)
    assert alarms(verdicts) == [("nvlink-unused", [])]


def test_the_map_gives_both_fabrics_the_healthy_color():
    (cells,) = plot_map(simulate(20, mode="screen", rack=18)).axes[0].collections
    assert 90 < cells.get_array().min() < cells.get_array().max() < 110


@pytest.mark.parametrize("is_probed", [True, False])
@pytest.mark.parametrize("env", [{}, {"NCCL_MNNVL_ENABLE": "1"}])
def test_the_network_is_measured_unless_the_user_turns_nvlink_on(monkeypatch, env, is_probed):
    monkeypatch.setenv("NCCL_MNNVL_ENABLE", "2")  # as a site's profile may set it
    job = SimpleNamespace(env=env, timeout=60)
    cluster = Cluster.__new__(Cluster)
    cluster.job, cluster.site = job, SimpleNamespace(env={})
    cluster.launcher = SimpleNamespace(default_env={})

    def launch(worker, arguments, env):
        uses_nvlink = cluster.variables(env)["NCCL_MNNVL_ENABLE"] != "0"
        assert len(set(arguments["domains"].values())) == (2 if uses_nvlink and is_probed else 0)
        return simulate(36, mode="auto", rack=18 * uses_nvlink).samples.loc[:, :"error"]

    nodes = [
        {"host": node, "gpus": [{"name": "NVIDIA GB200"}], "links": [], "gpus_on_bus": 1}
        | ({"nvlink_domain": f"rack {rack_of(node)}"} if is_probed else {})
        for node in names(36)
    ]
    run = SimpleNamespace(job=job, launch=launch, hardware="NVIDIA GB200", measuring=nullcontext)
    run.environment = {"device": "cuda", "nodes": nodes}
    run.cluster, run.raise_if_failed = lambda: cluster, lambda: None
    verdicts = measure(Survey(link_gbit_s=400), run)
    assert (alarms(verdicts), verdicts.samples["nvlink"].any()) == ([], bool(env))
    assert verdicts.healthy_gb_s == pytest.approx(50, rel=0.02)


def imported(rate, collective="sendrecv", ranks=2, gpu="NVIDIA GB200", count=22):
    """The verdicts of a table like that of `read_runs`."""
    pairs = list(combinations(names(count), 2))
    runs = pd.DataFrame({"source": list(map("_".join, pairs)), "hosts": pairs})
    runs["average_gb_s"] = [rate(*pair) for pair in pairs]
    runs["busbw_gb_s"] = [{1 << 30: value} for value in runs["average_gb_s"]]
    about = {"collective": collective, "ranks": ranks, "gpu": gpu, "section": 0, "error": ""}
    return from_logs(runs.assign(**about, wrong=False, complete=True))


def racks(inside, between):
    return lambda a, b: inside if rack_of(a) == rack_of(b) else between


@pytest.mark.parametrize(
    ("rates", "setup", "codes"),
    [
        ((650, 48), {"count": 36}, []),
        ((840, 340), {"collective": "all_reduce", "ranks": 8}, []),
        ((48, 24), {}, ["slow-boundary"]),
        ((190, 90), {"collective": "all_reduce", "ranks": 8}, ["slow-boundary"]),
        ((480, 150), {"collective": "all_reduce", "ranks": 16, "gpu": "H100"}, ["slow-boundary"]),
        ((650, 48), {"count": 19}, ["outside-nvlink-domain"]),
    ],
)
def test_logs_show_a_domain_only_by_rates_that_no_network_reaches(rates, setup, codes):
    assert [code for code, _ in alarms(imported(racks(*rates), **setup))] == codes


def test_logs_show_a_slow_node_inside_a_domain():
    verdicts = imported(lambda a, b: racks(650 * slow_nodes({"node2"})(a, b), 48)(a, b))
    assert alarms(verdicts) == [("slow-node", ["node2"])]
