"""Ranking the points of a sweep, and confirming the winner. The timings are simulated."""

import html
import random
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import rackbook
from rackbook.record import tables
from rackbook.record.folder import RunFolder
from rackbook.record.secrets import Secrets
from rackbook.stats.ranking import Case, ranks
from rackbook.suite import catalog, execute, index, interleave, runner, settings
from rackbook.suite.plan import Plan
from rackbook.suite.points import points
from support import ROOT, shown, write_notebook

PARAMETERS = "env = {}\nlaunches = 5\nsize = 1"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Run a sweep whose kernel is replaced by `worker(result)`, which gives each size's time."""
    notebook = catalog.read(write_notebook(tmp_path / "own.ipynb", parameters=PARAMETERS))
    monkeypatch.setattr(index, "_add_sweeps", lambda *_: None)  # plots take most of the time
    monkeypatch.setattr(index, "_add_interleaved", lambda *_: None)
    monkeypatch.setattr(execute, "write_report", lambda _: None)

    def run(worker, *sweeps, fixed=(), noise=0.01, interleaved=False):
        draw = random.Random(0)

        def kernel(point, folder, *_):
            result = execute.begin(point, folder)
            times = worker(result)
            rows = [
                {"x": 1024 << at, "launch": launch, "value": time * draw.gauss(1, noise)}
                for launch in range(point.parameters["launches"])
                for at, time in enumerate(times)
            ]
            if rows:
                table = pd.DataFrame(rows).assign(case="step", metric="t", unit="s", better="lower")
                tables.save(folder, "metrics", table, Secrets({}))
            result.end(*(["passed"] if rows else ["failed", "it crashed."]))
            result.save()
            return result

        monkeypatch.setattr(execute, "execute", kernel)
        monkeypatch.setattr(interleave, "execute", kernel)
        given = [settings.Setting(key, values, swept=True) for key, values in sweeps]
        given += settings.from_options(fixed)
        planned = points([notebook], given, "quick", interleave=interleaved)
        plan = Plan(RunFolder(tmp_path / "o"), planned, interleave=interleaved)
        runner.run_points(plan, plan.points, lambda _: None)
        return plan, {found.code: found.subjects for found in plan.write_index()}

    return run


def knob(*values):
    return "env", [{}, *({"KNOB": value} for value in values)]


def by_knob(**times):
    return lambda result: times.get(result.parameters["env"].get("KNOB"), [100, 100])


def lines_to_use():
    return html.unescape("".join(re.findall("<pre>(.*?)</pre>", page_text(), re.S)))


def page_text():
    return Path("o/index.html").read_text()


def confirmations():
    return [rackbook.load(path) for path in sorted(Path("o").glob("*-confirmation-*"))]


def test_ranks_mark_ties_and_losers_in_each_case():
    small, large = Case("small", "time", "lower"), Case("large", "rate", "higher")

    def near(level):
        return [level * share for share in (0.99, 1, 1.01, 1.005, 0.995)]

    ranked = ranks(
        {
            "a": {small: near(10), large: near(100)},
            "b": {small: near(10.1), large: near(150)},
            "c": {small: near(13), large: [149]},
        }
    )
    assert ranked[["setting", "rank", "standing"]].values.tolist() == [
        *(["a", 1, "best"], ["b", 2, "tied"], ["c", 3, "worse"]),
        *(["b", 1, "best"], ["c", 2, "unknown"], ["a", 3, "worse"]),
    ]
    assert ranked["ratio"][2] == pytest.approx(1.3)


def test_settings_that_perform_alike_are_tied_and_the_default_stays(sweep):
    plan, found = sweep(by_knob(), knob(*"abcdef"), noise=0.03)
    assert (list(found), lines_to_use(), plan.exit_status()) == (["default-is-best"], "", 0)
    assert set(pd.read_csv("o/tables/ranking.csv")["standing"]) == {"best", "tied"}


def test_a_lucky_winner_is_not_recommended(sweep):
    _, found = sweep(
        lambda r: [70, 70] if r.point == {"env": {"KNOB": "b"}} else [100, 100], knob(*"ab")
    )
    assert (found, lines_to_use()) == ({"default-is-best": ["KNOB=b"]}, "")
    assert [len(it.tables["metrics"]) for it in confirmations()] == [10, 10]


def test_a_gain_within_the_noise_is_not_confirmed(sweep):
    _, found = sweep(by_knob(a=[80, 80]), knob("a"), noise=0.25, fixed=["launches=3"])
    assert (list(found), lines_to_use()) == (["not-confirmed"], "")


@pytest.mark.parametrize(("default", "lines"), [(100, "export NCCL_ALGO=Tree"), (50, "")])
def test_a_default_that_the_sweep_lacks_is_measured_in_the_confirmation(sweep, default, lines):
    def worker(result):
        return [{"Ring": 90, "Tree": 70, None: default}[result.parameters["env"].get("NCCL_ALGO")]]

    sweep(worker, ("NCCL_ALGO", ["Ring", "Tree"]), fixed=["NCCL_IB_HCA=mlx5"])
    assert lines_to_use() == lines
    assert confirmations()[1].parameters["env"] == {"NCCL_IB_HCA": "mlx5"}


def test_a_setting_that_fails_is_wrong_or_has_no_effect_is_reported_and_passed_over(sweep):
    faults = {
        "wrong": rackbook.Finding("problem", "wrong-values", "The sums are wrong."),
        "unused": rackbook.Finding("warning", "no-effect", "Gloo ignores it.", ["KNOB"]),
    }

    def worker(result):
        if fault := faults.get(result.parameters["env"].get("KNOB")):
            result.add(fault)
        return by_knob(wrong=[1, 1], unused=[1, 1], crash=[], good=[80, 80])(result)

    _, found = sweep(worker, knob("wrong", "unused", "crash", "good"))
    assert found["setting-excluded"] == ["KNOB=wrong", "KNOB=unused", "KNOB=crash"]
    assert lines_to_use() == "export KNOB=good"


def test_nothing_is_confirmed_if_no_setting_has_an_effect(sweep):
    def worker(result):
        result.add(rackbook.Finding("warning", "no-effect", "Gloo ignores it.", ["NCCL_ALGO"]))
        return [1 + len(result.parameters["env"]["NCCL_ALGO"])]

    _, found = sweep(worker, ("NCCL_ALGO", ["Ring", "NVLSTree"]))
    assert (list(found), confirmations()) == (["nothing-ranked", "setting-excluded"], [])


def test_a_winner_that_goes_wrong_in_its_confirmation_is_a_problem(sweep):
    def worker(result):
        if result.parameters["env"] and not result.point:
            result.add(rackbook.Finding("problem", "wrong-values", "The sums are wrong."))
        return by_knob(a=[50, 50])(result)

    plan, found = sweep(worker, knob("a"))
    assert (list(found), lines_to_use(), plan.exit_status()) == (["not-confirmed"], "", 3)


def test_a_gain_at_one_size_does_not_excuse_a_loss_at_another(sweep):
    _, found = sweep(by_knob(a=[120, 50]), knob("a"))
    assert (found, confirmations()) == ({"trade-off": ["KNOB=a"]}, [])


def test_each_workload_gets_its_own_winner_and_a_value_stays_one_word_in_a_shell(sweep):
    value = "<b>a b;$(false)'"

    def worker(result):
        return [70 if result.parameters["env"] and result.parameters["size"] == 2 else 100]

    _, found = sweep(worker, knob(value), ("size", ["1", "2"]))
    assert list(found) == ["default-is-best", "best-setting"]
    assert "<b>a" not in page_text()
    script = f'{lines_to_use()}; printf %s "$KNOB"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == value


@pytest.mark.parametrize(("interleaved", "lines"), [(False, ""), (True, "-p size=2")])
def test_a_parameter_is_ranked_but_recommended_only_if_interleaved(sweep, interleaved, lines):
    sweep(lambda r: [1 / r.parameters["size"]], ("size", ["1", "2"]), interleaved=interleaved)
    assert lines_to_use() == lines
    assert list(pd.read_csv("o/tables/ranking.csv")["setting"]) == ["size=2", "size=1"]


def test_the_known_best_setting_is_confirmed_by_real_kernels(tmp_path, cli):
    body = """
import random, pandas as pd, rackbook
run = rackbook.start("own")
level = {"1": 120, "2": 60}.get(env.get("OMP_NUM_THREADS"), 100)
print(level, file=open("order.txt", "a"), flush=True)
values = [level * random.uniform(1, 1.01) for _ in range(launches)]
table = pd.DataFrame({"value": values, "launch": range(launches), "case": "step"})
run.save("metrics", table.assign(metric="time_us", unit="µs", better="lower"))
"""
    write_notebook(tmp_path / "own.ipynb", body, parameters="env = {}\nlaunches = 3")
    done = cli("run", "own", "--sweep", "OMP_NUM_THREADS=1,2", "--out", "o").finish(0)
    order = "120 60  100 60 60 100 100 60 60 100 100 60"
    assert (tmp_path / "order.txt").read_text().split() == order.split()
    assert "`OMP_NUM_THREADS=2`" in done.output
    assert lines_to_use() == "export OMP_NUM_THREADS=2"


def test_the_nccl_sweep_starts_with_the_default_and_never_enables_ll128(tmp_path, spawn):
    given = list(settings.from_file(ROOT / "examples/nccl-sweep.yaml"))
    variables = [
        it.parameters["env"] for it in points(catalog.select(["collectives"]), given, "quick")
    ]
    assert variables[0] == {}
    protocols = {env["NCCL_PROTO"] for env in variables if "NCCL_PROTO" in env}
    assert protocols == {"^LL128", "Simple"}
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = spawn(*shown("tuning.md", "nccl-sweep.yaml")).finish(0).output
    assert (script.count("#!/bin/bash"), script.count(" collectives-env=")) == (1, len(variables))
