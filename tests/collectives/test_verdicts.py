"""The verdict, on curves whose right verdict is known."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rackbook.collectives import Sweep, answer, explain, measure, metrics, read_logs, verdicts
from rackbook.collectives.analysis.peers import cluster_names
from rackbook.inputs.nccl_conventions import COLLECTIVES, forced_algorithm
from support import nccl_log, saturating

H100, GB200 = "NVIDIA H100 80GB HBM3", "NVIDIA GB200"


def report(logs, link_gbit_s=None):
    measured = measure(Sweep(logs=logs, link_gbit_s=link_gbit_s), SimpleNamespace(environment={}))
    findings = measured.findings + explain(measured.launches)
    return SimpleNamespace(
        launches=measured.launches,
        table=verdicts(measured.launches),
        found={finding.code: finding for finding in findings},
        alarms={it.code: it.level for it in findings if it.level != "info"},
        answer=answer(measured.launches, findings),
    )


@pytest.fixture
def judge(tmp_path):
    def judge_log(rates, collective="all_reduce", ranks=32, nodes=4, link=None, **options):
        rates = rates if isinstance(rates, dict) else saturating(rates)
        text = nccl_log(rates, collective, ranks, nodes, **({"gpu": H100} | options))
        (tmp_path / "x.log").write_text(text)
        result = report("x.log", link)
        (result.row,) = result.table.itertuples()
        return result

    return judge_log


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter"])
@pytest.mark.parametrize(
    ("busbw", "verdict", "level"),
    [
        (370, "healthy", None),
        (340, "degraded", "warning"),
        (260, "degraded", "problem"),
        (150, "broken", "problem"),
    ],
)
def test_a_ring_must_reach_nine_tenths_of_its_nics(judge, collective, busbw, verdict, level):
    result = judge(busbw, collective, link=3200)
    assert (result.row.verdict, result.alarms.get("below-link-rate")) == (verdict, level)
    assert result.row.per_nic_gb_s == pytest.approx(busbw / 8, rel=0.01)
    assert result.row.expected_low_gb_s == 360
    assert result.answer.startswith(verdict.capitalize())
    assert all(part in result.answer for part in ("360", "8 × 400"))


@pytest.mark.parametrize(
    ("collective", "busbw", "ranks", "nodes", "verdict"),
    [
        ("alltoall", 50, 80, 10, "healthy"),
        ("alltoall", 15, 80, 10, "broken"),
        ("sendrecv", 15, 80, 10, "cannot tell"),
        ("sendrecv", 1, 80, 10, "broken"),
        ("all_reduce", 48, 4, 4, "healthy"),  # one GPU per node uses one of the eight NICs
        ("all_reduce", 33, 4, 4, "degraded"),
        ("all_gather", 360, 8, 1, "healthy"),  # one node uses no NIC
        ("all_gather", 250, 8, 1, "degraded"),
        ("alltoall", 100, 8, 1, "broken"),
        ("all_reduce", 360, 4, 1, "healthy"),
        ("all_reduce", 120, 2, 1, "cannot tell"),
        ("all_reduce", 20, 2, 1, "broken"),
    ],
)
def test_each_collective_and_layout_has_its_range(judge, collective, busbw, ranks, nodes, verdict):
    assert judge(busbw, collective, ranks, nodes, link=3200).row.verdict == verdict


@pytest.mark.parametrize(
    ("busbw", "likely", "alarms"),
    [
        (380, "healthy", {}),
        (316, "degraded", {"below-usual": "warning"}),
        (192, None, {}),  # healthy on 4 × 400 Gbit/s, and not on 8 × 400
        (3, "broken", {"below-usual": "warning"}),
    ],
)
def test_an_unknown_rate_gives_a_verdict_per_usual_network(judge, busbw, likely, alarms):
    result = judge(busbw, "all_gather")
    assert result.row.verdict == "cannot tell"
    assert list(result.table["likely_verdict"].dropna()) == [likely] * bool(likely)
    assert result.alarms == alarms
    assert f"{busbw / 400:.0%} of 8 × 400 Gbit/s" in result.answer


@given(
    st.sampled_from(COLLECTIVES),
    st.sampled_from([(8, 1), (4, 1), (16, 2), (64, 8), (4, 4)]),
    st.integers(10, 34),
    st.floats(0, 1),
)
@settings(max_examples=25)
def test_a_sweep_that_stops_early_does_not_condemn_a_healthy_system(
    judge, collective, layout, power, latency
):
    ranks, nodes = layout
    plateau = 480 if nodes == 1 else 48 * ranks // nodes
    plateau = plateau if nodes == 1 or collective in COLLECTIVES[:5] else 48
    half = latency * plateau * 1e3 * (250 if nodes == 1 else 500)
    rates = saturating(plateau, half, range(10, power + 1))
    result = judge(rates, collective, ranks, nodes, link=3200)
    assert result.row.verdict in ("healthy", "cannot tell")


def test_a_fault_far_beyond_what_small_messages_explain_needs_no_plateau(judge):
    result = judge(saturating(8, 1 << 25, range(10, 27)), link=3200)
    assert (result.row.verdict, "no-plateau" in result.found) == ("broken", True)


@pytest.mark.parametrize(("algorithm", "is_hidden"), [("", True), ("Ring", False)])
def test_two_nodes_can_hide_a_slow_network_unless_a_ring_is_forced(judge, algorithm, is_hidden):
    info = [f"NCCL_ALGO set by environment to {algorithm}"] * bool(algorithm)
    result = judge(385, ranks=16, nodes=2, link=3200, info=info)
    assert ("two-nodes" in result.found, "NCCL_ALGO" in result.answer) == (is_hidden,) * 2
    assert (result.row.expected_high_gb_s > 400) == is_hidden


def test_a_forced_ring_is_not_compared_with_the_mark_for_nvls(judge):
    info = ["NCCL_ALGO set by environment to Ring"]
    assert judge(365, ranks=8, nodes=1, info=info).row.verdict == "healthy"
    assert judge(365, ranks=8, nodes=1).row.verdict == "degraded"
    assert forced_algorithm("Tree;allreduce:Ring", "all_reduce") == "ring"
    assert forced_algorithm("allreduce:Ring", "all_gather") == ""


def test_a_rate_that_the_result_exceeds_is_doubted_for_every_collective(real_logs):
    result = report(real_logs / "h100_10nodes_80ranks_five_collectives.log", 400)
    assert result.alarms["link-rate-doubtful"] == "warning"
    assert set(result.table["verdict"]) == {"cannot tell"}
    assert "79% of 8 × 400 Gbit/s" in result.answer


@pytest.mark.parametrize(
    ("ranks", "busbw", "link", "expected"),
    [(32, 190, None, 1600), (4, 24, None, 200), (32, 190, 1500, 1500)],
)
def test_the_rate_in_a_log_counts_unless_one_is_given(judge, ranks, busbw, link, expected):
    ports = [(n, "IB", 200_000) for n in range(8)] + [(8, "RoCE", 100_000)]
    info = [
        "NET/IB: [0] mlx5_{}:uverbs0:1/{} provider=Mlx5 speed={} ar=1".format(*p) for p in ports
    ]
    result = judge(busbw, ranks=ranks, link=link, info=info)
    assert (result.row.verdict, result.launches["link_gbit_s"][0]) == ("healthy", expected)


def test_a_result_that_the_gpus_cannot_reach_is_not_healthy(judge):
    result = judge(2500, ranks=8, nodes=1)
    assert (result.row.verdict, list(result.alarms)) == ("cannot tell", ["impossible-result"])


def test_pcie_between_the_gpus_may_explain_a_slow_ring(judge):
    assert judge(15, gpu="NVIDIA L40S", link=400).row.verdict == "cannot tell"


@pytest.mark.parametrize(
    ("busbw", "domains", "verdict", "low"),
    [(835, 1, "healthy", 755), (195, 1, "broken", 755), (195, 18, "healthy", 180)],
)
def test_a_rack_is_judged_by_nvlink_if_nccl_used_it(judge, busbw, domains, verdict, low):
    info = [f"comm 0x1 rank 0 nRanks 72 nNodes {domains} localRanks 4 MNNVL {int(domains == 1)}"]
    row = judge(busbw, ranks=72, nodes=18, gpu=GB200, link=1600, info=info).row
    assert (row.verdict, round(row.expected_low_gb_s)) == (verdict, low)


def test_a_rack_whose_log_does_not_say_is_compared_with_both(judge):
    assert judge(835, ranks=72, nodes=18, gpu=GB200).row.likely_verdict == "healthy"
    assert judge(195, ranks=72, nodes=18, gpu=GB200).table["likely_verdict"].isna().all()


@pytest.mark.parametrize(
    ("link", "is_detected", "verdict"),
    [
        (None, False, "cannot tell"),
        (1, True, "cannot tell"),
        (0.2, False, "healthy"),
        (0.35, False, "degraded"),
        (1, False, "broken"),
        (100, False, "degraded"),  # the CPU may be the limit
    ],
)
def test_cpus_are_judged_only_against_a_given_rate(tmp_path, link, is_detected, verdict):
    (tmp_path / "x.log").write_text(nccl_log({1 << 23: 1}, ranks=4, nodes=4))
    rows = read_logs("x.log").assign(busbw_gb_s=0.0235, gpu="CPU", link_detected=is_detected)
    assert verdicts(rows.assign(link_gbit_s=link))["verdict"].item() == verdict


def test_a_collapse_is_broken_on_any_hardware(judge):
    result = judge(saturating(50) | {1 << 33: 20, 1 << 34: 5}, gpu="X1")
    assert (result.row.verdict, result.alarms["collapse"]) == ("broken", "problem")


def test_slow_cycles_keep_their_worst_value_and_spread(tmp_path):
    logs = [nccl_log(saturating(rate), gpu=H100).splitlines(True) for rate in (480, 120, 480)]
    rows = [line for log in logs[1:] for line in log if "float" in line]
    (tmp_path / "x.log").write_text("".join([*logs[0][:-2], *rows, *logs[0][-2:]]))
    result = report("x.log")
    (row,) = result.table.itertuples()
    assert (row.verdict, round(row.busbw_gb_s), round(row.worst_gb_s)) == ("degraded", 480, 120)
    assert result.alarms.keys() == {"slow-repeats", "unstable"}
    worst = metrics(result.launches).query("metric == 'worst_busbw_gb_s'")
    assert list(worst["value"].round()) == [120]


def test_a_run_that_died_is_never_healthy(tmp_path):
    (tmp_path / "x.log").write_text(nccl_log(saturating(480), gpu=H100).partition("# Out")[0])
    result = report("x.log")
    assert (result.table["verdict"].item(), result.answer[:6]) == ("cannot tell", "Broken")


@pytest.mark.parametrize(
    ("name", "link", "verdict", "problems"),
    [
        ("nccl-tests/gh200_2nodes_slingshot_disabled_slow", 800, "Broken", {"below-link-rate"}),
        ("nccl-tests/gh200_2nodes_slingshot_healthy", 800, "Healthy", set()),
        ("nccl-tests/h100_10nodes_80ranks_five_collectives", 3200, "Degraded", set()),
        ("nccl-tests/h100_1node_8ranks_five_collectives", None, "Healthy", set()),
        ("nccl-tests/a100_1node_*", None, "Healthy", set()),
        ("misread/nccl_cycles_four_slow", None, "Degraded", {"slow-repeats"}),
        ("misread/nccl_two_copies_late_list", None, "Cannot tell", {"separate-copies"}),
        ("misread/nccl_min_bw_failed", None, "Broken", {"test-failed"}),
        ("misread/nccl_escaped_newlines", None, "Healthy", set()),
    ],
)
def test_real_logs_get_their_verdict(real_logs, name, link, verdict, problems):
    result = report(real_logs.parent / f"{name}.log", link)
    assert result.answer.partition(":")[0] == verdict
    assert {code for code, level in result.alarms.items() if level == "problem"} == problems


@pytest.mark.parametrize("apart", ["host names", "folders"])
def test_runs_are_compared_only_within_their_cluster(tmp_path, apart):
    for cluster, rates in {"a": [380] * 5, "b": [95, 95, 95, 60]}.items():
        folder = tmp_path / "logs" / (cluster if apart == "folders" else "")
        folder.mkdir(parents=True, exist_ok=True)
        for n, rate in enumerate(rates):
            host = f"{cluster}-node{n}" if apart == "host names" else "node"
            text = nccl_log(saturating(rate), ranks=32, nodes=4).replace("7host", host)
            (folder / f"{cluster}{n}.log").write_text(text)
    result = report("logs")
    assert result.found["slower-run"].subjects == ["b3.log"]
    assert list(result.table.query("verdict == 'degraded'")["series"]) == ["b3.log"]


def test_hosts_that_ran_together_or_differ_in_a_number_are_one_cluster():
    runs = [["r1n01"], ["r2n07"], ["r2n01", "r1n02"], ["ip-10-0-1-2"], ["ip-10-0-7-9"]]
    names = cluster_names([*runs, ["site1-001"], ["site2-001"], []])
    assert [names.index(name) for name in names] == [0, 0, 0, 3, 3, 5, 6, 7]


@pytest.mark.parametrize(
    ("gpu", "busbw", "verdict"),
    [
        ("NVIDIA X1", 380, "healthy"),
        ("NVIDIA X1", 250, "degraded"),
        ("NVIDIA L40S", 250, "cannot tell"),  # the rate may be that of its network
    ],
)
def test_one_node_of_an_unlisted_gpu_is_judged_by_its_link_rate(judge, gpu, busbw, verdict):
    assert judge(busbw, ranks=8, nodes=1, link=3600, gpu=gpu).row.verdict == verdict


def test_sizes_that_launch_overhead_limits_are_named(judge):
    rows = judge(380).launches
    found = {it.code: it for it in explain(rows.assign(launch_bound=rows["bytes"] <= 2048))}
    assert max(found["launch-bound"].subjects) == 2048
