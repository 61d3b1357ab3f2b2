"""From samples with known times to tables and findings."""

import itertools
import re

import pandas as pd
import pytest

from rackbook import qebc
from rackbook.errors import UsageError
from rackbook.inputs.units import format_number
from rackbook.qebc import analysis
from rackbook.qebc.spec import Lookups

ERRORS = {"int8": 0.006, "int4": 0.1}


def usual_time(variant, dtype, batch, replicas, **_):
    fixed, each = {"eager": (150, 20), "accelerated": (10, 10)}[variant]
    return (fixed + each * batch * (0.5 if dtype == "int4" else 1)) * (1 + replicas) / 2


def measured(
    time=usual_time, hosts=("a",), launches=3, changed=None, node=None, drift=0.02, **parameters
):
    timings, limits, built = [], [], []
    for launch, host, replicas in itertools.product(range(launches), hosts, (1, 2)):
        for rank in range(replicas):
            place = {"launch": launch, "host": host, "rank": rank, "replicas": replicas}
            place |= {"threads": 1, "complete": True, "preempted": 0}
            limits.append(place | {"limit_gb_s": 10})
            for dtype, batch, variant in itertools.product(
                ERRORS if replicas == 1 else ["int8"], (1, 100), ("eager", "accelerated")
            ):
                row = place | {"variant": variant, "dtype": dtype, "batch": batch, "pooling": 20.0}
                us = time(**row) * (
                    1 + launch * drift + hash((launch, batch, len(variant))) % 9 / 1e3
                )
                row |= {"p50_us": us, "mean_us": us, "p99_us": us * (1.5 + rank)}
                if (dtype, replicas) == ("int8", 1):
                    row |= {"python_share": 0.8 / batch, "memory_share": 0.1 + batch / 200}
                timings.append(row | {"lookups": 520 * batch, "bytes": 70_000 * batch})
    for host, dtype, variant in itertools.product(hosts, ERRORS, ("eager", "accelerated")):
        row = {"variant": variant, "dtype": dtype, "status": "ok", "model_bytes": 1 << 30}
        row |= {"host": host, "added_bytes": -4096}
        built.append(row | ({"error": ERRORS[dtype]} if variant == "eager" else {"huge_pages": 1}))
    built += [built[1] | changed] if changed else []
    variants = analysis.worst_status(pd.DataFrame(built))
    rows = analysis.combine_replicas(pd.DataFrame(timings), pd.DataFrame(limits), variants)
    about = {"device": "cpu", "hardware": "CPU, not GPU", "cores": 2, "ranks": 2}
    about |= {"cache_bytes": 1 << 25, "folded": 0, "passes": 0, **(node or {})}
    summary = analysis.summarize(rows)
    return analysis.Measurement(
        Lookups(**{"threads": 1} | parameters), summary, rows, variants, about, []
    )


def texts(measurement, code):
    return [finding.text for finding in qebc.explain(measurement) if finding.code == code]


def numbers(text):
    return [float(word.replace(",", "")) for word in re.findall(r"\b\d(?:[\d,.]*\d)?", text)]


def choices(measurement):
    return qebc.recommend(measurement)[["batch", "variant", "dtype"]].to_numpy().tolist()


def test_replicas_add_up_their_rates_and_the_worst_gives_the_p99():
    rows = measured(launches=1).summary.set_index(["variant", "dtype", "batch", "replicas"])
    row = rows.loc["eager", "int8", 100, 2]
    assert row["lookups_per_s"] == pytest.approx(2 * 52_000 / 3225e-6, rel=0.01)
    assert (row["p99_us"] / row["p50_us"], row["limit_gb_s"]) == pytest.approx((2.5, 20))


def test_a_drift_between_launches_does_not_widen_the_interval_of_a_speed_up():
    row = measured(drift=0.1).summary.query("variant == 'accelerated'").iloc[0]
    assert 8.2 < row["speedup_low"] < 8.5 < row["speedup_high"] < 8.8


def test_the_fastest_variant_is_recommended_with_the_fastest_dtype_within_max_error():
    strict, lenient = (measured(max_error=limit) for limit in (0.01, 0.2))
    assert choices(strict) == [[1, "accelerated", "int8"], [100, "accelerated", "int8"]]
    assert all("int8" in text and "0.6%" in text for text in texts(strict, "use"))
    assert choices(lenient)[1] == [100, "accelerated", "int4"]
    assert all(word in texts(lenient, "use")[1] for word in ("accelerated", "int4", "10%"))


def test_a_larger_dtype_is_not_recommended_for_its_speed():
    measurement = measured(max_error=0.2)
    measurement.summary.loc[measurement.summary["dtype"] == "int4", "model_bytes"] *= 2
    assert set(qebc.recommend(measurement)["dtype"]) == {"int8"}


def test_too_few_launches_or_too_much_noise_recommend_nothing():
    def noisy(variant, launch, **_):
        return 100 if variant == "eager" else (40, 130, 90)[launch]

    for measurement in (measured(launches=1), measured(noisy)):
        assert set(qebc.recommend(measurement)["verdict"]) == {"inconclusive"}
        assert all(
            "inconclusive" in it for it in [*texts(measurement, "use"), qebc.answer(measurement)]
        )


def test_the_best_throughput_respects_the_p99_limit():
    (loose,), (tight,) = (texts(measured(p99_limit_ms=ms), "best-throughput") for ms in (9, 2))
    assert {100, 20, 9_000} <= {*numbers(loose)} and "2 replicas" in loose
    assert {100, 20, 2_000} <= {*numbers(tight)} and "1 replica" in tight
    measurement = measured(p99_limit_ms=1e-3)
    lowest = pytest.approx(measurement.summary.query("dtype == 'int8'")["p99_us"].min(), rel=0.01)
    assert numbers(texts(measurement, "over-p99-limit")[0]) == [1, lowest, 1, 20]


def test_the_bottleneck_and_the_scaling_are_reported_with_their_numbers():
    assert re.search(r" 1 .*Python.*80%.* 100 .*memory.*60%", texts(measured(), "bound")[0])
    (scaling,) = texts(measured(), "replica-scaling")
    assert numbers(scaling) == [100, 20, 1, 2, 1.33, 1.33] and "capacity" in scaling
    (linear,) = texts(measured(lambda **_: 100), "replica-scaling")
    assert numbers(linear)[-1] == 2 and "capacity" not in linear


def test_on_a_gpu_the_overhead_is_said_to_include_kernel_launches():
    on_gpu = measured(node={"device": "cuda"})
    for source in (on_gpu, on_gpu.launches.assign(hardware="NVIDIA X1")):
        assert re.search(r" 1 .*kernel launches \(80%", texts(source, "bound")[0])
    assert "launches" not in texts(on_gpu.launches.assign(hardware="CPU, not GPU"), "bound")[0]


def test_the_scaling_in_the_text_is_the_one_in_the_plot_when_one_launch_is_slow():
    def time(replicas, launch, **_):  # the geometric mean of the three ratios is 1.01
        return 100 if replicas == 1 else (125, 125, 497)[launch]

    measurement = measured(time, drift=0)
    (text,) = texts(measurement, "replica-scaling")
    one, two = qebc.plot_scaling(measurement).axes[1].lines[0].get_ydata()
    assert two / one == pytest.approx(1.6, abs=0.02)
    assert numbers(text)[-2] == round(two / one, 2) and "inconclusive" in text


def test_the_speed_of_a_dtype_is_the_ratio_of_the_medians_in_the_table():
    def time(dtype, launch, **_):
        return 100 if dtype == "int8" else (50, 50, 400)[launch]

    (text,) = texts(measured(time, drift=0), "dtypes")
    assert float(re.search(r"([\d.]+)×", text)[1]) == pytest.approx(2, abs=0.03)


def test_the_speed_up_in_the_answer_is_the_one_in_the_plot():
    def time(variant, launch, **_):
        return 100 if variant == "eager" else (20, 20, 40)[launch]

    measurement = measured(time)
    plotted = qebc.plot_speedup(measurement).axes[0].lines[0].get_ydata()[-1]
    assert f"{plotted:.2f}×" in qebc.answer(measurement)


def test_an_output_that_was_wrong_in_one_launch_is_a_problem_and_has_no_results():
    measurement = measured(changed={"status": "wrong", "difference": 0.5})
    (wrong,) = (found for found in qebc.explain(measurement) if found.code == "wrong-output")
    assert (wrong.level, wrong.subjects, numbers(wrong.text)) == ("problem", ["accelerated"], [0.5])
    assert set(qebc.recommend(measurement)["variant"]) == {"eager"}
    for rows in (measurement.per_launch, analysis.as_measurement(measurement.launches).summary):
        assert rows.query("variant == 'accelerated' and dtype == 'int8'").empty
    assert not qebc.metrics(measurement)["case"].str.contains("accelerated int8").any()


@pytest.mark.parametrize(
    ("code", "changed"),
    [
        ("wrong-output", {"status": "wrong", "difference": 0.5}),
        ("refused", {"status": "refused", "reason": "out of memory"}),
        ("no-kernel", {"reason": "lookup.c could not be built"}),
    ],
)
def test_a_fault_of_one_node_names_that_node(code, changed):
    measurement = measured(hosts=("a", "b", "c"), changed=changed | {"host": "b"})
    (finding,) = (found for found in qebc.explain(measurement) if found.code == code)
    assert " on b" in finding.text and "b" in finding.subjects and finding.level != "info"


def test_a_dtype_whose_eager_was_wrong_in_one_launch_has_no_results_at_all():
    measurement = measured(changed={"variant": "eager", "status": "wrong", "error": 0.9})
    assert set(measurement.summary["dtype"]) == {"int4"}


def test_advice_to_stay_with_eager_gives_eagers_time():
    measurement = measured(lambda variant, **_: 1000 if variant == "eager" else 980)
    eager = measurement.summary["p50_us"].iloc[0]
    assert choices(measurement)[0] == [1, "eager", "int8"]
    assert f"{format_number(eager)} µs" in texts(measurement, "use")[0]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("no-kernel", {"changed": {"reason": "lookup.c could not be built"}}),
        ("no-huge-pages", {"changed": {"huge_pages": 0.1}}),
        ("ids-reused", {"node": {"passes": 3.5}}),
        ("too-few-cores", {"threads": "1,4"}),
        ("unstable", {"time": lambda launch, **_: 100 + 7 * launch}),
    ],
)
def test_a_warning_appears_only_with_its_cause(code, cause):
    assert (len(texts(measured(**cause), code)), texts(measured(), code)) == (1, [])


@pytest.mark.parametrize(
    ("cause", "subject"),
    [
        ({"changed": {"status": "wrong", "difference": 1}}, "accelerated"),
        ({"changed": {"status": "wrong", "difference": 1, "host": "n1"}}, "n1"),
        ({"time": lambda host, **row: usual_time(**row) * (3 if host == "n2" else 1)}, "n2"),
        ({"node": {"ended_early": True}}, "incomplete"),
    ],
)
def test_the_answer_leads_with_a_problem(cause, subject):
    hosts = ("n0", "n1", "n2")
    problem, _ = qebc.answer(measured(hosts=hosts, **cause)).split(";")
    assert subject in problem and ";" not in qebc.answer(measured(hosts=hosts))


PLOTS = [qebc.plot_latency, qebc.plot_speedup, qebc.plot_bounds, qebc.plot_scaling]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["summary", "launches", "per_launch"])
def test_each_table_of_timings_can_be_explained_and_plotted(name):
    measurement = measured(hosts=("a", "$x^$"))
    table = getattr(measurement, name)
    for code in ("use", "best-throughput", "bound"):
        assert texts(table, code) == texts(measurement, code) != []
    assert numbers(texts(table, "replica-scaling")[0])[-1] == 1.33
    assert qebc.answer(table) == qebc.answer(measurement)
    assert all(plot(table.query("dtype == 'int8'")).get_suptitle() for plot in PLOTS)
    assert qebc.latency_table(table).frame.equals(qebc.latency_table(measurement).frame)


def test_a_table_is_explained_with_the_limits_of_a_given_spec():
    found = qebc.explain(measured().summary, Lookups(p99_limit_ms=1e-3))
    assert "over-p99-limit" in {finding.code for finding in found}


def test_a_table_that_cannot_be_used_is_a_usage_error():
    measurement = measured()
    summary, launches = measurement.summary, measurement.launches
    for function in (qebc.explain, qebc.answer, qebc.recommend, *PLOTS):
        for table in (measurement.variants, summary[:0], pd.concat([summary, summary])):
            with pytest.raises(UsageError):
                function(table)
    for table in (summary, launches):
        with pytest.raises(UsageError, match="eager"):
            qebc.explain(table.query("variant != 'eager'"))
    with pytest.raises(UsageError, match="variants"):
        qebc.variant_table(summary)
    assert qebc.variant_table(measurement.variants).frame["added_bytes"].eq(0).all()


def test_the_launches_table_gives_the_same_metrics_as_the_measurement():
    measurement = measured()
    expected = qebc.metrics(measurement)
    assert len(expected) and qebc.metrics(measurement.launches)[list(expected)].equals(expected)


def test_of_many_nodes_the_slow_one_is_named_and_the_results_are_the_middle_ones():
    def time(host, **row):
        return usual_time(**row) * (3 if host == "n7" else 1)

    measurement = measured(time, hosts=[f"n{number}" for number in range(64)])
    slow = [finding for finding in qebc.explain(measurement) if finding.code == "slow-node"]
    assert [finding.subjects for finding in slow] == [["n7"]]
    assert list(measurement.summary["p50_us"]) == list(measured().summary["p50_us"])
    assert qebc.metrics(measurement)["subject"].nunique() == 64
