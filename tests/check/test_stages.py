"""Which nodes each stage of a check runs on, and at which size."""

from pathlib import Path

import pytest

from check.stages import HOSTS, health, pairs, problem, write
from rackbook.record.folder import RunFolder
from rackbook.suite import stages
from rackbook.suite.plan import Plan
from rackbook.suite.points import points
from rackbook.suite.settings import Setting


def next_of(name, preset="quick", **values):
    planned = points(stages.notebooks(), [Setting(*it) for it in values.items()], preset)
    plan = Plan(RunFolder(Path("run")), planned, is_check=True)
    return stages.next_point(plan, next(point for point in planned if point.name == name))


def step_of(name):
    point = next_of(name)
    return point and (point.name, point.parameters.get("exclude_nodes", []))


def test_with_a_slow_node_a_stage_runs_on_all_nodes_and_then_on_the_healthy_ones():
    health(), pairs(slow={"n3": 0.5})
    assert step_of("node_pairs") is None
    assert step_of("collectives") == ("collectives", [])
    write("collectives", HOSTS)
    assert step_of("collectives") == ("collectives-healthy", ["n3"])
    write("collectives-healthy", ["n1", "n2", "n4"])
    assert step_of("collectives") is None


def test_a_lost_node_is_left_out_of_the_retry_and_of_later_stages():
    write("node_health", HOSTS, [problem("launch-failed", "n2")], "failed", lost=["n2"])
    assert step_of("node_health") == ("node_health-retry1", ["n2"])
    write("node_health-retry1", ["n1", "n3", "n4"])
    assert (step_of("node_health"), step_of("training")) == (None, ("training", ["n2"]))


@pytest.mark.parametrize(("status", "later"), [("passed", ["n2"]), ("failed", [])])
def test_a_node_that_fails_twice_stays_out_only_if_the_stage_passes_without_it(status, later):
    for name, excluded in [("collectives", []), ("collectives-retry1", [])]:
        assert step_of("collectives") == (name, excluded)
        write(name, HOSTS, [problem("launch-failed", "n2")], "failed")
    assert step_of("collectives") == ("collectives-retry2", ["n2"])
    findings = [problem("launch-failed", "n1")] * (status == "failed")
    write("collectives-retry2", ["n1", "n3", "n4"], findings, status)
    assert (step_of("collectives"), step_of("training")) == (None, ("training", later))


def test_gpus_get_large_messages_and_a_real_model_unless_the_user_chose():
    health()
    assert next_of("collectives").parameters["max_bytes"] == 4 << 30
    assert next_of("collectives", max_bytes="1M").parameters["max_bytes"] == 1 << 20
    assert next_of("collectives", "full").parameters["max_bytes"] == 8 << 30
    assert next_of("training").parameters["model"] == "1B"
    assert next_of("training", model="8B").parameters["batch_size"] == 1


def test_the_link_rate_is_that_of_a_node_in_every_stage():
    result = health()
    result.environment["ranks"] = [{"host": host} for host in HOSTS * 8]
    result.save()
    rates = [
        next_of(it, link_gbit_s=3200).parameters["link_gbit_s"]
        for it in ("node_pairs", "collectives")
    ]
    assert rates == [400, 3200]
