import json
import re
from xml.etree import ElementTree

import pandas as pd
import pytest

import rackbook
from rackbook import Finding, collectives
from rackbook.change import Sides, answer, compare_runs, explain
from support import ROOT, nccl_log, saturating, write_result

STEADY, SLOWER, FASTER, WILD = [100, 101, 99], [130, 131, 129], [70, 71, 70], [50, 100, 190]


def changed():
    change = compare_runs(Sides(before="a", after="b"))
    return change, explain(change)


def codes(findings, level):
    return [found.code for found in findings if found.level == level]


def test_each_case_gets_its_verdict_with_the_worst_first():
    after = {"same": STEADY, "fast": FASTER, "wild": WILD, "slow": SLOWER, "slowest": [200] * 3}
    write_result("a/own", dict.fromkeys([*after, "gone"], STEADY))
    write_result("b/own", after | {"new": STEADY})
    change, findings = changed()
    assert list(
        zip(change.cases["case"], change.cases["verdict"].fillna(change.cases["note"]), strict=True)
    ) == [
        ("slowest", "worse"),
        ("slow", "worse"),
        ("wild", "inconclusive"),
        ("same", "same"),
        ("fast", "better"),
        ("gone", "only before"),
        ("new", "only after"),
    ]
    assert change.cases["ratio"][1] == pytest.approx(1.3, abs=0.001)
    assert (findings[0].code, findings[0].subjects) == ("regression", ["slowest", "slow"])
    assert codes(findings, "warning") == ["inconclusive", "one-side-only", "one-side-only"]


@pytest.mark.parametrize(
    ("after", "start"), [(SLOWER, "Yes"), (FASTER, "Yes"), (STEADY, "No"), (WILD, "Inconclusive")]
)
def test_the_answer_follows_the_verdict_and_never_hides_a_problem(after, start):
    write_result("a/own", {"step": STEADY})
    write_result("b/own", {"step": after})
    assert answer(changed()[0]).startswith(start)
    assert "problem" not in answer(changed()[0])
    write_result("b/own", {"step": after}, findings=[Finding("problem", "wrong-values", "Bad.")])
    assert "problem" in answer(changed()[0])


def test_incomplete_rows_get_no_verdict_and_a_run_that_broke_is_a_problem():
    write_result("a/own", {"cut": STEADY, "whole": STEADY})
    rows = write_result("b/own", {"cut": SLOWER, "whole": STEADY}).tables["metrics"]
    write_result("b/own", rows.assign(complete=rows["case"] != "cut"), status="failed")
    change, findings = changed()
    assert change.cases.set_index("case")["verdict"].dropna().to_dict() == {"whole": "same"}
    assert codes(findings, "problem") == ["incomplete-run", "no-figure"]


def test_the_ranks_of_one_launch_are_not_taken_for_launches():
    write_result("a/own", {"step": STEADY})
    rows = write_result("b/own", {"step": SLOWER * 9}).tables["metrics"]
    write_result("b/own", rows.assign(launch=0))
    change, findings = changed()
    assert change.cases[["verdict", "launches_needed"]].values.tolist() == [["inconclusive", 5]]
    assert findings[0].code == "too-few-launches"


@pytest.mark.parametrize(
    "other", [{"device": "cuda"}, {"ranks": [{}] * 4}, {"parameters": {"engine": "nccl-tests"}}]
)
@pytest.mark.parametrize("after", [STEADY, SLOWER])
def test_unlike_runs_say_so_before_anything_else(other, after):
    usual = {"device": "cpu", "ranks": [{}] * 2, "parameters": {"engine": "torch"}}
    write_result("a/own", {"step": STEADY}, **usual)
    write_result("b/own", {"step": after}, **usual | other)
    assert changed()[1][0].code == "unlike-runs"


def test_what_differed_is_listed():
    for side, value in (("a", "1"), ("b", "2")):
        node = {"host": f"n{value}", "cpu": "X", "cores": 2, "gpus": [], "links": []}
        write_result(
            f"{side}/own",
            {"step": STEADY},
            parameters={"size": value, "seed": 0},
            versions={"nccl": value, "torch": "2"},
            variables={"NCCL_ALGO": value},
            nodes=[node | {"nvlink_gbit_s": []}],
        )
    assert changed()[0].differences[["kind", "name", "after"]].values.tolist() == [
        ["parameter", "size", "2"],
        ["variable", "NCCL_ALGO", "2"],
        ["version", "nccl", "2"],
        ["hardware", "hosts", "n2"],
    ]


def test_equal_figures_hide_neither_a_new_problem_nor_that_nothing_was_compared():
    write_result("a/own", {"step": STEADY})
    write_result("b/own", {"step": STEADY}, findings=[Finding("problem", "wrong-values", "Bad.")])
    assert codes(changed()[1], "problem") == ["new-problem"]
    write_result("b/own", {"other": STEADY})
    assert codes(changed()[1], "problem") == ["nothing-compared"]


def test_a_figure_that_is_no_longer_a_number_is_a_problem():
    write_result("a/own", {"step": STEADY, "other": STEADY})
    write_result("b/own", {"step": [*STEADY, float("inf")], "other": STEADY})
    assert codes(changed()[1], "problem") == ["no-figure"]


def test_the_same_problem_on_another_node_is_new():
    for side, node in (("a", "node3"), ("b", "node9")):
        slow = Finding("problem", "slow-node", f"{node} is slow.", [node])
        write_result(f"{side}/own", {"step": STEADY}, findings=[slow])
    first = changed()[1][0]
    assert (first.code, first.subjects) == ("new-problem", ["node9"])
    assert "node3" in first.text


def test_a_problem_of_both_runs_is_shown_with_what_each_said():
    for side, pairs in (("a", "a–b and c–d"), ("b", "a–b, a–c and c–d")):
        slow = Finding("problem", "slow-pair", f"Slow: {pairs}.", list("abcd"))
        write_result(f"{side}/own", {"step": STEADY}, findings=[slow])
    first = changed()[1][0]
    assert (first.level, first.code) == ("warning", "lasting-problem")
    assert first.text.endswith("Slow: a–b, a–c and c–d. Before: Slow: a–b and c–d.")


def test_a_large_loss_that_the_correction_leaves_open_is_called_probable():
    quiet = {f"case {number}": [100, 101, 99 - number / 9] for number in range(11)}
    write_result("a/own", quiet | {"step": WILD})
    write_result("b/own", quiet | {"step": [6 * value for value in WILD]})
    assert changed()[1][0].code == "probably-worse"


def write_curve(side, rates, **more):
    rows = pd.DataFrame({"x": range(len(rates)), "value": rates})
    rows = rows.assign(case="copy", metric="busbw_gb_s", unit="GB/s", better="higher")
    write_result(f"{side}/own", rows, **more)


BUSY = {"device": "cpu", "findings": [Finding("info", "noise-other-load", "Busy.")]}


@pytest.mark.parametrize(
    ("shares", "where", "worse"),
    [
        ([1, 1, 0.5, 0.5, 0.5], {"device": "cuda"}, [2, 3, 4]),
        ([0.6] * 5, {"device": "cuda"}, []),
        ([0.02, 1, 0.02, 0.02, 1], {"device": "cuda"}, []),
        ([1, 1, 1, 1, 0.05], {"device": "cuda"}, [4]),
        ([1, 1, 1, 1, 0], {"device": "cuda"}, [4]),
        ([0.2] * 5, {"device": "cpu"}, []),
        ([1, 0.05, 0.05, 0.05, 1], {"device": "cpu"}, [1, 2, 3]),
        ([0.05] * 5, BUSY, []),
        ([0.005] * 5, BUSY, [0, 1, 2, 3, 4]),
    ],
)
def test_one_launch_shows_only_a_change_that_is_far_beyond_noise(shares, where, worse):
    write_curve("a", [400.25] * 5, **where)
    write_curve("b", [400.25 * share for share in shares], **where)
    for before, after, verdict in [("a", "b", "worse"), ("b", "a", "better")]:
        cases = compare_runs(Sides(before=before, after=after)).cases
        decided = cases[cases["verdict"] != "inconclusive"]
        assert sorted(decided["x"]) == worse
        assert set(decided["verdict"]) <= {verdict}


def test_ratios_that_come_from_rounding_are_ignored():
    write_curve("a", [0.01, 0.01, 0.02, 0.02, 50.25], device="cuda")
    write_curve("b", [0, 0, 0, 0.01, 50.31], device="cuda")
    change, findings = changed()
    assert list(change.cases.dropna(subset="ratio")["x"]) == [4]
    assert [found.code for found in findings] == ["too-few-launches", "compared"]


def test_the_real_fall_without_slingshot_is_a_regression(real_logs):
    for side, name in (("a", "healthy"), ("b", "disabled_slow")):
        rows = collectives.read_logs(real_logs / f"gh200_2nodes_slingshot_{name}.log")
        write_result(f"{side}/own", collectives.metrics(rows), imported="From 1 log")
    change, findings = changed()
    assert codes(findings, "problem") == ["regression"]
    largest = change.cases[change.cases["x"] == 128 << 20]
    assert list(largest["verdict"]) == ["worse"] * 4
    assert largest["ratio"].min() == pytest.approx(1 / 23, rel=0.02)
    assert change.cases["ratio"].min() > 0


def test_a_cause_of_noise_is_repeated_where_a_case_is_inconclusive():
    write_result("a/own", {"step": STEADY})
    write_result("b/own", {"step": WILD}, findings=[Finding("info", "noise-other-load", "Busy.")])
    assert "noise-other-load" in codes(changed()[1], "info")


def test_a_regression_exits_3_and_its_markdown_keeps_names_as_text(tmp_path, cli):
    name = "<img src=x>|*a*|@team"
    write_result("a/own", {name: STEADY, "step": STEADY})
    write_result("b/own", {name: SLOWER, "step": STEADY})
    done = cli("compare", "a", "b/own", "--markdown", "--junit", "j.xml", "--out", "o").finish(3)
    row = next(line for line in done.output.splitlines() if line.startswith("| worse"))
    assert r"\<img src=x\>\|\*a\*\|\@team" in row
    assert len(re.findall(r"(?<!\\)\|", row)) == 10
    assert "Report:" not in done.output
    assert "<img src=x>" not in (tmp_path / "o/compare/report.html").read_text()
    assert ElementTree.parse(tmp_path / "j.xml").getroot().get("failures") == "1"


def test_two_imported_logs_give_ratios_and_curves_but_no_verdict(tmp_path, cli):
    for side, plateau in (("a", 400), ("b", 200)):
        (tmp_path / f"{side}.log").write_text(
            nccl_log(saturating(plateau), ranks=8 if side == "a" else 4)
        )
    cli("run", "collectives", "--sweep", "logs=a.log,b.log", "--out", "s").finish(0)
    cli("compare", *sorted(tmp_path.glob("s/collectives-*")), "--out", "o").finish(0)
    result = rackbook.load(tmp_path / "o/compare")
    cases = result.tables["cases"]
    assert set(cases["verdict"]) == {"inconclusive"}
    assert cases.query("metric == 'plateau_gb_s'")["ratio"].item() == pytest.approx(0.5, rel=0.01)
    assert "ranks (8, then 4)" in result.findings[0].text
    assert result.folder.report.read_text().count("<img") == 2


def test_a_folder_of_the_first_format_is_compared():
    first = str(ROOT / "tests/record/formats/1")
    cases = compare_runs(Sides(before=first, after=first)).cases
    assert len(cases) > 0
    assert (cases["ratio"] == 1).all()


def test_a_newer_or_damaged_folder_or_a_log_is_refused_by_name(tmp_path, cli):
    write_result("a/own", {"step": STEADY})
    path = write_result("b/own", {"step": STEADY}).folder.result
    record = path.read_text()
    path.write_text(json.dumps(json.loads(record) | {"format": 7}))
    assert "b/own/result.json has format 7" in cli("compare", "a", "b").finish(2).output
    path.write_text(record[:40])
    assert "b/own/result.json is damaged" in cli("compare", "a", "b").finish(2).output
    assert "-p logs=FILE" in cli("compare", "a", "rackbook.toml").finish(2).output
    path.write_text(record)
    (tmp_path / "b/own/tables/metrics.parquet").write_text("PAR1")
    with pytest.raises(rackbook.Error, match=r"b/own/tables/metrics\.parquet is damaged"):
        changed()
