"""`rackbook check --from`, with the real notebook."""

from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import expect

import rackbook
from check.stages import HOSTS, collectives, health, pairs, training, write
from support import shown, write_result


def test_the_page_of_a_fail_shows_the_verdict_and_the_fault_on_its_first_screen(
    tmp_path, spawn, page
):
    health(), pairs(slow={"n3": 0.05}), collectives(gb_s=19), training(gb_s=19)
    command = shown("check.md", "--from", {"outputs/monday": "run", "outputs/logs": "run/training"})
    spawn(*command, "--out", "o").finish(3)
    page.context.set_offline(True)
    page.goto((tmp_path / "o/check/report.html").as_uri())
    expect(page.locator("h1 + .answer")).to_contain_text("FAIL: n3")
    expect(page.locator(".fault")).to_have_count(1)
    expect(page.locator(".fault h3")).to_be_in_viewport()
    expect(page.locator("img")).to_have_count(2)
    assert pd.read_csv(tmp_path / "o/check/tables/verdict.csv")["verdict"].tolist() == ["fail"]


@pytest.mark.parametrize(
    ("rule", "status", "junit"),
    [
        ("step time_us <= 9", 0, []),
        ("step time_us <= 1", 3, ["failure"]),
        ("a b < 1", 4, ["error"] * 2),
    ],
)
def test_a_rule_joins_the_verdict_and_the_judged_runs_stay_unchanged(
    tmp_path, cli, rule, status, junit
):
    health(), pairs(), collectives(), training()
    metrics = write_result("own", {"step": [5]}).tables["metrics"]
    before = write("node_health-2", HOSTS, metrics=metrics).folder.result.read_text()
    cli("check", "--from", "run", "--expect", rule, "--junit", "j.xml", "--out", "o").finish(status)
    verdict = rackbook.load(tmp_path / "o/check").tables["verdict"]["verdict"].item()
    assert verdict == {0: "pass", 3: "fail", 4: "inconclusive"}[status]
    tags = [element.tag for element in ElementTree.parse(tmp_path / "j.xml").iter()]
    assert [tag for tag in tags if tag in ("failure", "error")] == junit
    assert (tmp_path / "run/node_health-2/result.json").read_text() == before


def test_real_logs_with_a_disabled_network_fail(tmp_path, cli, real_logs):
    (log,) = real_logs.rglob("gh200_2nodes_slingshot_disabled_slow.log")
    cli("run", "collectives", "-p", f"logs={log}", "-p", "link_gbit_s=800", "--out", "a").finish(3)
    cli("check", "--from", "a", "--out", "o").finish(3)
    assert rackbook.load(tmp_path / "o/check").tables["faults"]["cause"].tolist() == ["network"]


@pytest.mark.parametrize(
    "arguments", ["--from", "run", "--from absent", "--from run --slurm", "-p runs"]
)
def test_bad_usage_exits_2(tmp_path, cli, arguments):
    health()
    cli("check", *arguments.split(), "--out", "o").finish(2)
    assert not (tmp_path / "o").exists()


def test_the_check_of_a_cluster_is_one_job_that_outlives_a_node(spawn):
    script = spawn(*shown("check.md", "--dry-run")).finish(0).output.splitlines()
    assert {"#SBATCH --no-kill", "#SBATCH --nodes=32"} <= set(script)
    assert script.count("#!/bin/bash") == 1
