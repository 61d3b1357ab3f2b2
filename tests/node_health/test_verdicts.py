"""Verdicts and findings on simulated GPUs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rackbook import Finding
from rackbook.node_health import answer, device_table, explain, metrics, speed
from rackbook.node_health.findings import nodes_to_exclude
from simulated_gpus import bus_id, example, rounds_of, simulate


def speeds(**changed):
    return [changed.get(f"gpu{rank}", 1.0) for rank in range(16)]


def judged(seen):
    """The verdicts other than ok by rank, and the subjects of each problem and warning by code."""
    devices = device_table(seen)
    verdicts = devices[devices["verdict"] != "ok"].set_index("rank")["verdict"].to_dict()
    return verdicts, {it.code: it.subjects for it in explain(seen, devices) if it.level != "info"}


def setting(column, value, query):
    def edit(samples):
        samples.loc[samples.eval(query), column] = value

    return edit


def test_healthy_gpus_that_differ_by_five_percent_are_ok():
    seen = simulate(np.linspace(0.975, 1.025, 16))
    assert judged(seen) == ({}, {})
    assert not speed.needs_retest(seen.speeds)
    assert answer(seen, device_table(seen)).startswith("Yes")


def test_slow_gpus_are_named_with_their_bus_id_their_loss_and_its_cause():
    seen = example(8)
    devices = device_table(seen)
    slow = devices[devices["verdict"] != "ok"]
    assert list(slow["verdict"]) == ["slow", "slow"]
    assert list(slow["gemm_ratio"]) == pytest.approx([0.85, 0.86], abs=0.025)
    assert list(slow["memory_ratio"]) == pytest.approx([1, 1], abs=0.01)
    assert slow["expected_gemm_tflop_s"].iloc[0] == pytest.approx(655, rel=0.01)
    found = {it.subjects[0]: it for it in explain(seen, devices) if it.level == "problem"}
    assert [it.code for it in found.values()] == ["slow-device"] * 2
    assert found["node3"].subjects == ["node3", bus_id(5)]
    assert "500 W" in found["node3"].text and "700 W" in found["node3"].text
    assert "heat" in found["node7"].text
    assert nodes_to_exclude(found.values(), seen.hosts) == ["node3", "node7"]

    table = metrics(seen, devices).set_index(["case", "metric"]).sort_index()["value"]
    assert table["all devices", "slow"].item() == 2
    assert len(table["node", "gemm_tflop_s"]) == 8
    assert table["slowest device", "gemm_tflop_s"].item() < 580


@pytest.mark.parametrize(
    ("test", "retest", "verdicts", "codes"),
    [
        (speeds(gpu3=0.9), speeds(gpu3=0.9), {3: "slow"}, {"slow-device"}),
        (speeds(gpu3=0.5), speeds(), {}, set()),
        (speeds(gpu3=0.5), None, {3: "inconclusive"}, {"inconclusive"}),
        (speeds(gpu3=0.95), speeds(gpu3=0.95), {}, set()),
        (speeds(gpu3=0.95), speeds(gpu4=0.5), {4: "inconclusive"}, {"inconclusive"}),
        ([1, 0.8], [1, 0.8], {1: "slow"}, {"slow-device"}),
        ([1, 0.8, 0.8], [1, 0.8, 0.8], {1: "slow", 2: "slow"}, {"slow-device"}),
        ([0.6, 0.6], [0.6, 0.6], {0: "slow", 1: "slow"}, {"all-slow"}),
        ([0.6], [1.0], {}, set()),
    ],
    ids=["slow", "recovered", "no retest", "5%", "only retest", "two", "most", "all", "cold"],
)
def test_a_device_is_accused_only_if_a_retest_confirms_it(test, retest, verdicts, codes):
    found = judged(simulate(test, retest))
    assert (found[0], set(found[1])) == (verdicts, codes)


def test_a_loss_within_the_spread_of_a_large_cluster_is_only_a_warning():
    true = np.random.default_rng(0).normal(1, 0.022, 1024).clip(0.95)
    true[0] = 0.92
    assert judged(simulate(true, true)) == ({}, {"device-borderline": ["node1", bus_id(0)]})


def test_a_cluster_that_is_slow_everywhere_is_compared_with_the_published_value():
    seen = simulate([0.5] * 16, [0.5] * 16)
    devices = device_table(seen)
    assert devices["gemm_ratio"].median() == pytest.approx(330 / (0.85 * 795), rel=0.01)
    assert nodes_to_exclude(explain(seen, devices), seen.hosts) == []
    assert answer(seen, devices).startswith("No")


def test_a_gpu_that_fades_in_a_long_load_is_not_cleared_by_a_short_retest():
    fading = np.ones((8, 8))
    fading[2, 4:] = 0.8
    assert judged(simulate(fading, np.ones(8)))[0] == {2: "inconclusive"}


def test_noise_or_the_lack_of_any_reference_gives_no_verdict():
    noisy, _ = judged(simulate(speeds(), speeds(), noise=0.3, rounds=24))
    assert list(noisy.values()) == ["inconclusive"] * 16
    alone = simulate([1.0], model="NVIDIA X1")
    assert judged(alone)[0] == {0: "inconclusive"}
    assert "comparison with peers" in set(alone.not_checked["check"])


def test_models_are_compared_only_with_their_own_kind():
    edit = setting("model", "NVIDIA X1", "rank >= 8")
    assert judged(simulate([1] * 8 + [0.4] * 8, edit=edit)) == ({}, {})


@pytest.mark.parametrize(
    "edit",
    [
        setting("wrong", 1, "rank == 9 and round >= 5"),
        setting("digest", "b", "rank == 9"),
        setting("kind", "error", "rank == 9 and kind == 'round'"),
    ],
    ids=["differs from itself", "differs from its peers", "CUDA error"],
)
def test_a_device_that_computes_wrongly_is_faulty(edit):
    def with_error(samples):
        edit(samples)
        samples["error"] = "CUDA error: uncorrectable ECC error encountered"

    verdicts, found = judged(simulate(speeds(), edit=with_error))
    assert (verdicts, found) == ({9: "faulty"}, {"gpu-fault": ["node2", bus_id(1)]})


def test_an_error_on_every_device_accuses_none():
    def edit(samples):
        samples.loc[samples["round"] > 3, ["kind", "error"]] = "error", "no kernel image"

    assert judged(simulate([1, 1], edit=edit))[0] == {0: "inconclusive", 1: "inconclusive"}


def test_of_two_devices_that_disagree_neither_is_accused():
    verdicts, found = judged(simulate([1, 1], edit=setting("digest", "b", "rank == 1")))
    assert verdicts == {0: "inconclusive", 1: "inconclusive"}
    assert set(found) == {"results-differ", "inconclusive"}


def test_slow_host_copies_are_explained_by_the_pcie_link():
    edit = setting("host_to_device_gb_s", 26, "rank == 2")
    seen = simulate(speeds(), speeds(), edit=edit, readings={2: {"pcie_gen": 4}})
    found = {it.code: it.text for it in explain(seen, device_table(seen)) if it.level == "problem"}
    assert set(found) == {"gpu-fault", "slow-device"}
    assert "PCIe 4" in found["slow-device"]


def test_an_incomplete_launch_clears_nobody():
    verdicts, _ = judged(simulate(speeds(), edit=setting("complete", False, "kind == 'round'")))
    assert list(verdicts.values()) == ["inconclusive"] * 16


def test_findings_of_the_probe_exclude_a_minority_but_never_every_node():
    hosts = ["a", "b", "c"]
    assert nodes_to_exclude([Finding("problem", "node-differs", "", hosts)], hosts) == []
    assert nodes_to_exclude([Finding("problem", "gpu-missing", "", "b")], hosts) == ["b"]


@settings(max_examples=8)
@given(st.sampled_from([2, 8, 64, 8192]), st.integers(0, 99))
def test_at_any_size_only_the_slow_gpu_is_found(count, seed):
    true = np.random.default_rng(seed).normal(1, 0.01, count).clip(0.97, 1.03)
    true[seed % count] = 0.89
    passes = [rounds_of(true, retest=it, rounds=2, seed=seed, seconds=9) for it in (False, True)]
    table = speed.compare(pd.concat(passes), speed.GPU_TOLERANCE)
    assert list(table.loc[table["state"] == "slow", "rank"]) == [seed % count]
