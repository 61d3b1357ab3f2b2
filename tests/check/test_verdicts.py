"""Merging symptoms into faults, and pricing them."""

import shutil

import pytest
from pytest import approx

import rackbook
from check.stages import HOSTS, collectives, health, judge, pairs, problem, training, write
from rackbook.check import answer, explain, save_files, show_faults, tables_of

REST = ["n1", "n2", "n4"]


def healthy():
    health(), pairs(), collectives()
    return training()


def outcome():
    diagnosis, costs, _ = judge()
    tables = tables_of(diagnosis, costs)
    (verdict,) = tables["verdict"].itertuples()
    assert answer(diagnosis, costs).startswith(verdict.verdict.upper())
    levels = {finding.level for finding in explain(diagnosis, costs)}
    assert (
        levels == {"pass": set(), "fail": {"problem"}, "inconclusive": {"warning"}}[verdict.verdict]
    )
    unwell = tables["nodes"].query("verdict != 'ok'")
    return verdict, tables["faults"], dict(zip(unwell["node"], unwell["verdict"], strict=True))


def test_a_healthy_cluster_passes():
    step_ms = healthy()
    verdict, faults, nodes = outcome()
    assert (verdict.verdict, len(faults), nodes) == ("pass", 0, {})
    assert verdict.step_ms == verdict.healthy_step_ms == step_ms


@pytest.mark.parametrize("stage", ["node_health", "node_pairs", "collectives", "training"])
@pytest.mark.parametrize("status", ["absent", "skipped", "failed", "interrupted"])
def test_a_stage_that_did_not_finish_never_gives_a_pass(stage, status):
    healthy()
    shutil.rmtree(f"run/{stage}")
    if status != "absent":
        write(stage, HOSTS, status=status)
    assert outcome()[0].verdict == "inconclusive"


def test_a_node_that_a_stage_left_out_is_not_checked():
    healthy(), pairs(REST)
    verdict, _, nodes = outcome()
    assert (verdict.verdict, nodes) == ("inconclusive", {"n3": "not_checked"})


def test_a_slow_link_with_its_slow_collectives_and_step_is_one_fault():
    repaired_ms = healthy()
    pairs(slow={"n3": 0.05}), collectives(gb_s=19), collectives(REST, name="collectives-healthy")
    now_ms, rest_ms = training(gb_s=19), training(REST, name="training-healthy")
    verdict, faults, nodes = outcome()
    assert (verdict.verdict, nodes) == ("fail", {"n3": "bad"})
    assert (verdict.step_ms, verdict.healthy_step_ms) == (now_ms, approx(repaired_ms, rel=0.01))
    assert (verdict.step_basis, verdict.healthy_step_basis) == ("measured", "forecast")
    (fault,) = faults.itertuples()
    assert fault.cause == "network"
    assert fault.lost_gpu_hours_per_day == approx(32 * 24 * (1 - repaired_ms / now_ms), rel=0.01)
    assert fault.gain_of_excluding == approx(3 / rest_ms / (4 / now_ms))


def test_a_slow_node_does_not_hide_a_network_that_is_slow_everywhere():
    healthy(), pairs(slow={"n3": 0.5})
    collectives(gb_s=20), collectives(REST, 40, "collectives-healthy")
    training(gb_s=20), training(REST, 40, name="training-healthy")
    faults = outcome()[1]
    assert sorted(faults["node"].fillna("cluster")) == ["cluster", "n3"]


def test_two_faults_are_ordered_by_cost_and_a_slightly_slow_node_is_worth_keeping():
    repaired_ms, slow = healthy(), {"n1": 0.9}
    health(slow=slow), pairs(slow={"n3": 0.05}), collectives(gb_s=19), training(gb_s=19, slow=slow)
    collectives(["n2", "n4"], name="collectives-healthy")
    training(["n2", "n4"], name="training-healthy")
    verdict, faults, nodes = outcome()
    assert nodes == {"n1": "bad", "n3": "bad"}
    assert faults[["node", "cause"]].to_numpy().tolist() == [["n3", "network"], ["n1", "compute"]]
    assert faults["gain_of_excluding"][0] > 1 > faults["gain_of_excluding"][1]
    assert faults["lost_gpu_hours_per_day"][1] == approx(32 * 24 * 0.1, rel=0.05)
    assert verdict.healthy_step_ms == approx(repaired_ms, rel=0.01)


def test_a_node_that_died_costs_its_gpus_and_no_other_node_is_blamed():
    health(), pairs()
    write("collectives", HOSTS, [problem("launch-failed", "n3", 16)], "failed", lost=["n3"])
    collectives(REST, name="collectives-retry1"), training(REST)
    verdict, faults, nodes = outcome()
    assert (verdict.verdict, nodes) == ("fail", {"n3": "bad"})
    assert faults[["cause", "lost_gpu_hours_per_day"]].to_numpy().tolist() == [["down", 8 * 24]]


def test_a_failure_that_may_be_in_software_only_makes_a_node_suspect():
    healthy()
    write("collectives", HOSTS, [problem("launch-failed", "n2", 8)], "failed")
    verdict, _, nodes = outcome()
    assert (verdict.verdict, nodes) == ("inconclusive", {"n2": "suspect"})


def test_the_files_beside_the_page_have_the_exclusion_and_a_command_and_text_stays_text():
    healthy(), pairs(slow={"n3": 0.05})
    result = write("collectives", HOSTS, [problem("wrong-<b>values")])
    result.environment["versions"] = {"nccl": "2.27.3"}
    result.save()
    diagnosis, costs, run = judge()
    save_files(diagnosis, costs, run)
    assert (run.folder / "exclude.txt").read_text() == "--exclude=n3\n"
    ticket = (run.folder / "ticket.md").read_text()
    assert "rackbook run node_pairs" in ticket and "--nodelist=n3,n1,n2,n4" in ticket
    assert "nccl: 2.27.3" in ticket
    assert all(line.startswith("    ") for line in ticket.splitlines() if "<b>" in line)
    page = show_faults(diagnosis, costs)._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page


@pytest.mark.parametrize("hosts", [["n1", "n2"], []], ids=["other nodes", "only a forecast"])
def test_faults_that_the_training_run_did_not_have_are_forecast(hosts):
    slowed_ms, repaired_ms = training(gb_s=19, slow={"n4": 0.8}), healthy()
    health(slow={"n4": 0.8}), pairs(slow={"n3": 0.05}), training(hosts or HOSTS)
    run = rackbook.load("run/training")
    run.environment["hosts"] = hosts
    run.save()
    verdict = outcome()[0]
    assert (verdict.step_ms, verdict.step_basis) == (approx(slowed_ms, rel=0.01), "forecast")
    assert verdict.healthy_step_ms == approx(repaired_ms, rel=0.01)


def add(stage, finding):
    result = rackbook.load(f"run/{stage}")
    result.add(finding)
    result.save()


@pytest.mark.parametrize("stage", [pairs, collectives, training])
def test_a_stage_that_ran_on_single_nodes_has_not_checked_the_cluster(stage):
    healthy(), stage(["n1"])
    assert outcome()[0].verdict == "inconclusive"


@pytest.mark.parametrize(
    ("stage", "code", "level", "verdict", "causes"),
    [
        ("collectives", "slow-start", "warning", "pass", []),
        ("node_health", "all-slow", "warning", "pass", []),
        ("collectives", "below-usual", "warning", "inconclusive", []),
        ("collectives", "slow-repeats", "warning", "inconclusive", []),
        ("node_health", "all-slow", "problem", "fail", ["compute"]),
        ("node_pairs", "all-slow", "problem", "fail", ["network"]),
        ("collectives", "test-failed", "problem", "fail", ["network"]),
        ("node_pairs", "failed-pair", "problem", "fail", ["down"]),
    ],
)
def test_findings_about_the_whole_cluster(stage, code, level, verdict, causes):
    healthy(), add(stage, problem(code, level=level))
    row, faults, _ = outcome()
    assert (row.verdict, faults["cause"].tolist()) == (verdict, causes)
    assert not (faults["lost_gpu_hours_per_day"] > 0).any()


def test_a_slow_node_does_not_explain_wrong_values():
    healthy(), health(slow={"n3": 0.85}), collectives(REST, name="collectives-healthy")
    add("collectives", problem("wrong-values"))
    assert sorted(outcome()[1]["cause"]) == ["compute", "wrong"]


def test_a_slow_node_that_then_dies_in_training():
    healthy(), health(slow={"n3": 0.85}), shutil.rmtree("run/training")
    write("training", HOSTS, [problem("launch-failed", "n3")], "failed", lost=["n3"])
    training(REST, name="training-retry1")
    assert outcome()[1][["node", "cause"]].to_numpy().tolist() == [["n3", "down"]]


def test_a_missing_gpu_is_not_called_a_dead_node():
    found = [problem("gpu-missing", "n3"), problem("launch-failed", "n3")]
    write("node_health", HOSTS, found, "failed"), pairs(REST), collectives(REST), training(REST)
    verdict, faults, _ = outcome()
    assert faults[["node", "cause"]].to_numpy().tolist() == [["n3", "gpu"]]
    assert verdict.lost_gpu_hours_per_day >= 8 * 24


def test_a_fault_that_the_pairs_cannot_see_is_priced_from_the_two_training_runs():
    repaired_ms = healthy()
    write("node_health", HOSTS, [problem("nvlink-down", "n3")], exclude=["n3"])
    now_ms, _ = training(gb_s=19), training(REST, name="training-healthy")
    (hours,) = outcome()[1]["lost_gpu_hours_per_day"]
    assert hours == approx(32 * 24 * (1 - repaired_ms / now_ms), rel=0.01)


def test_on_kubernetes_the_exclusion_is_a_node_affinity():
    healthy(), pairs(slow={"n3": 0.05}), training(gb_s=19)
    result = rackbook.load("run/node_health")
    result.environment["launcher"] = "kubernetes"
    result.save()
    diagnosis, costs, run = judge()
    save_files(diagnosis, costs, run)
    for text in (explain(diagnosis, costs)[0].text, (run.folder / "ticket.md").read_text()):
        assert "NotIn [n3]" in text and "--exclude" not in text
    assert '["n3"]' in (run.folder / "exclude.yaml").read_text()


def test_with_three_faults_the_answer_counts_the_nodes_and_the_page_gives_the_joint_cost():
    healthy()
    hosts, slow = [*HOSTS, "n5"], {"n1": 0.8, "n2": 0.7}
    health(hosts, slow), pairs(hosts, {"n3": 0.05}), collectives(hosts, 19)
    training(hosts, 19, slow), training(["n4", "n5"], name="training-healthy")
    diagnosis, costs, _ = judge()
    assert "3 of 5 nodes" in answer(diagnosis, costs)
    hours = [cost.lost_hours_per_day for cost in costs.faults.values()]
    assert max(hours) <= costs.lost_hours_per_day < sum(hours)
    assert "n1, n2 and n3" in show_faults(diagnosis, costs).together
