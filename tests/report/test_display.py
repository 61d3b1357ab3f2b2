import re

import pandas as pd
import pytest

from rackbook import Finding
from rackbook.prose import in_notebook_syntax
from rackbook.report import Table, has_rows
from rackbook.report.columns import heading
from rackbook.report.templating import sentence
from support import write_result

KERNELS = pd.DataFrame(
    {
        "name": ["<int> gemm", "copy"],
        "total_ms": [6.7512, 241.04],
        "bytes": [2**26, None],
        "time_share": [0.027, 0.973],
    }
)


def cells(table, tag):
    return re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", table._repr_html_())


def test_a_command_in_a_finding_is_set_as_code_and_stays_text():
    assert sentence("Run `a <b>` & `") == "Run <code>a &lt;b&gt;</code> &amp; `"


def test_a_table_is_formatted_only_for_display():
    table = Table(KERNELS)
    assert cells(table, "td")[:4] == ["&lt;int&gt; gemm", "6.75", "64 MiB", "2.7%"]
    assert cells(table, "td")[6] == ""
    assert table.frame.sort_values("total_ms")["name"].iloc[-1] == "copy"


def test_grouped_and_pivoted_tables_show_their_keys_and_keep_values_as_headings():
    rows = pd.DataFrame({"bytes": [1024, 2048], "collective": "all_reduce", "time_us": [1.5, 2.5]})
    pivot = Table(rows.pivot_table("time_us", "bytes", "collective"))
    assert cells(pivot, "th")[:2] == ["size", "all_reduce"]
    assert cells(pivot, "td") == ["1 KiB", "1.50", "2 KiB", "2.50"]
    assert cells(Table(rows.groupby("collective")["time_us"].sum()), "td") == ["all_reduce", "4"]


def test_an_empty_table_or_plot_says_why(capsys):
    assert "No kernel ran." in Table(KERNELS[:0], if_empty="No kernel ran.")._repr_html_()
    assert (has_rows(KERNELS, "unused"), has_rows(KERNELS[:0], "No kernel ran.")) == (True, False)
    assert capsys.readouterr().out == "No kernel ran.\n"


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("busbw_gb_s", "bus bandwidth (GB/s)"),
        ("gpu_time_ms", "GPU time (ms)"),
        ("tokens_per_s_per_user", "tokens/s per user"),
        ("ttft_ms_p50", "TTFT p50 (ms)"),
        ("message_bytes", "message size"),
        ("Already Written", "Already Written"),
    ],
)
def test_a_column_name_gives_its_heading(name, shown):
    assert heading(name) == shown


@pytest.mark.parametrize(
    ("advice", "shown"),
    [
        ("-p max_bytes=1G", 'max_bytes = "1G"'),
        ("-p launches=5", "launches = 5"),
        ("-p cuda_graph=true", "cuda_graph = True"),
        ("-p NCCL_ALGO=Ring", 'env = {"NCCL_ALGO": "Ring"}'),
        ("rackbook run collectives -p sizes=1M", "rackbook run collectives -p sizes=1M"),
    ],
)
def test_advice_is_rewritten_for_a_notebook_but_a_whole_command_is_not(advice, shown):
    assert in_notebook_syntax(f"Set `{advice}`.") == f"Set `{shown}`."


def test_notes_are_folded_only_if_there_is_an_answer_to_read_instead():
    levels = {"slow": "problem", "expectation-met": "info", "cpu": "info"}
    findings = [Finding(level, code, code) for code, level in levels.items()]
    result = write_result("o/own", {"step": [1]}, findings=findings)
    assert (result.findings_by_priority(), result.outcome) == ((findings, []), "1 problem")
    result.answer = "It is slow."
    assert result.findings_by_priority() == (findings[:2], findings[2:])
