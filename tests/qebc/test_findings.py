"""From samples with known times to tables and findings."""

import itertools

import pandas as pd
import pytest

from rackbook import qebc
from rackbook.inputs.units import format_time
from rackbook.qebc import measuring
from rackbook.qebc.spec import Lookups

ERRORS = {"int8": 0.006, "int4": 0.1}


def usual_time(variant, dtype, batch, replicas, **_):
    fixed, each = {"eager": (150, 20), "accelerated": (10, 10)}[variant]
    return (fixed + each * batch * (0.5 if dtype == "int4" else 1)) * (1 + replicas) / 2


def measured(time=usual_time, hosts=("a",), launches=3, changed=None, node=None, **parameters):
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
                us = time(**row) * (1 + launch / 10 + hash((launch, batch, len(variant))) % 9 / 1e3)
                row |= {"p50_us": us, "mean_us": us, "p99_us": us * (1.5 + rank)}
                if (dtype, replicas) == ("int8", 1):
                    row |= {"python_share": 0.8 / batch, "memory_share": 0.1 + batch / 200}
                timings.append(row | {"lookups": 520 * batch, "bytes": 70_000 * batch})
    for host, dtype, variant in itertools.product(hosts, ERRORS, ("eager", "accelerated")):
        row = {"variant": variant, "dtype": dtype, "status": "ok", "model_bytes": 1 << 30}
        row |= {"host": host}
        built.append(row | ({"error": ERRORS[dtype]} if variant == "eager" else {"huge_pages": 1}))
    built += [built[1] | changed] if changed else []
    variants = measuring.variants_of(pd.DataFrame(built))
    rows = measuring.replicas_together(pd.DataFrame(timings), pd.DataFrame(limits))
    about = {"device": "cpu", "hardware": "CPU, not GPU", "cores": 2, "ranks": 2}
    about |= {"cache_bytes": 1 << 25, "folded": 0, "passes": 0, **(node or {})}
    summary = measuring.summarize(rows, variants)
    return measuring.Measurement(Lookups(**parameters), summary, rows, variants, about, [])


def texts(measurement, code):
    return [finding.text for finding in qebc.explain(measurement) if finding.code == code]


def test_replicas_add_up_their_rates_and_the_worst_gives_the_p99():
    rows = measured(launches=1).summary.set_index(["variant", "dtype", "batch", "replicas"])
    row = rows.loc["eager", "int8", 100, 2]
    assert row["lookups_per_s"] == pytest.approx(2 * 52_000 / 3225e-6, rel=0.01)
    assert (row["p99_us"] / row["p50_us"], row["limit_gb_s"]) == pytest.approx((2.5, 20))


def test_a_drift_between_launches_does_not_widen_the_interval_of_a_speed_up():
    row = measured().summary.query("variant == 'accelerated'").iloc[0]
    assert 8.2 < row["speedup_low"] < 8.5 < row["speedup_high"] < 8.8


def test_the_fastest_variant_is_recommended_with_the_fastest_dtype_within_max_error():
    strict, lenient = (texts(measured(max_error=limit), "use") for limit in (0.01, 0.2))
    assert all("use accelerated with int8" in text and "at 0.6% error" in text for text in strict)
    assert "batch 100 × 20, use accelerated with int4" in lenient[1]
    assert "at 10% error" in lenient[1]


def test_a_larger_dtype_is_not_recommended_for_its_speed():
    measurement = measured(max_error=0.2)
    measurement.summary.loc[measurement.summary["dtype"] == "int4", "model_bytes"] *= 2
    assert all("with int8" in text for text in texts(measurement, "use"))


def test_too_few_launches_or_too_much_noise_recommend_nothing():
    def noisy(variant, launch, **_):
        return 100 if variant == "eager" else (40, 130, 90)[launch]

    for measurement in (measured(launches=1), measured(noisy)):
        assert all("inconclusive" in text for text in texts(measurement, "use"))


def test_the_best_throughput_respects_the_p99_limit():
    (loose,), (tight,) = (texts(measured(p99_limit_ms=ms), "best-throughput") for ms in (9, 2))
    assert "at batch 100 × 20, in 2 replicas" in loose
    assert "at batch 100 × 20, in 1 replica" in tight
    assert (
        "Nothing keeps p99 under 1.00 µs" in texts(measured(p99_limit_ms=1e-3), "over-p99-limit")[0]
    )


def test_the_bound_and_the_scaling_are_put_into_words():
    bound = texts(measured(), "bound")[0]
    assert "Python at batch 1 × 20 (80% of a call) and waiting for rows at batch 100" in bound
    (scaling,) = texts(measured(), "replica-scaling")
    assert "eager serves 1.33 ×" in scaling and "They hinder each other" in scaling


def test_an_output_that_was_wrong_in_one_launch_is_a_problem_and_has_no_figures():
    measurement = measured(changed={"status": "wrong", "difference": 0.5})
    assert "accelerated with int8 is off by 0.5" in texts(measurement, "wrong-output")[0]
    assert all("stay with eager" in text for text in texts(measurement, "use"))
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


def test_a_dtype_whose_eager_was_wrong_in_one_launch_has_no_figures_at_all():
    measurement = measured(changed={"variant": "eager", "status": "wrong", "error": 0.9})
    assert set(measurement.summary["dtype"]) == {"int4"}


def test_advice_to_stay_with_eager_gives_eagers_time():
    measurement = measured(lambda variant, **_: 1000 if variant == "eager" else 980)
    eager = measurement.summary["p50_us"].iloc[0]
    assert f"stay with eager and int8: {format_time(eager)} a" in texts(measurement, "use")[0]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("no-kernel", {"changed": {"reason": "lookup.c could not be built"}}),
        ("no-huge-pages", {"changed": {"huge_pages": 0.1}}),
        ("ids-reused", {"node": {"passes": 3.5}}),
        ("too-few-cores", {"threads": "1,4"}),
        ("unstable", {"time": lambda launch, **_: 100 * (1 + launch)}),
    ],
)
def test_a_caveat_appears_only_with_its_cause(code, cause):
    assert (len(texts(measured(**cause), code)), texts(measured(), code)) == (1, [])


def test_the_scaling_figure_has_a_panel_only_for_what_was_varied():
    figure = qebc.plot_scaling(measured())
    assert [axes.get_xlabel() for axes in figure.axes] == ["replicas", "p99 (dashed: the limit)"]


def test_of_many_nodes_the_slow_one_is_named_and_the_figures_are_the_middle_ones():
    def time(host, **row):
        return usual_time(**row) * (3 if host == "n7" else 1)

    measurement = measured(time, hosts=[f"n{number}" for number in range(64)])
    slow = [finding for finding in qebc.explain(measurement) if finding.code == "slow-node"]
    assert [finding.subjects for finding in slow] == [["n7"]]
    assert list(measurement.summary["p50_us"]) == list(measured().summary["p50_us"])
    assert qebc.metrics(measurement)["subject"].nunique() == 64
