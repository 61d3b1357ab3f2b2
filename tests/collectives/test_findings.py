"""Each finding, on a curve with a known answer."""

from itertools import zip_longest
from types import SimpleNamespace

import pandas as pd
import pytest

from rackbook.collectives import (
    Sweep,
    curve_summary,
    explain,
    measure,
    metrics,
    read_logs,
    verdicts,
)
from rackbook.collectives.findings.ranks import slow_groups
from rackbook.collectives.measuring.measurement import import_logs
from support import nccl_log, saturating

H100 = "NVIDIA H100 80GB HBM3"
IB = "NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eth0"


@pytest.fixture
def find(tmp_path):
    def findings(*runs, link_gbit_s=None):
        (tmp_path / "x.log").write_text("".join(runs))
        measured = import_logs("x.log")
        rows = measured.launches.assign(link_gbit_s=link_gbit_s or float("nan"))
        return {found.code: found for found in measured.findings + explain(rows)}

    return findings


def published_verdict():
    return verdicts(read_logs("x.log"))["verdict"].item()


def alarms(found):
    return {code: finding.level for code, finding in found.items() if finding.level != "info"}


def test_the_plateau_the_floor_and_the_half_size_of_a_known_curve(find):
    found = find(*[nccl_log(saturating(175, half=3_500_000))] * 3)
    assert "175 GB/s" in found["plateau"].text
    assert "35.0 µs" in found["latency-floor"].text  # 3.5 MB at an algbw of 100 GB/s
    assert "4 MiB" in found["half-plateau"].text
    assert not alarms(found)
    assert "few-launches" not in found


def test_no_plateau_floor_or_half_size_is_claimed_where_the_sweep_did_not_reach_it(find):
    rising = find(nccl_log(saturating(175, powers=range(18, 23))))
    assert "no-plateau" in rising
    assert not {"plateau", "latency-floor", "half-plateau"} & rising.keys()
    assert "plateau" not in find(nccl_log({1 << 33: 175}))
    assert "half-plateau" not in find(nccl_log(saturating(175, powers=range(28, 34))))


@pytest.mark.parametrize(("last", "trend"), [(170, "rising"), (120, "unknown"), (60, "falling")])
def test_a_curve_that_falls_at_its_last_size_is_not_rising(tmp_path, last, trend):
    (tmp_path / "x.log").write_text(nccl_log({1 << 22: 80, 1 << 23: 150, 1 << 24: last}))
    assert curve_summary(read_logs("x.log"))["trend"].item() == trend


def test_a_dip_counts_only_where_every_launch_has_it(find):
    dipped = nccl_log(saturating(175) | {1 << 26: 80})
    assert find(dipped, dipped)["dip"].subjects == [1 << 26]
    assert "dip" not in find(dipped, nccl_log(saturating(175)))


def test_launches_that_disagree_are_unstable(find):
    found = find(*(nccl_log(saturating(rate)) for rate in (100, 100, 75)))
    assert "25%" in found["unstable"].text


def test_a_healthy_and_a_slow_run_in_one_file_are_not_blended(find):
    found = find(*(nccl_log(saturating(rate), gpu=H100) for rate in (480, 40, 480)))
    assert found["slower-run"].subjects == ["x.log, run 2"]
    assert found["below-published"].level == "problem"
    assert "100 GB/s" in find(*(nccl_log(saturating(rate)) for rate in (100, 120)))["plateau"].text


@pytest.mark.parametrize("lead", [0, 10, 12, 14])
def test_copies_whose_lines_are_mixed_are_a_build_without_mpi(find, lead):
    first, second = (nccl_log(saturating(rate), gpu=H100).splitlines(True) for rate in (480, 470))
    turns = zip_longest(first[lead:], second, fillvalue="")
    found = find(*first[:lead], *(line for turn in turns for line in turn))
    assert alarms(found) == {"separate-copies": "problem"}


def test_a_cut_list_of_ranks_is_not_taken_for_a_smaller_job(find):
    lines = nccl_log(saturating(200), ranks=16, nodes=2, gpu=H100).splitlines(True)
    for kept in (lines[:10] + lines[18:], lines[:2] + lines[10:]):
        assert alarms(find(*kept)) == {"partial-log": "warning"}


def test_an_error_after_the_last_run_and_a_run_with_no_readable_row_are_reported(find):
    log = nccl_log(saturating(200))
    assert "code 127" in find(log, "srun: error: a: task 0: Exited with code 127")["log-error"].text
    assert alarms(find(log.replace("float", "?????"))) == {"unreadable-run": "problem"}


def test_wrong_values_are_a_problem(find):
    assert alarms(find(nccl_log({1024: 1, 2048: 2}, wrong=3))) == {"wrong-values": "problem"}
    footer_only = nccl_log({1024: 1}).replace("0 OK", "1 FAILED")
    assert alarms(find(footer_only)) == {"wrong-values": "problem"}


def test_one_rank_gets_no_plateau_and_the_advice_on_mpi(find):
    found = find(nccl_log(saturating(900), "broadcast", ranks=1))
    assert "MPI=1" in found["one-rank"].text
    assert "plateau" not in found


@pytest.mark.parametrize(
    ("nodes", "info", "level"),
    [
        (2, [IB, "Using network Socket"], "problem"),
        (2, ["Using network IB", "Using network Socket"], "problem"),
        (2, [IB, "NET/OFI Selected Provider is tcp", "Using network Libfabric"], "problem"),
        (2, ["NET/IB : Using [RO]; OOB eth0", "Using network Socket"], "warning"),
        (2, [IB, "Using network IB"], None),
        (1, [IB, "Using network Socket"], None),
        (2, [IB, "Using network Socket", "Channel 00/0 : 0[0] -> 4[0] via P2P/MNNVL"], None),
        (2, [IB, "Using network Socket", "Channel 00/0 : 0[0] -> 1[1] via P2P/IPC"], "problem"),
    ],
)
def test_sockets_between_nodes_on_rdma_hardware_are_a_problem(find, nodes, info, level):
    found = find(nccl_log(saturating(10), nodes=nodes, info=info))
    assert alarms(found).get("transport-sockets") == level
    assert level or "transport" in found


@pytest.mark.parametrize(
    ("plateau", "powers", "level", "verdict", "share"),
    [
        (470, 35, "info", "healthy", "102%"),
        (420, 35, "warning", "degraded", "91%"),
        (200, 35, "problem", "broken", "43%"),
        (100, 31, "problem", "broken", "22%"),
        (470, 25, "info", "cannot tell", "82%"),
    ],
)
def test_a_plateau_is_compared_with_the_pass_mark(find, plateau, powers, level, verdict, share):
    found = find(nccl_log(saturating(plateau, powers=range(10, powers)), gpu=H100))
    finding = found.get("published") or found["below-published"]
    assert (finding.level, published_verdict()) == (level, verdict)
    assert all(value in finding.text for value in (share, "460 GB/s", "azurehpc-health-checks"))


@pytest.mark.parametrize(
    "other",
    [
        {"gpu": "NVIDIA H100 PCIe"},
        {"gpu": "NVIDIA GH200 120GB"},
        {"gpu": "NVIDIA H100 NVL"},
        {"gpu": f"{H100} MIG 1g.10gb"},
    ],
)
def test_other_hardware_is_not_compared_with_it(find, other):
    found = find(nccl_log(saturating(50), **({"gpu": H100} | other)))
    assert "no-reference" in found
    assert not alarms(found)


@pytest.mark.parametrize(
    ("plateau", "code", "share"),
    [(360, "link-rate", "90%"), (487, "link-rate", "122%"), (100, "below-link-rate", "25%")],
)
def test_a_plateau_is_compared_with_the_link_rate(find, plateau, code, share):
    log = nccl_log(saturating(plateau), ranks=16, nodes=2)
    text = find(log, link_gbit_s=3200)[code].text
    assert share in text
    assert "3,200 Gbit/s" in text


def test_a_small_part_of_the_link_rate_is_a_problem_and_a_detour_a_warning(find):
    detour = [IB, "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0"]
    found = find(nccl_log(saturating(12), ranks=32, nodes=4, info=detour), link_gbit_s=3200)
    assert alarms(found) == {"below-link-rate": "problem", "transport-detour": "warning"}


def test_a_product_is_not_compared_with_the_mark_for_a_sum(find):
    assert not alarms(find(nccl_log(saturating(300), gpu=H100).replace("   sum", "  prod")))


@pytest.mark.parametrize(("groups", "slow"), [("node", "c"), ("rail", "rail 1")])
def test_the_slow_one_of_several_groups_is_named(groups, slow):
    samples = pd.DataFrame(
        {"launch": launch, "rank": rank, "host": "abcd"[rank // 4], "time_us": 100 + launch}
        for launch in range(3)
        for rank in range(16)
    ).assign(collective="all_reduce", bytes=1024, complete=True, ranks=4)
    assert [found.level for found in slow_groups(samples, groups)] == ["info"]
    samples.loc[samples["rank"] == 9, "time_us"] = 200
    (found,) = slow_groups(samples, groups)
    assert (found.level, found.subjects) == ("problem", [slow])


def test_alltoall_is_not_compared_with_a_rings_rate(find):
    assert not alarms(find(nccl_log(saturating(50), "alltoall", 16, 2), link_gbit_s=3200))


def test_metrics_have_one_value_per_launch_and_mark_the_launch_that_died(tmp_path):
    died = nccl_log(saturating(100, powers=range(10, 20))).partition("# Out of")[0]
    (tmp_path / "x.log").write_text(nccl_log(saturating(100)) + nccl_log(saturating(120)) + died)
    rows = metrics(import_logs("x.log").launches)
    assert not rows.duplicated(["case", "x", "metric", "launch"]).any()
    assert list(rows["value"][rows["metric"] == "plateau_gb_s"].round()) == [100, 120]
    assert list(rows["complete"][rows["metric"] == "latency_us"]) == [True, True, False]


def test_the_plateau_in_the_finding_is_the_one_in_the_metrics(tmp_path):
    sizes = [1 << power for power in (30, 31, 32)]
    launches = [(100, 101, 110), (104, 106, 100), (109, 100, 102)]
    logs = [nccl_log(dict(zip(sizes, rates, strict=True))) for rates in launches]
    (tmp_path / "x.log").write_text("".join(logs))
    rows = import_logs(tmp_path / "x.log").launches
    (plateau,) = [found for found in explain(rows) if found.code == "plateau"]
    assert metrics(rows).query("metric == 'plateau_gb_s'")["value"].median() == 102
    assert "102 GB/s" in plateau.text


def test_a_short_sweep_a_little_under_the_pass_mark_is_inconclusive(find):
    found = find(nccl_log({1 << power: 420 for power in range(24, 30)}, gpu=H100))
    assert (found["published"].level, published_verdict()) == ("info", "cannot tell")


def test_runs_whose_nodes_differ_only_past_the_first_few_are_not_one_curve(find):
    log = nccl_log(saturating(100), ranks=8, nodes=8)
    find(log, log.replace("7host7", "7host9"))
    assert import_logs("x.log").launches["series"].nunique() == 2


def test_a_file_with_nothing_but_a_crash_is_a_problem(tmp_path):
    (tmp_path / "a.log").write_text(nccl_log(saturating(100)))
    (tmp_path / "b.log").write_text("srun: error: node3: task 0: Segmentation fault")
    (tmp_path / "c.log").write_text("slurmstepd: error: couldn't chdir: going to /tmp instead")
    (died,) = (found for found in import_logs("*.log").findings if found.level == "problem")
    assert (died.code, died.subjects) == ("run-died", ["b.log"])


@pytest.mark.parametrize(
    ("good", "dead", "words"),
    [
        ("a/nccl.log", "b/nccl.log", "node3: task 0: Segmentation fault"),
        ("nccl.o101", "nccl.o102", "Node failure on gpu-5"),
        ("job.out", "job.err", "node3: task 0: Exited with exit code 127"),
        ("1.out", "2.out", "Unable to create step for job 2: Memory required is not available"),
    ],
)
def test_a_finished_run_does_not_hide_a_crash_in_another_file(tmp_path, good, dead, words):
    for name, text in {good: nccl_log(saturating(100)), dead: f"srun: error: {words}"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (died,) = (found for found in import_logs([good, dead]).findings if found.level == "problem")
    assert (died.code, died.subjects) == ("run-died", [dead])


def test_a_crash_in_both_files_of_a_job_counts_once(tmp_path):
    (tmp_path / "job.out").write_text(nccl_log(saturating(100)).partition("# Out of")[0])
    (tmp_path / "job.err").write_text("srun: error: node1: task 1: Killed")
    (died,) = (found for found in import_logs("job.*").findings if found.level == "problem")
    assert (died.code, died.subjects[0]) == ("run-died", "job.out")


def test_groups_along_the_rails_share_the_rate_given_for_a_node(tmp_path):
    head, body = (nccl_log(saturating(48), ranks=n, nodes=2).splitlines() for n in (16, 2))
    ranks = [line for line in head if "Rank" in line]
    ranks = [line.replace("Group  0", f"Group {n % 8:2}") for n, line in enumerate(ranks)]
    (tmp_path / "x.log").write_text("\n".join([*body[:2], *ranks, *body[4:]]))
    measured = measure(Sweep(logs="x.log", link_gbit_s=3200), SimpleNamespace(environment={}))
    assert set(measured.launches["link_gbit_s"]) == {400}
