"""Tables, findings, the answer and plots, from real counts and simulated times."""

import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import rackbook
from rackbook import context_parallel as cp
from rackbook.context_parallel.measuring import Timings, times_per_rank
from rackbook.errors import UsageError

COUNTS = cp.count(cp.Study(documents="6000,1000,1192"))


def found(counts, timings=None):
    return {finding.code: finding for finding in cp.explain(counts, timings)}


def numbers(text):
    return re.findall(r"\d+(?:[,.]\d+)*", text)


def samples(launches=3, counts=COUNTS):
    """A block takes 100 µs, and every second iteration is disturbed."""
    rows = [
        {"launch": launch, "plan": name, "share": share, "rank": share, "host": f"node{share}"}
        | {"time_us": work * 100 * noise * (1 + launch / 500)}
        for launch in range(launches)
        for noise in (1, 3)
        for name, made in counts.plans.items()
        for share, work in enumerate(made.work)
    ]
    return pd.DataFrame(rows).assign(gather_us=2000.0, launch_bound=False, complete=True)


def timings(rows, counts=COUNTS, **changes):
    usual = {"errors": dict.fromkeys(COUNTS.plans, 0.004), "processes": 4}
    usual |= {"device": "cuda", "hardware": "NVIDIA X1", "dtype": "bfloat16"}
    return Timings(times_per_rank(rows, counts), **usual | changes)


def test_the_finding_names_the_plan_to_use_and_its_gain_over_head_tail():
    gain = COUNTS.plans["head_tail"].work.max() / COUNTS.plans["balanced"].work.max()
    assert list(found(COUNTS)) == ["best-plan"]
    assert found(COUNTS)["best-plan"].subjects == ["balanced"]
    for text in (found(COUNTS)["best-plan"].text, cp.answer(COUNTS)):
        assert "balanced" in text
        assert f"{gain:.2f}" in text


@pytest.mark.parametrize(
    ("parameters", "advice"),
    [
        ({"mask": "causal"}, "head_tail"),
        ({"documents": "2K,2K,2K,2K"}, "contiguous"),
        ({"documents": "6000,1000,1192", "plans": "striped,ptrr"}, "ptrr"),
        ({"ranks": 1}, "head_tail"),
    ],
)
def test_our_own_plan_is_not_advised_where_a_simpler_one_is_as_good(parameters, advice):
    assert found(cp.count(cp.Study(**parameters)))["best-plan"].subjects == [advice]


def test_padding_and_too_few_blocks_are_reported():
    little = found(cp.count(cp.Study(documents="8000")))
    assert numbers(little["padded"].text) == ["8,000", "8,192", "512"]
    much = found(cp.count(cp.Study(documents="1000", ranks=16)))
    assert (little["padded"].level, much["padded"].level) == ("info", "warning")
    assert numbers(much["coarse-blocks"].text) == [f"{8 / (36 / 16):.2f}", "1"]


def test_own_plans_come_from_a_file_or_a_cell_and_never_replace_ours():
    Path("mine.py").write_text(
        "def striped(mask, ranks):\n    assert ranks == 4\n"
        "    return [block // 2 % 4 for block in range(mask.blocks)]\n"
    )

    def backwards(mask, ranks):
        return np.arange(mask.blocks)[::-1] % ranks

    counts = cp.count(cp.Study(plans="mine.py:striped,striped", batches=2), backwards)
    assert list(counts.summary["plan"]) == ["head_tail", "own_striped", "striped", "backwards"]
    assert list(counts.scaling.query("plan == 'own_striped'")["ranks"]) == [4]
    with pytest.raises(UsageError, match="the plan own_striped failed on 2 ranks: Assertion"):
        cp.count(cp.Study(plans="mine.py:striped", ranks=2))
    with pytest.raises(UsageError, match="Did you mean 'striped'"):
        cp.count(cp.Study(plans="mine.py:stripes"))


def test_the_typical_batch_is_the_middle_one_by_head_tail():
    counts = cp.count(cp.Study(batches=5))
    usual = counts.batches.query("plan == 'head_tail'")["imbalance"]
    assert counts.plans["head_tail"].imbalance == usual.median() == usual.iloc[counts.typical]


def test_times_in_step_with_the_counts_bear_the_prediction_out():
    measured = timings(samples())
    first = measured.launches.query("launch == 0").set_index("plan")
    for name, made in COUNTS.plans.items():
        assert first["attention_ms"][name] == pytest.approx(made.work.max() / 10)
        assert first["measured_imbalance"][name] == pytest.approx(made.imbalance)
    findings = found(COUNTS, measured)
    assert list(findings) == ["best-plan", "measured-time", "as-predicted"]
    assert "inconclusive" not in findings["measured-time"].text
    assert "2.00" in numbers(findings["measured-time"].text)
    medians = measured.launches.groupby("plan")["attention_ms"].median()
    assert {f"{medians[name]:.1f}" for name in ("balanced", "head_tail")} <= set(
        numbers(cp.answer(COUNTS, measured))
    )


def test_a_measured_speedup_is_shown_with_the_prediction_for_the_same_batch():
    counts = cp.count(cp.Study())
    rows = samples(counts=counts)
    rows.loc[rows["plan"] == "head_tail", "time_us"] *= np.where(
        rows.query("plan == 'head_tail'")["launch"] == 2, 1.5, 1.1
    )
    overall = counts.summary.set_index("plan")["speedup"]["balanced"]
    typical = counts.plans["head_tail"].work.max() / counts.plans["balanced"].work.max()
    assert abs(typical - overall) > 0.05
    expected = [f"{speedup:.2f}×" for speedup in (overall, 1.1 * typical, typical)]
    assert re.findall(r"[\d.]+×", cp.answer(counts, timings(rows, counts))) == expected
    text = found(counts, timings(rows, counts))["measured-time"].text
    assert re.findall(r"[\d.]+×", text) == expected[1:]


def test_one_launch_gives_no_verdict():
    measured = timings(samples(launches=1))
    assert "inconclusive" in found(COUNTS, measured)["measured-time"].text
    assert "inconclusive" in cp.answer(COUNTS, measured)


@pytest.mark.parametrize("rank", range(4))
def test_the_slow_rank_is_named_even_where_another_is_busier(rank):
    rows = samples()
    rows.loc[rows["share"] == rank, "time_us"] *= 1.5
    text = found(COUNTS, timings(rows))["off-prediction"].text
    assert re.findall(r"rank \d on \w+", text) == [f"rank {rank} on node{rank}"]


def test_a_fixed_cost_or_one_slow_launch_accuses_no_rank():
    fixed, once = samples(), samples(launches=1)
    fixed["time_us"] += 30_000
    once.loc[once["share"] == 2, "time_us"] *= 1.5
    for rows in (fixed, once):
        assert "node" not in found(COUNTS, timings(rows))["off-prediction"].text


def test_times_that_the_host_set_give_no_verdict_on_the_plans():
    measured = timings(samples().assign(time_us=300.0, launch_bound=True))
    assert list(found(COUNTS, measured)) == ["best-plan", "launch-bound"]
    assert cp.highlights(measured).frame["launch_bound"].all()
    assert cp.answer(COUNTS, measured) == cp.answer(COUNTS)
    saved = set(cp.metrics(COUNTS, measured)["metric"])
    assert saved == {"imbalance", "remote_share", "planning_ms", "gather_ms"}


def test_an_idle_gpu_that_waits_for_its_host_is_not_called_slow():
    rows = samples()
    rows["launch_bound"] = rows["time_us"] < 25_000
    findings = found(COUNTS, timings(rows.assign(time_us=rows["time_us"].clip(25_000))))
    assert "launch kernels" in findings["off-prediction"].text
    assert "measured-time" in findings


def test_it_is_a_warning_where_the_advised_plan_measures_slower_than_head_tail():
    rows = samples()
    rows.loc[rows["plan"] == "balanced", "time_us"] *= 2
    finding = found(COUNTS, timings(rows))["measured-time"]
    assert (finding.level, finding.subjects) == ("warning", ["balanced"])
    assert not cp.answer(COUNTS, timings(rows)).startswith(cp.answer(COUNTS)[:20])


def test_a_wrong_result_is_a_problem_and_its_times_are_left_out():
    measured = timings(samples(), errors={"balanced": 1.4, "head_tail": 0.004})
    findings = found(COUNTS, measured)
    assert (findings["wrong-output"].level, findings["wrong-output"].subjects) == (
        "problem",
        ["balanced"],
    )
    assert "measured-time" not in findings
    assert list(cp.highlights(measured).frame.query("not correct_output").index) == ["balanced"]
    assert re.search("wrong.*balanced", cp.answer(COUNTS, measured))
    assert "balanced" not in set(
        cp.metrics(COUNTS, measured).query("unit == 'ms' and launch > 0")["case"]
    )


def test_a_plan_that_lacks_a_rank_has_no_time_and_a_broken_launch_no_verdict():
    rows = samples(launches=1).assign(complete=False)
    measured = timings(rows[(rows["plan"] != "ptrr") | (rows["share"] != 1)])
    assert set(COUNTS.plans) - set(measured.launches["plan"]) == {"ptrr"}
    assert list(found(COUNTS, measured)) == ["best-plan"]
    assert "incomplete" in cp.plot_timing(COUNTS, measured).get_suptitle()
    assert not cp.highlights(measured).frame["complete"].any()
    assert not cp.answer(COUNTS, replace(measured, ended_early=True)).startswith("Use")
    nothing = replace(measured, shares=times_per_rank(rows[:0], COUNTS))
    assert list(found(COUNTS, nothing)) == ["best-plan"]
    assert (
        repr(cp.plot_timing(COUNTS, nothing)) == repr(cp.highlights(nothing)) == nothing.why_empty
    )


def test_a_large_mask_is_drawn_small_and_still_shows_a_striped_plans_ranks():
    counts = cp.count(cp.Study(mask="causal", tokens="128K", plans="striped"))
    figure = cp.plot_masks(counts)
    picture = figure.axes[1].images[0].get_array()
    assert picture.shape[:2] == (256, 256)
    assert len(np.unique(picture[:, 0], axis=0)) == 4
    assert numbers(figure.get_suptitle()) == ["131,072", "4", "4"]  # one row in four


def test_a_mask_is_drawn_on_the_callers_axes():
    figure, axes = plt.subplots()
    assert cp.plot_masks(COUNTS, plan="ptrr", ax=axes) is figure
    assert len(axes.images) == 1
    with pytest.raises(UsageError, match="6 Axes"):
        cp.plot_masks(COUNTS, ax=axes)
    plt.close(figure)


@pytest.mark.slow
def test_each_saved_table_works_with_each_function_or_is_refused_clearly():
    measured, run = timings(samples()), rackbook.start("context_parallel", COUNTS.study)
    for name in ("summary", "batches", "shares", "scaling"):
        run.save(name, getattr(COUNTS, name))
    run.save("timings", measured.shares)
    run.save("launches", measured.launches)
    run.finish()
    tables = rackbook.load(run.folder).tables
    accepted = {
        cp.explain: {"summary", "batches"},
        cp.answer: {"summary", "batches"},
        cp.highlights: {"summary", "batches"},
        cp.plot_trade_off: {"summary", "batches"},
        cp.plot_work: {"shares", "timings"},
        cp.plot_scaling: {"scaling", "batches"},
        lambda table: cp.plot_timing(tables["summary"], table): {"timings"},
        lambda table: cp.explain(COUNTS, table): set(),
        cp.plot_masks: set(),
        cp.metrics: set(),
    }
    for function, names in accepted.items():
        for name, table in tables.items():
            with nullcontext() if name in names else pytest.raises(UsageError):
                function(table)
    assert cp.explain(tables["summary"]) == cp.explain(tables["batches"]) == cp.explain(COUNTS)
    with pytest.raises(UsageError, match="head_tail"):
        cp.explain(tables["summary"].query("plan != 'head_tail'"))
    with pytest.raises(UsageError, match="same batches"):
        cp.explain(cp.count(cp.Study(batches=2)).batches[1:])
    first_plan = cp.plot_work(tables["timings"]).axes[0]  # launches must not add up
    assert first_plan.dataLim.ymax == COUNTS.plans["contiguous"].work.max()
