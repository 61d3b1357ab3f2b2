"""The findings, the answer and the plots, on synthetic results for which the outcome is known."""

from types import SimpleNamespace

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rackbook
from rackbook.errors import UsageError
from rackbook.report.display import Note
from rackbook.serving import (
    Sweep,
    answer,
    explain,
    failures,
    highlights,
    metrics,
    plot_load,
    plot_pareto,
    summarize,
    workload,
)
from rackbook.serving.analysis import points
from rackbook.serving.analysis.frontier import SPEED, frontier
from serving.measuring import NOTEBOOK, numbers


def launches(*rows, **common):
    """Each row is a deployment, its users, tokens a second, ITL in ms, and any other columns."""
    made = [
        {"deployment": name, "load": str(users), "concurrency": users, "gpus": 1, "launch": 0}
        | {
            "output_tokens_per_s": throughput,
            "itl_ms_mean": itl,
            "itl_ms_p50": itl,
            "itl_ms_p90": itl,
        }
        | {"ttft_ms_p50": 50, "ttft_ms_p90": 60, "requests": 100, "errors": 0, "complete": True}
        | common
        | dict(*more)
        for name, users, throughput, itl, *more in rows
    ]
    return points.derive(points.table(made), 2000, 200)


def found(table):
    measured = points.Measurement(table, points.request_table([]), [])
    return {finding.code: finding for finding in explain(measured, Sweep())}


def codes(table):
    return set(found(table))


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1))
def test_the_frontier_is_each_unbeaten_point_once_even_where_two_are_equal(pairs):
    kept = frontier(pd.DataFrame(pairs, columns=[SPEED, "y"]), "y").itertuples(index=False)
    unbeaten = {
        p for p in pairs if not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in pairs)
    }
    assert list(map(tuple, kept)) == sorted(unbeaten)


def test_the_knee_and_the_highest_load_within_the_limits_are_named():
    rows = [("a", 1, 100, 10), ("a", 8, 770, 11), ("a", 64, 800, 80), ("a", 256, 790, 320)]
    knee, meets = map(found(launches(*rows)).get, ("knee", "meets-limits"))
    assert (knee.subjects, numbers(knee.text)) == (["a", "8"], [8, 770, 770, 90.9, 4])
    assert (meets.subjects, numbers(meets.text)[-4:]) == (["a", "64"], [64, 800, 800, 12.5])
    assert "higher loads" in found(launches(*rows[:2]))["no-knee"].text
    failed = found(launches(*rows[:2], ("a", 64, 9, 9, {"errors": 90})))
    assert "higher loads" not in failed["no-knee"].text


@pytest.mark.parametrize(
    ("p50", "p99", "code"),
    [(100, 150, "meets-limits"), (100, 300, "limits-unknown"), (250, 300, "misses-limits")],
)
def test_without_a_p90_the_limits_are_judged_only_where_the_others_settle_it(p50, p99, code):
    assert code in codes(launches(("a", 1, 10, p50), itl_ms_p90=None, itl_ms_p99=p99))


def test_each_deployment_wins_where_it_serves_more_for_each_gpu():
    dense = [("dense", 1, 50, 20), ("dense", 64, 1000, 100)]
    quick = [("quick", 1, 400, 10, {"gpus": 4}), ("quick", 64, 2000, 50, {"gpus": 4})]
    table = launches(*dense, *quick)
    slowest, *_, fastest = (it for it in explain(table) if it.code in ("wins", "level"))
    assert (slowest.subjects, numbers(slowest.text)[0]) == (["dense"], 10)
    assert (fastest.subjects, numbers(fastest.text)[1]) == (["quick"], 100)
    best = found(table)["best-within-limits"]
    assert (best.subjects, numbers(best.text)) == (["dense"], [1000, 64, 500])
    assert "few-launches" in codes(table)
    assert numbers(answer(table)) == [1000, 10, 64]
    assert "dense" in answer(table)
    assert "quick" not in answer(table)


def test_nobody_wins_by_noise_even_where_the_frontier_is_steep():
    rows = [(1, 100, 10), (8, 790, 10.1), (64, 1500, 40)]
    a = [("a", *row) for row in rows]
    b = [("b", users, throughput * 1.02, itl * 1.02) for users, throughput, itl in rows]
    assert codes(launches(*a, *b)) & {"wins", "level"} == {"level"}


def test_a_lead_must_be_wider_than_the_spread_between_launches():
    def rows(*scatter):
        return [
            (name, 8, usual * factor, 10, {"launch": launch})
            for name, usual in [("a", 100), ("b", 120)]
            for launch, factor in enumerate(scatter)
        ]

    assert "wins" in codes(launches(*rows(0.99, 1, 1.01)))
    noisy = launches(*rows(0.8, 1, 1.2))
    for table in (noisy, summarize(noisy)):
        assert codes(table) & {"wins", "level", "unstable"} == {"level", "unstable"}
        assert "tied with a" in answer(table)


@pytest.mark.parametrize(
    ("columns", "code"),
    [
        ({"client_cpu": 0.97, "client_lag_ms": 1}, "client-saturated"),
        ({"client_cpu": 0.2, "client_lag_ms": 30}, "client-saturated"),
        ({"buffered_share": 1}, "buffered-stream"),
        ({"errors": 60}, "most-failed"),
        ({"complete": False}, "incomplete"),
        ({"requests": 4}, "concurrency-not-reached"),
    ],
)
def test_a_false_measurement_is_named_and_wins_nothing(columns, code):
    table = launches(("a", 8, 100, 10), ("b", 8, 900, 1, columns))
    assert code in codes(table)
    assert "wins" not in codes(table)
    assert not metrics(table).query("case == 'b'")["complete"].any()


@pytest.mark.parametrize(
    ("columns", "code"),
    [
        ({"in_flight": 4}, "concurrency-not-reached"),
        ({"rate": 5, "slowdown": 3}, "overloaded"),
        ({"rate": 5, "slowdown": 1.5, "queueing": 0.4}, "overloaded"),
        ({"rate": 5, "requests": 20}, "short-point"),
        ({"cut_off_share": 0.3}, "cut-off"),
        ({"buffered_share": 1, "bursts": 40}, "buffered-stream"),
        ({"input_tokens": 1500}, "input-length"),
        ({"cached_tokens": 900}, "prefix-cache"),
    ],
)
def test_a_workload_that_is_not_the_one_asked_for_is_named(columns, code):
    fine = {"in_flight": 7.9, "asked_input_tokens": 1000, "input_tokens": 1030, "client_cpu": 0.4}
    fine |= {"shared_prefix": 0.5, "cached_tokens": 524, "client_lag_ms": 1}
    assert codes(launches(("a", 8, 100, 10), **fine)) == {"no-knee", "meets-limits"}
    assert code in codes(launches(("a", 8, 100, 10), **fine | columns))


def test_small_bursts_as_of_speculative_decoding_keep_their_place_in_the_verdicts():
    table = launches(("a", 8, 100, 10), ("b", 8, 900, 1, {"buffered_share": 1, "bursts": 40}))
    assert found(table)["wins"].subjects == ["b"]


def test_a_queue_that_grows_behind_long_answers_is_seen_and_proves_no_limit():
    def statistics(growth_ms):
        rows = [
            {"request": n, "start_s": n, "end_s": n + 9, "ttft_ms": 50 + growth_ms * n}
            | {"latency_ms": 5000 + growth_ms * n, "output_tokens": 100, "launch": 0}
            for n in range(12)
        ]
        return points.statistics(points.request_table(rows).assign(counted_by="usage"))

    assert statistics(2)["queueing"] == 0
    growing = {name: statistics(150)[name] for name in ("slowdown", "queueing")}
    assert growing == pytest.approx({"slowdown": 6500 / 5150, "queueing": 0.15})
    rows = [("a", 1, 100, 10, {"rate": 1}), ("a", 2, 200, 10, {"rate": 2} | growing)]
    findings = found(launches(*rows))
    assert findings["meets-limits"].subjects == ["a", "1"]
    assert "higher loads" not in findings["no-knee"].text


@pytest.mark.parametrize(
    ("others", "code"),
    [
        ({"good_share": 0.85}, "meets-limits"),
        ({"good_share": 0}, "misses-limits"),
        ({"good_share": 0, "errors": 100}, "misses-limits"),
    ],
)
def test_the_limits_are_held_against_the_requests_of_every_launch(others, code):
    rows = [(100, others), (101, {"good_share": 1}), (102, {"good_share": 1})]
    table = launches(*(("a", 1, y, 10, {"launch": n} | more) for n, (y, more) in enumerate(rows)))
    assert codes(table) & {"meets-limits", "misses-limits"} == {code}
    assert summarize(table)["errors"].item() == others.get("errors", 0)


def test_one_curve_of_two_workloads_is_named():
    rows = [("a", 1, 100, 10, {"input_tokens": 8000}), ("a", 64, 900, 10, {"input_tokens": 128})]
    assert numbers(found(launches(*rows))["unlike-workloads"].text) == [128, 8000]


def test_goodput_counts_only_requests_that_kept_both_limits():
    times = [(100, 1000), (3000, 3900), (100, 9100)]
    rows = [
        {"ttft_ms": ttft, "latency_ms": latency, "output_tokens": 10} for ttft, latency in times
    ]
    common = {"launch": 0, "request": 0, "start_s": 5, "end_s": 15}
    requests = points.request_table([common | row for row in [*rows, {"error": "timeout"}]])
    assert list(points.goodput(requests, 2000, 200).values()) == [0.25, 0.1, 1]
    assert points.goodput(requests, None, None)["good_share"] == 0.75


def test_the_summary_is_the_middle_launch_and_hides_no_errors():
    rows = [(300, 7), (100, 0), (200, 0)]
    table = launches(
        *(("a", 1, y, 10, {"launch": n, "errors": e}) for n, (y, e) in enumerate(rows))
    )
    assert summarize(table)[["output_tokens_per_s", "errors"]].to_numpy().tolist() == [[200, 7]]
    peaks = metrics(table).query("metric == 'peak_output_tokens_per_s'")
    assert peaks["x"].isna().all()
    assert peaks[["case", "value"]].to_numpy().tolist() == [["serving", y] for y, _ in rows]


def test_the_pareto_plot_marks_each_load_and_uses_gpus_only_where_all_are_known():
    rows = [("$a$", 1, 100, 10), ("$a$", 8, 600, 20), ("b", 4, 900, 30, {"gpus": 2})]
    (axes,) = plot_pareto(launches(*rows), Sweep()).axes
    assert {label.get_text(): label.xy[1] for label in axes.texts} == {"1": 100, "8": 600, "4": 450}
    assert axes.get_ylabel() == "output tokens/s per GPU"
    (axes,) = plot_pareto(launches(*rows, ("c", 1, 9, 9, {"gpus": None})), Sweep()).axes
    assert axes.get_ylabel() == "output tokens/s"


def test_points_that_lack_figures_are_still_drawn_or_explained():
    failed = launches(("a", 1, 0, None, {"errors": 100, "requests_per_s": 0}))
    assert isinstance(plot_pareto(failed, Sweep()), Note)
    assert isinstance(plot_load(failed, Sweep()), Note)
    assert plot_load(launches(("a", 1, None, None)), Sweep()).axes


def test_the_summary_marks_the_frontier_of_each_deployments_valid_loads():
    rows = [("a", 1, 100, 10), ("a", 8, 800, 20), ("a", 64, 700, 90), ("b", 1, 5, 99)]
    table = launches(*rows, ("a", 128, 9000, 5, {"complete": False}))
    assert summarize(table)["on_frontier"].tolist() == [True, True, False, True, False]


@pytest.mark.parametrize(
    ("columns", "opening", "values"),
    [
        ({}, "The highest", [800, 50, 8]),
        ({"itl_ms_p90": 300}, "The highest", [100, 100, 1]),
        ({"client_cpu": 1}, "The highest", [100, 100, 1, 1, 2]),
        ({"errors": 90}, "Most requests", [8, 100, 100, 1]),
    ],
)
def test_the_answer_has_the_best_valid_load_and_leads_with_a_problem(columns, opening, values):
    sentence = answer(launches(("a", 1, 100, 10), ("a", 8, 800, 20, columns)))
    assert (sentence.startswith(opening), numbers(sentence)) == (True, values)


@pytest.mark.parametrize(
    "columns", [{"itl_ms_p90": 300}, {"itl_ms_p90": None}, {"complete": False}]
)
def test_the_answer_says_first_that_no_load_is_good(columns):
    assert answer(launches(("a", 1, 100, 10, columns))).startswith("No load")


@pytest.mark.slow
def test_saved_tables_can_be_explained_and_plotted():
    rows = [("a", 1, 100, 10), ("a", 8, 800, 20), ("b", 8, 500, 30)]
    table = launches(*((*row, {"launch": n}) for row in rows for n in range(3)))
    run = rackbook.start("serving")
    run.save("launches", table)
    run.save("summary", summarize(table))
    run.finish()
    for saved in rackbook.load(run.folder).tables.values():
        assert (explain(saved), answer(saved)) == (explain(table), answer(table))
        assert plot_pareto(saved).axes and plot_load(saved).axes
        assert len(highlights(saved).frame) == len(workload(saved).frame) == 3


def test_a_table_is_explained_with_the_limits_that_it_was_judged_by():
    table = launches(("a", 1, 100, 10))
    assert explain(table, Sweep(max_itl_ms=1)) == explain(table)
    released = table.drop(columns=["max_ttft_ms", "max_itl_ms", "users"])
    assert explain(released, Sweep()) == explain(table)
    with pytest.raises(UsageError, match="Sweep"):
        explain(released)


def test_the_wrong_table_is_a_usage_error():
    summary = summarize(launches(("a", 1, 100, 10)))
    for function in (explain, answer, summarize, metrics, plot_pareto, plot_load, highlights):
        with pytest.raises(UsageError):
            function(points.request_table([]))
    for function in (metrics, failures):
        with pytest.raises(UsageError):
            function(summary)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")
@pytest.mark.parametrize(
    ("rows", "plots"),
    [
        ([("a", 1, 0, None, {"errors": 100, "ttft_ms_p50": None})], 0),
        ([("a", 1, None, None)], 1),
        ([("a", 1, 100, 10, {"complete": False})], 1),
        ([("$x^$", 1, 100, 10), ("b" * 300, 2, 9, None), ("c", 1, 9, 9, {"concurrency": None})], 3),
    ],
    ids=["failed", "no token counts", "interrupted", "mixed"],
)
def test_the_notebooks_cells_survive_partial_results(rows, plots):
    cells = {cell.id: cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if "outputs" in cell}
    table = launches(*rows)
    variables = {
        "run": SimpleNamespace(hardware="CPU"),
        "sweep": Sweep(),
        "measured": points.Measurement(table, points.request_table([]), []),
        "points": table,
        "summary": summarize(table),
    }
    plt.close("all")
    with plt.rc_context():
        for name, source in cells.items():
            if name not in ("parameters", "start", "measure", "findings"):
                exec(source, variables)
    assert len(plt.get_fignums()) == plots
    plt.close("all")
