"""Tables and findings, from samples with known times and faults."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import rackbook
from rackbook.training import Training, analysis, answer, explain, findings, step_parts

STEPS = 5


def simulate(ranks=4, slow=None, noise=0.0, seed=0, parallelism="ddp", step_ms=150.0):
    """The samples of one launch whose compute takes 100 ms, times `slow[rank]`."""
    random, rows = np.random.default_rng(seed), []
    for rank in range(ranks):
        own = {"parallelism": parallelism, "launch": 0, "rank": rank, "host": f"node{rank // 2}"}
        rows.append(own | {"kind": "state", "checksum": 7, "peak_memory_bytes": 1000 + rank})
        for step in range(-2, STEPS):
            time = step_ms if step >= 0 else 10 * step_ms
            rows.append(own | {"kind": "step", "step": step, "step_ms": time, "loss": 7 - step / 9})
        for step in range(STEPS):
            time = 100 * (slow or {}).get(rank, 1) * (1 + random.exponential(noise))
            phases = dict(zip(analysis.PHASES, [0.3 * time, 0.6 * time, 0.1 * time], strict=True))
            rows.append(own | phases | {"kind": "compute", "step": step, "compute_ms": time})
    samples = pd.DataFrame(rows)
    return samples.assign(own_ms=samples["compute_ms"], complete=True)


def tables_of(samples, device="cuda", all_reduce_us=1000.0):
    nodes = samples["host"].nunique()
    setup = vars(Training().workload(device, 2)) | {"model": "tiny", "nodes": nodes}
    setup |= {"tokens_per_rank": 3000, "flops_per_token": 1e10, "peak_tflop_s": 500.0}
    setup |= {"measured": True, "link_gbit_s": 400.0, "memory_bytes": 1 << 30}
    steps = analysis.step_table(samples)
    launches = analysis.launch_table(samples, steps)
    curve = {"collective": "all_reduce", "ranks": 2 * nodes, "nodes": nodes}
    tables = {
        "workload": pd.DataFrame([setup]),
        "steps": steps,
        "summary": analysis.summary_table(launches, setup).assign(error_share=0.0),
        "metrics": analysis.metric_table(launches, setup),
        "ranks": analysis.rank_table(samples, device),
        "collectives": pd.DataFrame(curve | {"bytes": [4096, 4 << 20], "time_us": all_reduce_us}),
    }
    parts = step_parts(tables, [nodes])
    return tables | {"forecast": parts.assign(step_ms=parts["compute_ms"])}


def found(listed, level=None):
    return {it.code: it.subjects for it in listed if level in (None, it.level)}


def checks(samples):
    return list(findings.of_samples(samples, analysis.step_table(samples), 1))


def test_the_summary_leaves_out_warm_up_and_takes_the_slowest_ranks_compute():
    (row,) = tables_of(simulate(slow={2: 1.2}))["summary"].to_dict("records")
    assert (row["nodes"], row["ranks"], row["peak_memory_bytes"]) == (2, 4, 1003)
    times = [row[name] for name in ("step_ms", "compute_ms", "backward_ms", "exposed_ms")]
    assert times == approx([150, 120, 72, 30])
    assert (row["tokens_per_s"], row["mfu"]) == approx((80_000, 0.4))


@pytest.mark.parametrize(
    ("ranks", "slow", "subjects"),
    [
        (2, {1: 1.15}, ["node0", "rank 1"]),
        (4, {2: 1.15, 3: 1.3}, ["node1", "rank 2", "rank 3"]),
        (256, {77: 1.12}, ["node38", "rank 77"]),
    ],
)
def test_a_slow_gpu_is_named_with_its_host(ranks, slow, subjects):
    tables = tables_of(simulate(ranks, slow, noise=0.005))
    assert found(explain(tables), "problem") == {"slow-rank": subjects}
    assert subjects[0] in answer(tables)


def test_a_gpu_that_is_a_little_slow_is_only_a_warning():
    listed = explain(tables_of(simulate(slow={0: 1.07})))
    assert (found(listed, "problem"), "slow-rank" in found(listed, "warning")) == ({}, True)


def test_noisy_cpu_ranks_are_not_accused_but_one_at_a_third_of_the_speed_is():
    for seed in range(20):
        table = analysis.rank_table(simulate(slow={1: 3}, noise=0.25, seed=seed), "cpu")
        assert list(table["is_slow"]) == [False, True, False, False]
        assert not analysis.rank_table(simulate(noise=0.25, seed=seed), "cpu")["is_slow"].any()


def test_a_loss_that_is_not_finite_on_one_rank_or_does_not_fall_is_a_problem():
    samples = simulate()
    assert not checks(samples)
    rising = checks(samples.assign(loss=7 + samples["step"] / 9))
    assert found(rising, "problem") == {"loss-not-falling": ["ddp"]}
    samples.loc[(samples["rank"] == 3) & (samples["step"] == 4), "loss"] = float("nan")
    assert found(checks(samples), "problem") == {"loss-not-finite": ["ddp"]}
    assert "150" not in answer(tables_of(samples), checks(samples))


@pytest.mark.parametrize(("odd", "hosts"), [([3], ["node1"]), ([2, 3], ["node0", "node1"])])
def test_the_replica_that_differs_is_named_only_if_there_is_a_majority(odd, hosts):
    samples = simulate()
    samples.loc[samples["rank"].isin(odd), "checksum"] += 1
    assert found(checks(samples), "problem") == {"replicas-differ": hosts}


def test_the_fastest_parallelism_is_named_unless_they_are_close():
    for fsdp_ms, best in [(200.0, ["ddp"]), (151.0, ["ddp", "fsdp"]), (120.0, ["fsdp"])]:
        tables = tables_of(pd.concat([simulate(), simulate(parallelism="fsdp", step_ms=fsdp_ms)]))
        assert found(explain(tables))["fastest-measured"] == best
        assert f"under {best[0]}" in answer(tables)


def test_a_slow_step_is_blamed_on_the_network_even_if_the_baseline_is_fast():
    assert "compute" in answer(tables_of(simulate()))
    tables = tables_of(simulate(step_ms=400.0))
    assert "network" in answer(tables)
    tables["summary"]["error_share"] = -0.7
    assert found(explain(tables), "warning") == {"prediction-error": ["ddp"]}


def test_a_launch_that_ends_before_its_compute_is_timed_keeps_its_steps():
    cut = simulate(parallelism="fsdp").query("kind == 'step'")
    samples = pd.concat([simulate(), cut]).assign(complete=False)
    tables = tables_of(samples)
    assert list(tables["summary"]["step_ms"]) == [150, 150]
    assert list(tables["forecast"]["parallelism"]) == ["ddp"]
    assert "incomplete" in found(checks(samples))
    assert not found(explain(tables), "problem")
    assert not tables["metrics"]["complete"].any()


def test_the_tables_of_measure_can_be_explained_without_the_notebooks_forecast():
    tables = tables_of(simulate(slow={2: 1.3}, step_ms=300))
    del tables["forecast"], tables["summary"]["error_share"]
    assert found(explain(tables)).keys() >= {"slow-rank", "prediction-error"}
    assert "300 ms" in answer(tables)
    with pytest.raises(rackbook.Error, match="tables"):
        explain(tables["summary"])
