"""Collectives on real ranks."""

import json
import os
import sys

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rackbook
from rackbook.collectives import Sweep, explain, measure, nccl_tests_table, plot_latency
from rackbook.collectives.analysis.tables import median_launches
from rackbook.collectives.measuring.measurement import import_logs, slowest_ranks
from rackbook.collectives.worker.calls import Group
from rackbook.collectives.worker.checker import Checker
from rackbook.errors import Error
from rackbook.inputs.nccl_conventions import CHUNKED, COLLECTIVES, DTYPES, actual_bytes, bus_factor
from rackbook.launch.rank.protocol import Task
from support import ROOT


def start(**parameters):
    return rackbook.start("collectives", **({"device": "cpu", "launches": 1} | parameters))


def test_sizes_and_bandwidths_are_those_that_nccl_tests_printed(real_logs):
    rows = import_logs(real_logs / "h100_10nodes_80ranks_five_collectives.log").summary
    sweep = Sweep(min_bytes="32M", max_bytes="16G", dtype="double")
    for collective, own in rows.groupby("collective"):
        assert sweep.sizes_of(collective, 80) == list(own["bytes"].unique())
        busbw = own["bytes"] / own["time_us"] / 1e3 * bus_factor(collective, 80)
        assert list(own["busbw_gb_s"]) == pytest.approx(list(busbw), abs=0.02)


@given(st.sampled_from(CHUNKED), st.integers(1, 2**40), st.integers(1, 4096))
def test_a_chunk_is_the_largest_multiple_of_16_bytes_that_fits(collective, size, ranks):
    actual = actual_bytes(collective, size, ranks, 4)
    assert actual % (16 * ranks) == 0
    assert actual <= size < actual + 16 * ranks


@pytest.mark.slow
def test_every_collective_is_measured_and_right_on_three_ranks():
    run = start(ranks_per_node=3)
    sweep = Sweep(sizes=["8", "1000", "300K", "512T"], placement="both", iterations=2)
    summary, rows, findings = measure(sweep, run)
    assert list(summary["collective"].unique()) == list(COLLECTIVES)
    assert set(summary["source"]) == {"Gloo on CPU"}
    assert (summary["wrong"] == 0).all()
    sizes = summary.groupby("collective")["bytes"].unique()
    assert (list(sizes["reduce"]), list(sizes["gather"])) == ([8, 1000, 307200], [960, 307200])
    assert set(summary["in_place"][summary["collective"] == "all_gather"]) == {False, True}
    factors = (summary["busbw_gb_s"] / summary["algbw_gb_s"]).groupby(summary["collective"]).mean()
    assert list(factors[["all_reduce", "scatter", "sendrecv"]]) == pytest.approx([4 / 3, 2 / 3, 1])
    assert list(rows["algbw_gb_s"]) == pytest.approx(list(rows["bytes"] / rows["time_us"] / 1e3))
    found = {finding.code: finding for finding in findings}
    assert found.keys() == {"size-skipped", "size-empty", "placement", "cpu"}
    assert max(found["size-skipped"].subjects) == 512 << 40


@pytest.mark.slow
def test_every_dtype_and_reduction_checks_out_in_groups_and_on_rotating_buffers():
    def worker(rank, dtypes):
        from rackbook.collectives.spec import Sweep
        from rackbook.collectives.worker.benchmark import Bench, Case, form_group
        from rackbook.collectives.worker.checker import Checker

        rank.join()
        rank.per_node = 2  # as if on three nodes
        for groups in ("all", "node", "rail"):
            group = form_group(rank, groups)
            for dtype in dtypes if groups == "all" else ["float32"]:
                for reduction in ["sum", "prod", "min", "max"] + ["avg"] * ("float" in dtype):
                    sweep = Sweep(dtype=dtype, reduction=reduction, iterations=3)
                    bench = Bench(sweep, group, rank.device, 1 << 16)
                    bench.rotate = True
                    checker = Checker(group, reduction, 0, bench.buffers[0])
                    for name in sweep.collectives if reduction == "sum" else ["all_reduce"]:
                        calls = bench.calls(Case(name, 960, False))
                        rank.record(
                            groups=groups,
                            members=str(group.members),
                            places=len({call.send.data_ptr() for call in calls}),
                            wrong=checker.count_wrong(name, calls[-1]),
                        )

    samples = start(ranks_per_node=6).launch(worker, {"dtypes": list(DTYPES)})
    assert samples["complete"].all()
    assert (set(samples["wrong"]), set(samples["places"])) == ({0}, {3})
    members = samples[samples["rank"] == 3].groupby("groups")["members"].first()
    assert (members["node"], members["rail"]) == ("[2, 3]", "[1, 3, 5]")


@pytest.mark.parametrize("reduction", ["sum", "prod"])
def test_the_expected_reduction_stays_exact_and_varied_on_a_thousand_ranks(reduction):
    group = Group(list(range(1000)), 0)
    exact, small = (
        Checker(group, reduction, 0, torch.ones(1, dtype=dtype))._reduced.double()
        for dtype in (torch.float64, torch.int8)
    )
    assert torch.equal(exact, small)
    assert len(exact.unique()) > 10


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["one value", "nothing arrives"])
def test_corruption_is_caught_in_every_collective(fault):
    def worker(rank, fault):
        from dataclasses import replace

        from rackbook.collectives.worker import benchmark

        real = benchmark.prepare

        def faulty(*arguments):
            call = real(*arguments)

            def run():
                before = call.receive.clone()
                call.run()
                if fault == "one value":
                    call.receive[-1] += 1
                else:
                    call.receive.copy_(before)

            return replace(call, run=run)

        benchmark.prepare = faulty
        benchmark.main(rank, sizes="256K", iterations=1, placement="both")

    run = start()
    rows = slowest_ranks(run.launch(worker, {"fault": fault}), Sweep(), run.environment)
    assert set(rows["collective"]) == set(COLLECTIVES)
    assert rows["wrong"].between(*((1, 2) if fault == "one value" else (10_000, 2**17))).all()
    assert [f.level for f in explain(rows) if f.code == "wrong-values"] == ["problem"] * 9


@pytest.mark.slow
def test_one_rank_is_said_to_measure_no_link():
    _, rows, _ = measure(Sweep(sizes="1K,4K"), start(ranks_per_node=1))
    assert set(rows["busbw_gb_s"][rows["collective"] == "all_reduce"]) == {0}
    assert [finding.code for finding in explain(rows)] == ["one-rank"]


@pytest.mark.slow
def test_cuda_graphs_on_cpus_are_refused_and_not_ignored():
    with pytest.raises(Error, match="cuda_graph"):
        measure(Sweep(cuda_graph=True), start(ranks_per_node=1))


def test_the_slowest_rank_of_the_median_launch_is_reported():
    columns = ["launch", "rank", "bytes", "time_us", "host_us", "complete"]
    samples = pd.DataFrame(
        [
            *([0, 0, 1000, 10.0, 9.0, True], [0, 1, 1000, 30.0, 27.0, True]),
            *([1, 0, 1000, 50.0, 1.0, True], [1, 1, 1000, 50.0, 1.0, True]),
            *([2, 0, 1000, 20.0, 1.0, False], [2, 1, 1000, 20.0, 1.0, False]),
            [2, 0, 2000, 1.0, 1.0, False],  # its other rank, perhaps the slow one, never reported
        ],
        columns=columns,
    ).assign(collective="all_reduce", in_place=True, wrong=0, ranks=2)
    environment = {"device": "cpu", "nodes": [{"host": "a"}], "ranks": [{}, {}]}
    rows = slowest_ranks(samples, Sweep(), environment)
    (row,) = median_launches(rows).itertuples()
    assert (row.time_us, row.mean_time_us, row.launch_bound, row.complete) == (30, 20, True, False)
    assert repr(nccl_tests_table(rows)).split()[-2:] == ["launch-bound", "incomplete"]
    (circle,) = (
        line for line in plot_latency(rows).axes[0].lines if line.get_fillstyle() == "none"
    )
    assert circle.get_xydata().tolist() == [[1000, 30]]


@pytest.mark.parametrize(
    ("said", "code"), [("Using network Socket", "transport-sockets"), ("", "transport-unknown")]
)
def test_the_transport_is_read_from_the_ranks_logs(monkeypatch, said, code):
    """The GPU ranks are simulated. The processing of their samples and logs is real."""
    run = start()
    port = {"kind": "infiniband", "up": True, "gbit_s": 400}
    node = {"gpus": [{"name": "X1"}], "gpus_on_bus": 1, "nvlink_gbit_s": [], "links": [port]}
    nodes, ranks = [node | {"host": host} for host in "ab"], [{"rank": 0}, {"rank": 1}]
    run.environment.update(device="cuda", nodes=nodes, ranks=ranks)
    (run.folder / "logs/rank-0.log").write_text(
        f"== worker, launch 0, on a\na:1:1 [0] NCCL INFO {said}\n"
    )
    case = {"launch": 0, "collective": "reduce", "bytes": 1024, "in_place": True, "ranks": 2}
    case |= {"time_us": 9.0, "host_us": 1.0, "wrong": 0, "complete": True}
    monkeypatch.setattr(run, "launch", lambda *_, **__: pd.DataFrame(case | r for r in ranks))
    summary, rows, findings = measure(Sweep(), run)
    assert (summary["source"][0], rows["link_gbit_s"][0]) == ("NCCL on X1", 400)
    assert [finding.code for finding in findings] == [code]


def test_a_launch_that_fails_at_start_up_keeps_the_cause_that_nccl_logged(monkeypatch):
    run = start()
    node = {"host": "a", "gpus": [{"name": "X1"}], "links": []}
    run.environment.update(device="cuda", nodes=[node])
    warning = "a:1:1 [0] shm.cc:1 NCCL WARN Error while creating shared memory segment /dev/shm/x"
    (run.folder / "logs/rank-0.log").write_text(f"== worker, launch 0, on a\n{warning}\n")

    def fail(*_, **__):
        raise Error("rank 0 failed")

    monkeypatch.setattr(run, "launch", fail)
    with pytest.raises(Error, match="rank 0"):
        measure(Sweep(), run)
    (finding,) = rackbook.load(run.folder).findings
    assert (finding.code, finding.subjects) == ("nccl-setup", ["a"])


def test_measured_rails_avoid_nvlink_and_share_a_given_rate(monkeypatch):
    run, seen = start(), {}
    node = {"gpus": [], "gpus_on_bus": 2, "nvlink_gbit_s": [], "links": [], "nvlink_domain": "a"}
    ranks = [{"rank": rank, "host": "ab"[rank // 2]} for rank in range(4)]
    run.environment.update(device="cuda", nodes=[node | {"host": h} for h in "ab"], ranks=ranks)
    case = {"launch": 0, "collective": "reduce", "bytes": 1024, "in_place": True, "ranks": 2}
    case |= {"time_us": 9.0, "host_us": 1.0, "wrong": 0, "complete": True}

    def launch(*_, env):
        run.environment["variables"] = seen["env"] = env
        return pd.DataFrame(case | rank for rank in ranks)

    monkeypatch.setattr(run, "launch", launch)
    rows = measure(Sweep(groups="rail", link_gbit_s=800), run).launches
    assert seen["env"]["NCCL_MNNVL_ENABLE"] == "0"
    assert (rows["link_gbit_s"][0], rows["nvlink_domains"][0]) == (400, 2)


def test_the_worker_runs_under_torchrun(tmp_path, spawn):
    arguments = {"collectives": "all_gather", "sizes": "1K"}
    task = Task(
        worker="rackbook.collectives.worker:main", folder=str(tmp_path), arguments=arguments
    )
    boot = ROOT / "lib/rackbook/launch/rank/boot.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    loopback = ["--local-addr=127.0.0.1"]
    env = {"GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo"}
    spawn(*torchrun, *loopback, boot, json.dumps(vars(task)), env=env).finish(0)
    rows = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("*.jsonl"))]
    assert [(row["rank"], row["ranks"], row["wrong"]) for row in rows] == [(0, 2, 0), (1, 2, 0)]
