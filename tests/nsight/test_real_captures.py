"""Real captures, against what nsys itself says of them."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest

from rackbook import nsight
from rackbook.nsight.analysis.profile import TIMES
from rackbook.nsight.readers import names

REPORTS = {
    "cuda_gpu_kern_sum": "kernels",
    "cuda_api_sum": "cuda_api",
    "cuda_gpu_mem_time_sum": "memory_time",
    "cuda_gpu_mem_size_sum": "memory_size",
    "nvtx_sum": "ranges",
}
read = cache(nsight.read)


def findings(profile):
    return {f.code: f for f in nsight.Analysis(profile).findings()}


@pytest.mark.parametrize("report", REPORTS)
def test_summaries_equal_those_of_nsys_stats(real, report):
    oracles = sorted(real.glob(f"oracle/*/*.{report}.csv"))
    assert len(oracles) >= 6
    for path in oracles:
        capture = real / path.parent.name / f"{path.name.partition('.')[0]}.sqlite"
        ours = read(capture).summary(REPORTS[report])
        theirs = pd.read_csv(path, keep_default_na=False)
        theirs["name"] = theirs.iloc[:, -1].str.removeprefix(":")
        ours, theirs = (table.sort_values("name", kind="stable") for table in (ours, theirs))
        assert list(ours["name"]) == list(theirs["name"]), path
        unit, scale, digit = ("bytes", 1e6, 1e-3) if "size" in report else ("ns", 1, 0.1)
        figures = [f"{name}_{unit}" for name in ("total", "mean", "median", "min", "max", "std")]
        printed = theirs.filter(regex=r"\((ns|MB)\)")
        assert np.abs(ours[figures].to_numpy() / scale - printed.to_numpy()).max() <= 0.501 * digit
        assert list(ours["count"]) == list(theirs.filter(regex="Inst|Calls|Count").iloc[:, 0])
        if unit == "ns":
            assert np.abs(ours["percent"].to_numpy() - theirs["Time (%)"]).max() <= 0.0501


def test_every_file_has_its_expected_kernels_messages_and_graphs(real):
    for name, expected in json.loads((real / "expected.json").read_text()).items():
        profile = read(real / name)
        kernels, messages = profile.kernel_summary(), profile.messages().dropna(subset="bytes")
        nccl, graphs = kernels[kernels["name"].str.startswith("nccl")], profile.summary("graphs")
        sizes = messages.groupby(["collective", "bytes"]).size()
        assert {
            "kernels": kernels["count"].sum(),
            "kernel_ns": kernels["total_ns"].sum(),
            "top_kernel": next(iter(kernels["name"]), None),
            "nccl_kernels": nccl["count"].sum(),
            "nccl_ns": nccl["total_ns"].sum(),
            "messages": [[*key, calls] for key, calls in sizes.items()],
            "graph_launches": graphs["count"].sum(),
            "graph_ns": graphs["total_ns"].sum(),
        } == {"messages": [], "graph_launches": 0, "graph_ns": 0} | expected, name
        assert (profile.ranks[TIMES].sum(axis=1) == profile.ranks["total_ns"]).all()
        assert (profile.steps[TIMES] >= 0).all(axis=None)


def test_the_quick_kernel_summary_is_the_full_one(real):
    profile = nsight.read([real / "train_before", real / "train_after", real / "gpu_metrics"])
    quick = profile.kernel_summary().sort_values("name", ignore_index=True)
    full = profile.summary("kernels").sort_values("name", ignore_index=True)
    pd.testing.assert_frame_equal(quick, full)


def test_two_ranks_in_one_file_are_kept_apart_and_grouped_calls_share_a_kernel(real):
    profile = read(real / "train_before" / "profile.sqlite")
    by_rank = profile.summary("kernels", by_rank=True).groupby("rank")["count"].sum()
    assert by_rank.to_dict() == {0: 1993, 1: 2017}
    messages = profile.messages()
    assert len(messages) == 264
    assert set(messages.groupby(["rank", "launch"]).size()) == {4}
    launches = profile.matched.launches
    ends = (launches["kernel_start_ns"] + launches["kernel_ns"]).groupby(launches["call"])
    assert set(ends.size()) == {2}
    assert (ends.max() - ends.min()).max() < 30_000
    assert {"group-unknown", "steps-inferred"} <= findings(profile).keys()
    assert profile.late.empty


def test_a_default_export_says_how_to_get_message_sizes(real):
    profile = read(real / "nccl_default_export" / "rank0.sqlite")
    assert profile.messages()["bytes"].isna().tolist() == [True] * 30
    assert "--include-blobs true" in findings(profile)["no-message-sizes"].text


def test_one_rank_of_two_has_a_floor_for_its_bandwidth_and_accuses_nobody(real):
    profile = read(real / "kineto_ddp_sizes" / "rank0.json.gz")
    assert "1 of 2 ranks" in findings(profile)["members-missing"].text
    assert profile.steps["total_ns"].between(218e6, 226e6).tolist() == [True] * 3
    rates = nsight.Analysis(profile).rates
    assert (len(rates), rates["complete"].any()) == (7, False)


def test_idling_is_put_down_to_synchronising_calls_only_where_they_block(real):
    blocking, instant = (findings(read(real / job)) for job in ("train_after", "kineto_ddp_sizes"))
    assert "cudaStreamSynchronize" in blocking["idle"].text
    assert "Synchronize" not in instant["idle"].text


def test_sampled_traces_whose_calls_do_not_line_up_are_not_matched(real):
    profile = nsight.read(real / "kineto_128rank")
    assert list(profile.ranks["rank"]) == [0, 1]
    assert profile.label.startswith("2 of 128 ranks")
    assert profile.matched.launches["wait_ns"].isna().all()


def test_gpu_metrics_and_synchronising_calls_are_summed(real):
    tables = dict(nsight.Analysis(read(real / "gpu_metrics" / "profile.sqlite")).tables())
    metrics = tables["gpu_metrics"].set_index("metric")
    assert (len(metrics), metrics["samples"].sum()) == (22, 61_446)
    assert metrics.loc["SM Active", "mean"] == pytest.approx(5.9752954)
    assert tables["longest_syncs"]["time_ns"].sum() == tables["sync"]["total_ns"].sum() > 0


def test_the_change_between_two_captures_is_split_and_adds_up(real):
    job = nsight.Analysis(read(real / "train_after"), before=real / "train_before")
    total = job.change.groupby("by")["change_ns"].sum()
    assert total["step"] == pytest.approx(2.5e6, rel=0.05)
    assert total["category"] == pytest.approx(total["step"])
    assert total["rank"] / 2 == pytest.approx(total["step"])
    (finding,) = (finding for finding in job.findings() if finding.code == "change")
    largest = job.change.query("by == 'category'").set_index("name")["change_ns"].abs()
    assert largest.idxmax() == "idle"
    assert f"idle (+{largest.max() / 1e6:.2f} ms)" in finding.text


def test_a_slower_host_leads_the_report_and_an_old_synchronisation_is_not_blamed(real):
    job = nsight.Analysis(read(real / "train_after"), before=real / "train_before")
    first, *_ = found = job.findings()
    assert (first.code, first.level, first.subjects) == ("change", "warning", ["cudaLaunchKernel"])
    assert "14%" in nsight.answer(job).partition(";")[0]
    assert not any("Synchronize" in finding.text for finding in found)
    rows = job.change.set_index(["by", "name"])
    launch = rows.loc["api", "cudaLaunchKernel"]
    assert (launch["before_median_ns"], launch["after_median_ns"]) == (5648.5, 8405.5)
    assert launch["before_count"] == launch["after_count"] == 107
    assert rows.loc[("range", "aten::linear"), "change_ns"] > 0


def test_no_event_of_a_sound_capture_is_set_aside(real):
    for name in json.loads((real / "expected.json").read_text()):
        for own in read(real / name).digests.values():
            assert not own.damage.impossible and not own.damage.missing, name
    assert "13.2" in findings(read(real / "cuda_graph" / "profile.sqlite"))["nsys-warnings"].text


@pytest.mark.filterwarnings("ignore:.*impossible times")
@pytest.mark.parametrize(
    ("name", "codes", "shares"),
    [
        ("clean_control", set(), [0.64, 0, 0, 0, 0.36]),
        ("one_zero_timestamp", {"impossible-times"}, [0.64, 0, 0, 0, 0.36]),
        ("symmetric_memory_all_reduce", {"other-communication"}, [0.4, 0, 0.24, 0, 0.36]),
        ("launches_without_kernels", {"gpu-events-missing"}, None),
    ],
)
def test_traces_that_the_first_release_misread(real, name, codes, shares):
    profile = read(real.parent / "misread" / f"trace_{name}.json")
    watched = {"impossible-times", "other-communication", "gpu-events-missing", "cpu-stand-in"}
    assert findings(profile).keys() & watched == codes
    if shares:
        assert (profile.steps[TIMES].mean() / 1e6).tolist() == pytest.approx(shares, abs=1e-3)


def test_long_names_get_short_ones_that_still_tell_them_apart(real):
    whole = read(real / "train_before" / "profile.sqlite").kernel_summary()["name"]
    short = whole.map(names.short)
    assert short[0] == "flash_fwd_kernel"
    assert "elementwise_kernel<MulFunctor>" in set(short)
    assert short.str.len().max() <= 64 < whole.str.len().max()


def test_the_events_add_up_to_the_kernel_summary_of_each_rank(real):
    for name in ("train_before", "kineto_ddp_sizes", "cuda_graph_nodes", "nccl_payload_2.21.5"):
        profile = read(real / name)
        events, summary = profile.events(), profile.summary("kernels", by_rank=True)
        ours = events.groupby(["rank", "name"], observed=True)["duration_ns"].sum()
        assert ours.to_dict() == summary.set_index(["rank", "name"])["total_ns"].to_dict()
        assert events["stream"].notna().all()
        in_steps = events["step"].count() / max(1, len(profile.steps))
        assert in_steps == pytest.approx(profile.step_kernels["count"].sum())
