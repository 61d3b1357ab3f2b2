"""The arithmetic of a step and its forecast, on tables whose right answer is known."""

from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import rackbook
from rackbook.collectives import read_logs
from rackbook.errors import Error, UsageError
from rackbook.inputs.nccl_conventions import bus_factor
from rackbook.nsight import read_baseline
from rackbook.training import Training, measure, message_times, predict_step, step_parts
from rackbook.training.memory import fitting
from support import ROOT, nccl_log, saturating

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
LLAMA = Training(model="8B", sequence_length=8192, batch_size=2).workload("cuda", 8)


def ring(gb_s, nodes, per_node=8, hop_us=0.0, collectives=COLLECTIVES, powers=range(10, 35)):
    """The times of an ideal ring."""
    ranks = nodes * per_node
    rows = [
        (name, ranks, nodes, size, bus_factor(name, ranks) * (ranks * hop_us + size / gb_s / 1e3))
        for name in collectives
        for size in (1 << power for power in powers)
    ]
    return pd.DataFrame(rows, columns=["collective", "ranks", "nodes", "bytes", "time_us"])


def tables_of(*curves, work=LLAMA, nodes=4, forward_ms=900.0, optimizer_ms=0.0):
    setup = vars(work) | {"measured": True, "link_gbit_s": 800, "memory_bytes": 80 << 30}
    compute = {
        "forward_ms": forward_ms,
        "backward_ms": 2 * forward_ms,
        "optimizer_ms": optimizer_ms,
    }
    summary = pd.DataFrame({"parallelism": ["ddp", "fsdp", "hsdp"], "nodes": nodes, **compute})
    return {
        "workload": pd.DataFrame([setup]),
        "summary": summary.assign(compute_ms=sum(compute.values())),
        "collectives": pd.concat(curves),
    }


def test_the_8b_preset_has_llamas_parameters_and_torchtitans_mfu():
    assert LLAMA.parameters == 8_030_261_248
    assert 5762 * LLAMA.flops_per_token / 989e12 == approx(0.337, abs=0.001)
    assert Training(model="70b").workload("cuda", 8).parameters == 70_553_706_496


def test_half_the_bandwidth_costs_llama_little_and_sockets_make_its_step_four_times_as_long():
    tables = tables_of(ring(360, 4))
    healthy, halved, sockets = (
        predict_step(tables, "fsdp", 4, scale) for scale in (1, 0.5, 5 / 360)
    )
    sent = 8 * LLAMA.parameters - 2 * sum(LLAMA.units[-1])
    assert healthy["comm_ms"] == approx(sent * 31 / 32 / 360e6)
    assert 1 < halved["step_ms"] / healthy["step_ms"] < 1.01
    assert sockets["step_ms"] == approx(sockets["comm_ms"])
    assert sockets["step_ms"] > 4 * healthy["step_ms"]
    assert (healthy["limit"], sockets["limit"]) == ("compute", "network")
    assert (healthy["extrapolated"], halved["extrapolated"]) == (False, True)


def test_a_slow_gpu_costs_its_slowdown_only_where_compute_is_the_limit():
    tables = tables_of(ring(360, 4))
    for scale, cost in [(1, 1 / 0.9), (0.01, 1)]:
        slow, healthy = (predict_step(tables, "fsdp", 4, scale, it)["step_ms"] for it in (0.9, 1))
        assert slow / healthy == approx(cost, rel=0.001)


def test_on_cpus_fsdp_hides_nothing_and_ddp_hides_all_but_its_last_bucket():
    work = replace(LLAMA, device="cpu")
    tables = tables_of(ring(360, 4), work=work)
    fsdp, ddp = (predict_step(tables, name, 4) for name in ("fsdp", "ddp"))
    assert fsdp["step_ms"] == approx(2700 + fsdp["comm_ms"])
    assert ddp["step_ms"] == approx(2700 + 4 * work.vocab * work.hidden * 62 / 32 / 360e6)


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp", "hsdp"])
def test_a_ring_measured_on_two_nodes_predicts_the_same_ring_on_64(parallelism):
    work = Training().workload("cpu", 1)
    small, large = (tables_of(ring(0.025, nodes, 1, 50), work=work) for nodes in (2, 64))
    predicted, known = (predict_step(it, parallelism, 64) for it in (small, large))
    assert predicted["comm_ms"] == approx(known["comm_ms"], rel=0.001)
    assert (predicted["basis"], known["basis"]) == ("other layout", "same layout")


def test_the_time_is_taken_at_the_size_that_is_sent_and_not_from_the_plateau():
    curve = ring(400, 4)
    curve.loc[curve["bytes"].between(16 << 20, 64 << 20), "time_us"] *= 5
    rows = message_times(tables_of(curve), "ddp", 4).set_index("bytes")
    gb_s = rows.index * rows["calls"] * 62 / 32 / rows["total_ms"] / 1e6
    assert (gb_s[32 << 20], gb_s[14_336 * 4096 * 4]) == approx((80, 400))


def test_hsdp_uses_the_links_inside_a_node_and_only_its_all_reduce_feels_the_network():
    tables = tables_of(ring(400, 1), ring(50, 4))
    rows = message_times(tables, "hsdp", 4)
    across = rows.loc[rows["group"] == "rail", "total_ms"].sum()
    assert across == approx(4 * LLAMA.parameters * 1.5 / 50e6)  # eight rails share 50 GB/s
    assert set(rows.loc[rows["group"] == "node", "basis"]) == {"same layout"}
    halved = predict_step(tables, "hsdp", 4, 0.5)
    assert halved["comm_ms"] == approx(rows["total_ms"].sum() + across)


def test_nvlink_is_never_taken_for_the_network():
    healthy = predict_step(tables_of(ring(100, 4)), "fsdp", 4)
    for curve in (ring(400, 1), ring(400, 1)[:0]):  # one node, and one GPU
        assumed = predict_step(tables_of(curve, nodes=1), "fsdp", 4)
        assert assumed["comm_ms"] == approx(healthy["comm_ms"])  # 800 Gbit/s
        assert (assumed["basis"], assumed["high_ms"] > healthy["high_ms"]) == ("link rate", True)


@pytest.mark.parametrize(
    ("curve", "nodes", "basis"),
    [
        (ring(100, 4, collectives=["all_reduce"]), 4, "other collective"),
        (ring(100, 4, powers=range(10, 25)), 4, "other sizes"),
        (ring(100, 4, powers=[33]), 4, "other sizes"),
        (ring(100, 4), 1, "network only"),
    ],
)
def test_a_gap_in_the_baseline_is_filled_at_the_same_bus_bandwidth_and_marked(curve, nodes, basis):
    filled = predict_step(tables_of(curve), "fsdp", nodes)
    known = predict_step(tables_of(ring(100, nodes)), "fsdp", nodes)
    assert (filled["comm_ms"], filled["basis"]) == (approx(known["comm_ms"]), basis)
    assert filled["extrapolated"]


def test_more_nodes_shrink_the_optimizer_and_the_memory_of_fsdp_only():
    work = replace(LLAMA, batch_size=1, sequence_length=4096)
    parts = step_parts(tables_of(ring(360, 4), work=work, optimizer_ms=8.0), [16])
    assert list(parts["optimizer_ms"]) == [8, 2, 8]
    assert list(parts["fits"]) == [False, True, True]


@given(
    times=st.lists(st.floats(1, 1e6), min_size=1, max_size=6),
    layout=st.sampled_from([(2, 1), (8, 1), (2, 2), (16, 2), (80, 10)]),
    collective=st.sampled_from(COLLECTIVES),
    parallelism=st.sampled_from(["ddp", "fsdp", "hsdp"]),
    nodes=st.integers(1, 1024),
)
def test_for_any_curve_the_range_holds_the_step_and_more_bandwidth_is_never_slower(
    times, layout, collective, parallelism, nodes
):
    rows = [(collective, *layout, 1024 << 4 * index, time) for index, time in enumerate(times)]
    tables = tables_of(pd.DataFrame(rows, columns=ring(1, 1).columns), forward_ms=10.0)
    slow, fast = (predict_step(tables, parallelism, nodes, scale) for scale in (0.5, 2))
    assert fast["compute_ms"] <= fast["step_ms"] <= slow["step_ms"]
    assert all(it["low_ms"] < it["step_ms"] < it["high_ms"] for it in (slow, fast))


@pytest.mark.parametrize(
    "case", [("tp", 4), ("ddp", 0), ("ddp", 1.5), ("ddp", 4, 0), ("ddp", 4, 1, -1)]
)
def test_an_impossible_case_is_refused(case):
    with pytest.raises(UsageError):
        predict_step(tables_of(ring(100, 4)), *case)


@pytest.mark.parametrize(
    "values",
    [
        {"model": "7B"},
        {"model": "layers=2,hidden=64"},
        {"model": "layers=2,hidden=60,heads=4"},
        {"model": "layers=2,hidden=64,heads=4,kv_heads=3"},
        {"model": "layers=2,hidden=64,heads=4,width=3"},
        {"model": "layers=100000,hidden=64,heads=4"},
        {"parallelism": "tp"},
        {"dtype": "float16"},
        {"gpu": "H100"},
        {"gpu": "H900"},
        {"forecast_nodes": "0,4"},
        {"efficiency": 40},
    ],
)
def test_a_bad_parameter_is_named(values):
    with pytest.raises(UsageError, match=f"^{next(iter(values))}: "):
        Training(**values)


def test_dimensions_can_be_typed_in_any_order_or_given_as_a_mapping():
    typed = Training(model="heads=8, Layers=4, hidden=512")
    assert typed == Training(model={"layers": 4, "hidden": 512, "heads": 8}) == replace(typed)
    work = typed.workload("cpu", 1)
    assert (work.layers, work.hidden, work.kv_heads, work.ffn) == (4, 512, 8, 1792)


def test_all_leaves_out_what_does_not_fit_and_a_refusal_says_what_would():
    def fit(nodes=1, **values):
        return fitting(Training(**values), "cuda", nodes, 8, 80 << 30)

    assert fit(model="8B") == ["fsdp", "hsdp"]
    with pytest.raises(Error, match=r"parallelism=fsdp.*model=1B"):
        fit(model="8B", parallelism="ddp,fsdp")
    with pytest.raises(Error, match=r"checkpointing=true.*batch_size=1`"):
        fit(model="8B", batch_size=4)
    with pytest.raises(Error, match=r"model=8B.*fsdp with checkpointing on 4 nodes"):
        fit(model="70B")
    assert fit(4, model="70B", checkpointing=True) == ["fsdp"]


def estimate(log, **values):
    spec = Training(gpu="H100", model="8B", baseline=log, **values)
    return measure(spec, rackbook.start("training", spec), read_baseline(log, read_logs)).tables


def test_without_a_gpu_the_compute_follows_from_the_stated_efficiency(tmp_path):
    (log := tmp_path / "a.log").write_text(nccl_log(saturating(300), ranks=32, nodes=4))
    for checkpointing, passes in [(False, 3), (True, 4)]:
        tables = estimate(log, efficiency="50%", checkpointing=checkpointing)
        setup, step = tables["workload"].iloc[0], predict_step(tables, "fsdp", 4)
        flops = setup["flops_per_token"] * 4096 * passes / 3
        assert step["forward_ms"] + step["backward_ms"] == approx(flops / (0.5 * 989e9))
        assert (setup["nodes"], setup["ranks_per_node"]) == (4, 8)
        assert tables["summary"]["step_ms"].isna().all()
        assert tables["metrics"].empty


def test_a_collectives_run_folder_is_a_baseline_and_cpu_results_for_a_gpu_get_a_warning():
    folder = ROOT / "tests/record/formats/1"
    spec = Training(gpu="H100", model="1B", baseline=folder)
    measured = measure(spec, rackbook.start("training", spec), read_baseline(folder, read_logs))
    saved = rackbook.load(folder / "collectives").tables["launches"]
    assert set(measured.tables["collectives"]["bytes"]) == set(saved["bytes"])
    assert "baseline-mismatch" in {it.code for it in measured.findings}


def test_a_baseline_without_a_collective_of_training_is_refused(tmp_path):
    (log := tmp_path / "a.log").write_text(nccl_log(saturating(50), "alltoall"))
    with pytest.raises(UsageError, match="all_reduce"):
        estimate(log)


def test_real_logs_give_a_forecast_near_torchtitans_throughput_on_128_gpus(real_logs):
    logs = sorted(real_logs.glob("h100_*_five_collectives.log"))
    tables = estimate(logs, sequence_length=8192, batch_size=2, efficiency=0.339)
    on_8, on_128 = (16_384e3 / predict_step(tables, "fsdp", it)["step_ms"] for it in (1, 16))
    assert (on_8, on_128) == (approx(5762, rel=0.005), approx(5605, rel=0.05))
