"""Finding and explaining changes, in simulated nights."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rackbook
from nights import date_of, node, write_night
from rackbook.history import Period, answer, explain, find_changes, read_history
from rackbook.stats.change_points import segment
from support import ROOT, shown


def noisy(*levels, noise=0.01, seed=0):
    """Values from pairs of a level and its number of runs."""
    values = np.repeat(levels[::2], levels[1::2]).astype(float)
    return values * np.random.default_rng(seed).normal(1, noise, len(values))


def analyse(**period):
    history = read_history(Period(runs="runs", **period))
    found = find_changes(history.metrics, history)
    return found, {finding.code: finding for finding in explain(found)}


def write(values, name="own", first=0, **options):
    for night, value in enumerate(values, first):
        write_night(f"runs/{night}/{name}", night, {"c": value}, **options)


@pytest.mark.parametrize(
    ("levels", "steps", "outliers"),
    [
        ((100, 30), [], []),
        ((100, 15, 97, 15), [], []),  # inside the tolerance
        ((100, 27, 88, 3), [(27, False)], []),
        ((100, 10, 50, 1, 100, 19), [], [10]),
        ((100, 28, 50, 2), [], [28, 29]),
        ((100, 150, 80, 4, 100, 200), [(150, True), (154, False)], []),
        ((100, 10, 60, 10, 85, 10), [(10, False), (20, False)], []),  # a partial recovery
        ((100, 12, 40, 1, 85, 12), [(12, False)], [12]),
        ((100, 10, 60, 1, 100, 1, 85, 12), [(12, False)], [10]),
        ((0, 10, 2, 5), [(10, False)], []),
        ((40, 10, 0, 5), [(10, False)], []),
        ((0, 12), [], []),
    ],
)
def test_steps_and_outliers_of_one_series(levels, steps, outliers):
    found = segment(noisy(*levels), 0.05)
    assert [(step.position, step.has_returned) for step in found.steps] == steps
    assert list(found.outliers) == outliers


@pytest.mark.parametrize("runs", [3, 6, 12])
def test_a_fault_that_also_makes_the_results_erratic_is_a_change(runs):
    erratic = [50, 30, 65, 40, 70, 35, 55, 25, 60, 45, 68, 33][:runs]
    first, *_ = segment(np.append(noisy(100, 25), erratic), 0.05).steps
    assert (first.position, first.has_returned) == (25, False)


def test_a_slow_decline_is_found_although_no_night_stands_out():
    steps = segment(noisy(1, 60) * np.linspace(100, 80, 60), 0.05).steps
    assert steps and all(it.after < it.before and not it.has_returned for it in steps)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(st.floats(-1e12, 1e12), st.integers(1, 6)), min_size=6, max_size=12))
def test_any_series_gives_ordered_steps_within_its_range(levels):
    values = np.repeat(*zip(*levels, strict=True))
    steps = segment(values, 0.05).steps
    positions = [step.position for step in steps]
    assert positions == sorted(set(positions))
    for step in steps:
        assert 0 < step.plausible[0] <= step.position <= step.plausible[-1] < len(values)


def test_cases_and_notebooks_that_move_together_are_one_finding_that_names_what_else_changed():
    cases = {f"c{n}": noisy(100, 12, 88, 8, noise=0.03, seed=n) for n in range(60)}
    for night in range(20):
        late = night >= 12
        about = {
            "nodes": [node("n1"), node("n2", "580.1" if late else "570.86"), node(f"n{3 + late}")],
            "versions": {"nccl": "2.28" if late else "2.27", "torch": "2.9"},
            "variables": {"NCCL_IB_TC": "106"} if late else {},
        }
        rates = {case: values[night] for case, values in cases.items()}
        write_night(f"runs/{night}/a", night, rates, notebook="a", **about)
        write_night(f"runs/{night}/b", night + 0.01, {"c": 50 - 20 * late}, notebook="b", **about)
    found, _ = analyse()
    (finding,) = explain(found)
    assert (finding.level, finding.code) == ("problem", "regression")
    assert set(found.changes["date"]) == {date_of(12), date_of(12.01)}
    assert len(found.changes) > 55
    assert found.changes["ratio"].median() == pytest.approx(0.88, abs=0.01)
    assert all(word in finding.text for word in ("2.28", "NCCL_IB_TC", "580.1", "n3", "n4"))
    assert "torch" not in finding.text


@pytest.mark.parametrize(
    ("levels", "codes"),
    [
        ((100, 12), []),
        ((100, 5), ["too-few-runs"]),
        ((100, 6, 60, 1, 100, 5), ["outlier"]),
        ((100, 10, 60, 2), ["latest-run-worse"]),
        ((100, 8, np.nan, 3), ["no-value"]),
        ((100, 6, 130, 6), ["improvement"]),
        ((100, 5, 70, 4, 100, 4), ["improvement", "past-regression"]),
    ],
)
def test_what_is_not_a_lasting_regression(levels, codes):
    write(noisy(*levels))
    found, findings = analyse()
    assert list(findings) == codes
    assert answer(found).startswith("Inconclusive") == (codes == ["too-few-runs"])


def test_a_rising_time_is_a_regression_until_its_level_is_accepted():
    for night, value in enumerate(noisy(10, 6, 13, 6)):
        table = pd.DataFrame({"case": ["c"], "value": value, "better": "lower"})
        write_night(f"runs/{night}", night, table)
    assert list(analyse()[1]) == ["regression"]
    assert not analyse(since=str(date_of(6).date()))[1]
    assert not analyse(tolerance="40%")[1]
    for since in ("2030-01-01", "03/04/2026"):
        with pytest.raises(rackbook.Error, match=since):
            analyse(since=since)


@pytest.mark.parametrize(
    ("old", "new", "codes"),
    [
        ({"nodes": [node("a")]}, {"nodes": [node("a"), node("b")]}, []),
        ({"parameters": {"dtype": "int8"}}, {"parameters": {"dtype": "float32"}}, []),
        ({"parameters": {"env": {}}}, {"parameters": {"env": {"NCCL_ALGO": "Tree"}}}, []),
        (
            {"parameters": {"launches": 3}},
            {"parameters": {"launches": 5, "new": 1}},
            ["regression"],
        ),
        (
            {"parameters": {"logs": ["monday.log"]}, "imported": "a log"},
            {"parameters": {"logs": ["tuesday.log"]}, "imported": "a log"},
            ["regression"],
        ),
    ],
)
def test_only_settings_that_define_the_work_start_a_new_series(old, new, codes):
    write(noisy(100, 6), **old)
    write(noisy(50, 6), first=6, **new)
    assert list(analyse()[1]) == codes


def test_a_slow_node_is_named_and_stops_failing_the_history_once_it_is_gone():
    for name, levels in {"n1": (100, 12), "n2": (100, 6, 70, 6)}.items():
        write(noisy(*levels), name, point={"node": name}, nodes=[node(name)])
    assert analyse()[1]["regression"].subjects == ["n2"]
    write([100], "n1", first=30, point={"node": "n1"}, nodes=[node("n1")])
    assert list(analyse()[1]) == ["discontinued"]


def test_the_command_exits_3_and_counts_each_night_once(tmp_path, cli, spawn):
    for night, level in enumerate(noisy(100, 5, 60, 1, 100, 4, 80, 5)):
        launches = pd.DataFrame({"case": "<b>$x$", "launch": range(9), "value": level})
        launches = pd.concat(
            [launches.assign(subject="n1", value=100), launches.assign(subject="n2")]
        )
        write_night(f"outputs/{night}/own", night, launches)
    (tmp_path / "outputs/3/own/result.json").write_text("")
    spawn(*shown("history.md", "rackbook history")).finish(3)
    (folder,) = tmp_path.glob("outputs/*/history")
    result = rackbook.load(folder)
    assert [it.code for it in result.findings] == ["regression", "skipped-run", "outlier"]
    (change,) = result.tables["changes"].itertuples()
    assert (change.date, change.notebook, change.subject) == (date_of(10), "own", "n2")
    assert change.ratio == pytest.approx(0.8, abs=0.02)
    assert list(result.tables["series"]["runs"]) == [14, 14]
    assert "<b>$x$" not in result.folder.report.read_text()
    assert "absent" in cli("history", "absent").finish(2).output


def test_the_scrontab_entry_measures_and_then_reads_the_history(tmp_path, spawn):
    """The test bed has no scrontab, so a shell runs the entry, as Slurm's batch script does."""
    *_, entry = (ROOT / "examples/rackbook.scrontab").read_text().splitlines()
    command = re.fullmatch(r"0 2 \* \* \* (.+)", entry)[1]
    small = "-p collectives=all_reduce -p sizes=1K -p launches=1 -p ranks_per_node=1"
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/rackbook").symlink_to(Path(sys.executable).with_name("rackbook"))
    script = command.replace("--preset full", f"--preset full {small}")
    spawn("sh", "-c", script, env={"PATH": os.defpath}).finish(0)
    (history,) = map(rackbook.load, tmp_path.glob("history/*/history"))
    assert [it.code for it in history.findings] == ["too-few-runs"]
    assert set(history.tables["series"]["notebook"]) == {"collectives"}


def test_a_drop_that_could_be_noise_among_several_cases_is_only_possible():
    for night, value in enumerate([100, 104, 96, 103, 97, 102, 98, 100, 89, 93, 88]):
        write_night(f"runs/{night}/own", night, {"c": value, "d": 100, "e": 100})
    found, codes = analyse()
    assert (len(found.changes), len(found.possible)) == (0, 1)
    assert codes["possible-regression"].level == "warning"
