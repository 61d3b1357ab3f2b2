from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rackbook
from rackbook import collectives
from rackbook.suite import expectations, rules
from support import nccl_log, saturating, write_result, write_timer


@pytest.fixture
def result():
    rows = [
        ("all_reduce", None, "plateau_gb_s", "GB/s", [410, 420, 399]),
        ("reduce", None, "plateau_gb_s", "GB/s", [399.7] * 3),
        ("all_reduce", None, "latency_us", "µs", [30] * 3),
        ("all_reduce", None, "latency_spread", "%", [3] * 3),
        ("all_reduce in place", 1024, "busbw_gb_s", "GB/s", [1] * 3),
        ("all_reduce in place", 2**30 - 16, "busbw_gb_s", "GB/s", [400] * 3),
        ("cut short", None, "plateau_gb_s", "GB/s", [500]),
    ]
    table = pd.DataFrame(rows, columns=["case", "x", "metric", "unit", "value"]).explode("value")
    launch, complete = table.groupby(level=0).cumcount(), table["case"] != "cut short"
    return write_result("o/own", table.assign(launch=launch, better="higher", complete=complete))


@pytest.mark.parametrize(
    ("rule", "outcome", "words"),
    [
        ("all_reduce's plateau is at least 400 GB/s", "met", "1 of its 3"),
        ("own: AllReduce.plateau_gb_s>=390", "met", "410 GB/s"),
        ("all_reduce plateau ≥ 3400 Gbit/s", "missed", "410 GB/s"),
        ("reduce plateau >= 400", "missed", "reduce has 399.7 GB/s"),
        ("*reduce plateau > 300", "met", "all 2"),
        ("plateau > 300", "missed", "cut short has no complete launch"),
        ("all_reduce latency_us at most 0.04 ms", "met", "30.0 µs"),
        ("all_reduce busbw at 1G >= 400", "met", "400 GB/s"),
        ("all_reduce busbw >= 400", "missed", "at 1K has 1.00"),
        ("all_reduce busbw at 2G >= 1", "missed", "not measured at 2G"),
        ("reduce latency_us <= 50", "missed", "no latency_us"),
        ("all_reduc plateau >= 1", "unmatched", "Did you mean 'all_reduce'?"),
        ("all_reduce speed >= 1", "unmatched", "no metric 'speed'"),
        ("all_reduce latency <= 50", "unmatched", "latency_us and latency_spread"),
        ("all_reduce plateau >= 1 ms", "unmatched", "GB/s, not ms"),
    ],
)
def test_a_rule_is_met_missed_or_matches_nothing(result, rule, outcome, words):
    (found,) = expectations.judge(result, [rule], only_notebook=True).findings
    assert (found.code, found.level == "problem") == (f"expectation-{outcome}", outcome != "met")
    assert words in found.text


def test_a_rule_that_no_notebook_or_only_some_points_have_is_never_a_pass(result):
    other = write_result("o/other", {"step": [1]})
    texts = ["step time_us < 2", "absent time_us < 2"]
    judged = [expectations.judge(it, texts, only_notebook=False) for it in (result, other)]
    first, second = expectations.across(judged, texts)
    assert [(it.code, it.subjects) for it in (first, second)] == [
        ("expectation-missed", texts[:1]),
        ("expectation-unmatched", texts[1:]),
    ]
    assert ("own " in first.text, "own " in second.text) == (True, False)


def test_a_rule_that_one_point_of_a_sweep_has_is_valid(result):
    points = (result, write_result("o/other", {"step": [1]}))
    for rule, is_invalid in [("step time < 2", False), ("stp time < 2", True)]:
        judged = (expectations.judge(point, [rule], only_notebook=True) for point in points)
        findings = [found for point in judged for found in point.findings]
        assert expectations.has_invalid_rule(findings) == is_invalid


RISING, LEVEL = saturating(100, half=1 << 36), saturating(100)


@pytest.mark.parametrize(
    ("gathered", "rule", "outcome"),
    [
        (RISING, "all_reduce plateau >= 1 GB/s", "missed"),
        (RISING, "plateau >= 1 GB/s", "missed"),
        (RISING, "broadcast peak >= 1 GB/s", "missed"),
        (RISING, "all_reduce platau >= 1 GB/s", "unmatched"),
        (RISING, "broadcast platau >= 1 GB/s", "unmatched"),
        (LEVEL, "plateau >= 1 GB/s", "missed"),
        (LEVEL, "all_* plateau >= 1 GB/s", "missed"),
        (LEVEL, "all_gather plateau >= 1 GB/s", "met"),
    ],
)
def test_a_curve_that_never_levels_off_misses_a_rule_on_its_plateau(gathered, rule, outcome):
    Path("a.log").write_text(nccl_log(RISING) + nccl_log(gathered, "all_gather"))
    result = write_result("o/collectives", collectives.metrics(collectives.read_logs("a.log")))
    result.notebook = "collectives"
    (found,) = expectations.judge(result, [rule], only_notebook=True).findings
    assert found.code == f"expectation-{outcome}"


@pytest.mark.parametrize("rule", ["step time < 2", "later time < 2"])
@pytest.mark.parametrize(
    "fault",
    [
        {"status": "failed"},
        {"findings": [rackbook.Finding("problem", "run-died", "It died.")]},
        {"findings": [rackbook.Finding("problem", "wrong-values", "They are wrong.")]},
    ],
)
def test_no_rule_is_met_beside_a_dead_run(fault, rule):
    result = write_result("o/dead", {"step": [1]}, **fault)
    found = expectations.judge(result, [rule], only_notebook=True).findings[0]
    assert (found.code, found.subjects) == ("expectation-missed", [rule])


def test_a_complete_launch_does_not_make_up_for_an_incomplete_one():
    rows = write_result("o/own", {"step": [1, 1]}).tables["metrics"]
    result = write_result("o/own", rows.assign(complete=[True, False]))
    (found,) = expectations.judge(result, ["step time < 2"], only_notebook=True).findings
    assert found.code == "expectation-missed"


def test_a_subject_that_lacks_the_figure_or_has_no_number_misses(result):
    rows = result.tables["metrics"].query("case == 'all_reduce'")
    lacking = rows[rows["metric"] != "plateau_gb_s"].assign(subject="b.log")
    broken = rows.assign(subject="c.log", value=rows["value"].where(rows["launch"] == 0))
    logs = write_result("o/logs", pd.concat([rows.assign(subject="a.log"), lacking, broken]))
    (found,) = expectations.judge(
        logs, ["all_reduce plateau > 1 GiB/s."], only_notebook=True
    ).findings
    assert found.code == "expectation-missed"
    assert [name in found.text for name in ("a.log", "b.log", "c.log")] == [False, True, True]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_rules_reads_as_people_save_it(encoding):
    text = "# sign-off\r\n\r\n- “a b >= 1”  # why\r\n\ta\xa0c <= 2 ms\r\n"
    Path("rules.txt").write_bytes(text.encode(encoding))
    assert rules.read(["rules.txt", "a d = 0"], []) == ["a b >= 1", "a c <= 2 ms", "a d = 0"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# none yet\n", "no rule"),
        ("a b >= 1\na b >= 1,5\n", "line 2"),
        ("a b >= 1 and c d <= 2", "line 1"),
        ("onw: a b >= 1", "Did you mean 'own'"),
    ],
)
def test_a_doubtful_file_of_rules_is_refused(text, words):
    Path("rules.txt").write_text(text)
    with pytest.raises(rackbook.Error, match=words):
        rules.read(["rules.txt"], ["own"])


@given(st.text("ab_ .:@'s<>=1e-Gt", max_size=30))
def test_any_text_is_a_rule_that_reads_the_same_again_or_is_refused(text):
    with suppress(rackbook.Error):
        rule = rules.parse(f"{text} >= 1")
        assert rules.parse(rule.text) == rule


def test_a_miss_exits_3_and_leads_the_report_and_can_be_judged_again(tmp_path, cli):
    write_timer(tmp_path / "timer.ipynb", "run.add(rackbook.Finding('problem', 'own', 'Mine.'))")
    expect = ["--expect", "step time <= 50 us", "--expect", "step time > 1"]
    cli("run", "timer", *expect, "--junit", "j.xml", "--out", "o").finish(3)
    page = (tmp_path / "o/timer/report.html").read_text()
    assert page.index("step time &lt;= 50 us") < page.index("Mine.")
    cases = ElementTree.parse(tmp_path / "j.xml").iter("testcase")
    assert {case.get("name"): case.find("failure") is not None for case in cases} == {
        "step time <= 50 us": True,
        "step time > 1": False,
        "finds no problem": True,
        "runs to its end": False,
    }
    assert "stp time" in cli("report", "o", "--expect", "stp time < 1").finish(2).output
    assert "50 us" not in (tmp_path / "o/timer/report.html").read_text()
    assert (tmp_path / "order.txt").read_text() == "100\n"
    assert "'step'" in cli("run", "timer", "--expect", "step").finish(2).output
