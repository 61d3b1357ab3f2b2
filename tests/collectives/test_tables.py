"""Every table works with every function, and the answer and the plots agree with the findings."""

import pandas as pd
import pytest

from rackbook import collectives
from rackbook.collectives import (
    answer,
    curve_points,
    curve_summary,
    explain,
    nccl_tests_table,
    plot_bandwidth,
    read_logs,
    read_runs,
)
from rackbook.collectives.analysis.tables import REQUIRED
from rackbook.collectives.measuring.measurement import import_logs
from rackbook.errors import UsageError
from rackbook.record.findings import Finding
from support import nccl_log, saturating

H100 = "NVIDIA H100 80GB HBM3"
FUNCTIONS = [
    "verdicts",
    "explain",
    "metrics",
    "curve_summary",
    "curve_points",
    "describe",
    "highlights",
]
FUNCTIONS += ["nccl_tests_table", "plot_bandwidth", "plot_latency", "plot_spread"]


@pytest.fixture
def read(tmp_path):
    def write_and_read(*runs, name="x.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(runs))
        return read_logs(name)

    return write_and_read


@pytest.mark.slow
@pytest.mark.parametrize("form", ["read_logs", "csv", "required columns", "empty"])
def test_every_function_takes_every_table(read, form):
    rows = read(*[nccl_log({1024: 1, 2048: 2})] * 2, name="$x^$<script>.log")
    rows.to_csv("rows.csv")
    table = {
        "read_logs": rows,
        "csv": pd.read_csv("rows.csv"),
        "required columns": rows[REQUIRED],
        "empty": rows[:0],
    }[form]
    for name in FUNCTIONS:
        assert repr(getattr(collectives, name)(table))
    assert ("2.00 GB/s" in answer(table, explain(table))) == (form != "empty")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_table_of_runs_is_refused_with_a_remedy(read, name):
    read(nccl_log({1024: 1}))
    with pytest.raises(UsageError, match="read_logs"):
        getattr(collectives, name)(read_runs("x.log"))


def test_read_logs_gives_the_findings_of_the_notebook(read):
    runs = [nccl_log(saturating(rate), gpu=H100) for rate in (480, 40, 480)]
    findings = explain(read(*runs, runs[0].replace("float", "half")))
    assert findings == explain(import_logs("x.log").launches)
    assert {"below-published", "slower-run"} <= {finding.code for finding in findings}


def test_concatenated_logs_with_one_name_stay_separate(read):
    tables = [read(nccl_log(saturating(rate)), name=f"{rate}/x.log") for rate in (100, 90)]
    curves = curve_summary(pd.concat(tables)).set_index("series")["busbw_gb_s"]
    assert curves.round().to_dict() == {"100/x.log": 100, "90/x.log": 90}


def test_runs_with_unknown_settings_are_neither_merged_nor_compared(read):
    rows = read(nccl_log(saturating(100)), nccl_log(saturating(75), gpu="another"))[REQUIRED]
    assert list(curve_summary(rows)["busbw_gb_s"].round()) == [100, 75]
    assert {finding.level for finding in explain(rows)} == {"info"}


def test_mixed_copies_give_a_problem_and_no_curve(read):
    copies = (nccl_log(saturating(rate)).splitlines(True) for rate in (480, 470))
    rows = read(*(line for lines in zip(*copies, strict=True) for line in lines))
    assert len(rows)
    assert curve_points(rows).empty
    assert [finding.code for finding in explain(rows)] == ["separate-copies"]


def test_the_summary_the_answer_and_the_plot_use_the_same_launch(read):
    rows = read(*(nccl_log({1 << 30: rate, 1 << 31: rate}) for rate in (100, 120)))
    (curve,) = curve_summary(rows.assign(link_gbit_s=1600)).itertuples()
    assert (curve.busbw_gb_s, curve.trend, curve.link_rate_share) == (100, "plateau", 0.5)
    assert curve.spread == pytest.approx(20 / 110)
    assert "100 GB/s" in answer(rows, [])
    assert list(plot_bandwidth(rows).axes[0].lines[0].get_ydata()) == [100, 100]
    assert list(curve_points(rows)["bandwidth_spread"]) == pytest.approx([20 / 110] * 8, rel=1e-3)


@pytest.mark.parametrize("code", ["wrong-values", "a-code-of-the-user"])
def test_an_answer_starts_with_the_problem_and_omits_a_good_comparison(read, code):
    rows = read(nccl_log(saturating(483), gpu=H100))
    healthy, faulty = answer(rows, explain(rows)), answer(rows, [Finding("problem", code, "")])
    assert (healthy.startswith("Healthy"), "105%" in healthy) == (True, True)
    assert (faulty.startswith("Healthy"), "105%" in faulty) == (False, False)


def test_many_logs_share_one_line_except_for_the_slowest(read):
    tables = [read(nccl_log({1024: rate}), name=f"{rate}.log") for rate in range(10, 22)]
    lines = curve_points(pd.concat(tables))["line"].value_counts().to_dict()
    assert [lines.pop(f"{rate}.log") for rate in (10, 11, 12)] == [1, 1, 1]
    assert list(lines.values()) == [9]


def test_long_names_that_differ_only_in_the_middle_keep_their_own_lines(read):
    tables = [read(nccl_log({1024: 1}), name=f"{'x' * 99}{n}{'x' * 99}") for n in range(2)]
    points = curve_points(pd.concat(tables))
    assert (points["line"].nunique(), points["curve"].nunique()) == (2, 2)


def test_the_listing_has_the_columns_of_nccl_tests(read):
    rows = read(nccl_log({1 << 20: 175}, wrong=3), nccl_log({1 << 20: 0.5}, "sendrecv"))
    listing = nccl_tests_table(rows[rows["in_place"] | (rows["collective"] == "all_reduce")])
    first, second = (
        [line.split() for line in block.splitlines() if not line.startswith("#")]
        for block in listing.blocks.values()
    )
    case = ["1048576", "262144", "float", "sum", "-1"]
    assert first == [case + ["10.5", "100.00", "175.00", "3"] * 2]
    assert second == [[*case, "-", "-", "-", "-", "2097.2", "0.500", "0.500", "N/A"]]
