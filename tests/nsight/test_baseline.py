"""A simulated job of 6 ranks on 3 nodes, against logs whose bandwidth is known."""

import shlex

import pytest

import rackbook
from nsight.simulated import MIB, MS, Export, Job
from rackbook import nsight
from rackbook.collectives import Sweep, read_logs
from rackbook.nsight.analysis.bandwidth import commands
from rackbook.nsight.analysis.change import compare_steps
from support import ROOT, nccl_log, saturating

BUSBW = 64 * MIB / (2 * MS) * 2 * 5 / 6  # of the job's all-reduce


def against(folder, gb_s=4 * BUSBW, powers=range(10, 31), layout=(6, 3), only=None, **job):
    (folder / "a.log").write_text(nccl_log({1 << p: gb_s for p in powers}, "all_reduce", *layout))
    profile = nsight.read(Job(**job).write(folder / "c", only))
    job = nsight.Analysis(profile, baseline=nsight.read_baseline(folder / "a.log", read_logs))
    return job.rates.set_index("collective"), {finding.code: finding for finding in job.findings()}


@pytest.mark.parametrize(("hidden_ms", "cost_ms"), [(0, 1.5), (0.5, 1.5), (1.5, 0.5), (2, 0)])
def test_a_shortfall_costs_only_its_exposed_part_and_never_the_waiting(
    tmp_path, hidden_ms, cost_ms
):
    rates, found = against(tmp_path, late={3: 5 * MS}, hidden=int(hidden_ms * MS))
    row = rates.loc["all_reduce"]
    assert (row["busbw_gb_s"], row["percent_of_baseline"]) == pytest.approx((BUSBW, 25), rel=1e-3)
    assert row["excess_s"] == pytest.approx(1.5e-3, rel=1e-3)
    assert row["exposed_cost_s"] == pytest.approx(cost_ms / 1e3, rel=1e-3, abs=1e-9)
    assert found["slow-collective"].subjects == ["all_reduce", 64 * MIB]


def test_the_costs_of_calls_that_different_ranks_make_add_up_to_one_steps(tmp_path):
    stages = ("ncclAllReduce", [MIB, 2 * MIB, 3 * MIB], 4 * MS, [(0, 1), (2, 3), (4, 5)])
    rates, _ = against(tmp_path, gb_s=1000, layout=(2, 1), calls=(stages,))
    assert rates["exposed_cost_s"].sum() == pytest.approx(4e-3, rel=1e-2)


@pytest.mark.parametrize("only", [None, [0, 1]])
def test_calls_that_name_no_group_are_not_matched_where_the_job_has_several(tmp_path, only):
    calls = (("ncclAllReduce", MIB, [MS, 3 * MS], [(0, 2), (1, 3)]),)
    job = Job(ranks=4, calls=calls, ids=False, world=True, jitter=0, window=lambda _: (0, 99))
    launches = nsight.read(job.write(tmp_path / "c", only), group_size=2).matched.launches
    assert not launches["complete"].any()
    assert set(launches["transfer_ns"]) == {MS, 3 * MS}


def test_groups_of_unlike_speed_are_weighted_by_their_time(tmp_path):
    calls = (("ncclAllReduce", MIB, [MS, MS, 4 * MS], [(0, 1), (2, 3), (4, 5)]),)
    rates, _ = against(tmp_path, gb_s=MIB / MS, layout=(2, 1), calls=calls)
    assert rates["percent_of_baseline"].item() == pytest.approx(50, rel=1e-2)


def test_a_log_of_several_groups_is_not_taken_for_one_of_all_its_ranks(tmp_path):
    header, table = (nccl_log({MIB: 100}, ranks=n, nodes=2).splitlines() for n in (16, 2))
    lines = [line for line in header if "Rank" in line] + [x for x in table if "Rank" not in x]
    (tmp_path / "a.log").write_text("\n".join([lines.pop(16), *lines]))
    with pytest.raises(ValueError, match=r"a.log .* groups"):
        nsight.read_baseline(tmp_path / "a.log", read_logs)


def test_a_log_without_its_ranks_is_no_baseline(tmp_path):
    lines = nccl_log({MIB: 100}).splitlines(keepends=True)
    (tmp_path / "a.log").write_text("".join(line for line in lines if "Rank" not in line))
    with pytest.raises(ValueError, match=r"a.log .* number of ranks"):
        nsight.read_baseline(tmp_path / "a.log", read_logs)


def test_a_cause_of_another_kind_keeps_its_place_between_two_slow_collectives(tmp_path):
    names = ("all_reduce", "all_gather")
    (tmp_path / "a.log").write_text("".join(nccl_log(saturating(900), n, 6, 3) for n in names))
    profile = nsight.read(Job(late={3: 3 * MS // 2}).write(tmp_path / "c"))
    job = nsight.Analysis(profile, baseline=nsight.read_baseline(tmp_path / "a.log", read_logs))
    codes = [finding.code for finding in job.findings()]
    assert codes[1:4] == ["slow-collective", "late-rank", "slow-collective"]


def test_a_job_that_reaches_the_baseline_costs_nothing(tmp_path):
    rates, found = against(tmp_path, gb_s=0.95 * BUSBW, late={3: 5 * MS})
    assert rates.loc["all_reduce", "exposed_cost_s"] == 0
    assert "slow-collective" not in found


def test_a_share_is_scaled_to_the_size_that_nccl_tests_means(tmp_path):
    row = against(tmp_path)[0].loc["all_gather"]
    assert (row["bytes"], row["baseline"]) == (6 * MIB, "has no all_gather")
    assert row["busbw_gb_s"] == pytest.approx(5 * MIB / MS)


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ({"layout": (6, 1)}, "is of other links: 6 ranks on 1 node"),
        ({"layout": (24, 3)}, "is of other links: 24 ranks on 3 nodes"),
        ({"powers": range(10, 24)}, "lacks this size"),
    ],
)
def test_a_baseline_that_does_not_fit_gives_no_cost_and_says_why(tmp_path, log, reason):
    rates, found = against(tmp_path, **log)
    assert rates["exposed_cost_s"].isna().all()
    assert rates.loc["all_reduce", "baseline"] == reason
    assert found["baseline-missing"].level == "warning"
    assert rates.loc["all_reduce", "note"] in found["baseline-missing"].text
    assert "slow-collective" not in found


def test_a_run_folder_is_a_baseline_and_a_cpus_is_not_held_against_gpus(tmp_path):
    folder = ROOT / "tests/record/formats/1"
    fabric = nsight.read_baseline(folder, read_logs)
    summary = rackbook.load(folder / "collectives").tables["summary"]
    assert sorted(fabric["bytes"]) == sorted(summary["bytes"])
    rates = nsight.Analysis(nsight.read(Job(ranks=2).write(tmp_path / "c")), baseline=fabric).rates
    assert "is not from GPUs" in set(rates["baseline"])


def test_with_members_missing_the_cost_is_only_a_bound(tmp_path):
    _, found = against(tmp_path, gb_s=BUSBW, late={3: 5 * MS}, only=[0, 2, 4])
    assert "baseline-bound" in found
    assert "slow-collective" not in found


def test_the_printed_command_measures_exactly_the_jobs_sizes(tmp_path, cli):
    calls = (("ncclAllReduce", 1_000_002, MS, None), ("ncclReduceScatter", 4096, MS, None))
    rates, _ = against(tmp_path, calls=calls)
    ((_, command),) = commands(rates.reset_index(), on_cpu=False)
    words = shlex.split(command)
    values = dict(word.split("=") for word in words if "=" in word and word[0] != "-")
    assert values.pop("ranks_per_node") == "2"
    sweep = Sweep(**values)
    assert 1_000_002 in sweep.sizes_of("all_reduce", 6)
    assert 6 * 4096 in sweep.sizes_of("reduce_scatter", 6)
    assert "--nodes=3" in cli(*words[1:], "--dry-run").finish(0).output


def test_a_cycle_of_one_layer_is_not_mistaken_for_a_faster_step(tmp_path):
    def layers(export, marked):
        for at in range(12):
            export.kernel("layer", (at + 1) * MS, (at + 2) * MS)
            if marked and at % 3 == 0:
                export.mark("step", (at + 1) * MS - 1000, (at + 4) * MS - 1000)
        return nsight.read(export.write(tmp_path / f"{marked}.sqlite"))

    before, after = layers(Export(), marked=True), layers(Export(), marked=False)
    assert (before.step_ns, after.step_ns) == (3 * MS, MS)
    assert compare_steps(before, after)["change_ns"].tolist() == pytest.approx([0] * 13)


def test_a_kernel_that_only_one_capture_has_counts_in_the_change(tmp_path):
    before = nsight.read(Job(ranks=2, jitter=0).write(tmp_path / "a"))
    shorter = Job(
        ranks=2, jitter=0, marks=False, calls=(("ncclAllReduce", 64 * MIB, 3 * MS, None),)
    )
    after = nsight.read(shorter.write(tmp_path / "b"))
    change = compare_steps(before, after).set_index("name")["change_ns"]
    assert change["ncclDevKernel_AllReduce_RING_LL()"] == pytest.approx(MS)
    assert change["ncclDevKernel_AllGather_RING_LL()"] == pytest.approx(-MS)
