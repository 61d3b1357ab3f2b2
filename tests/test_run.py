"""The calls that a notebook makes, on real ranks."""

import os
import sys

import pandas as pd
import pytest

import rackbook
from rackbook.errors import Error, UsageError


def test_a_worker_of_ones_own_runs_on_every_rank_of_every_launch(monkeypatch):
    def worker(rank, scale):
        import os

        import torch
        import torch.distributed as dist

        rank.join()
        total = torch.tensor([rank.index + 1.0], device=rank.device)
        dist.all_reduce(total)
        rank.record(total=total.item() * scale, pid=os.getpid(), time_us=rank.time(total.sum))

    monkeypatch.setenv("UCX_TLS", "rc")
    monkeypatch.setenv("MY_OWN", "private")
    run = rackbook.start("own", launches=2, ranks_per_node=3, device="cpu", env="NCCL_ALGO=Ring")
    samples = run.launch(worker, {"scale": 10})
    run.add(rackbook.Finding("warning", "own", "Something.", "node1"))
    run.finish()

    assert list(zip(samples["launch"], samples["rank"], strict=True)) == [
        (launch, rank) for launch in range(2) for rank in range(3)
    ]
    assert set(samples["total"]) == {60}
    assert samples["pid"].nunique() == 6
    assert samples["complete"].all()
    result = rackbook.load(run.folder)
    found = {finding.code: finding.subjects for finding in result.findings}
    assert (result.status, found["own"]) == ("passed", ["node1"])
    assert ("noise-few-cores" in found) == (len(os.sched_getaffinity(0)) < 3)
    pd.testing.assert_frame_equal(result.tables["samples"], samples)
    environment = result.environment
    assert {"python", "torch", "cuda", "nccl", "driver", "rackbook", "commit"} == set(
        environment["versions"]
    )
    assert [rank["rank"] for rank in environment["ranks"]] == [0, 1, 2]
    assert all(rank["host"] and rank["cpu"] and rank["cpus"] for rank in environment["ranks"])
    assert environment["variables"].items() >= {"NCCL_ALGO": "Ring", "UCX_TLS": "rc"}.items()
    assert "private" not in result.folder.result.read_text()


def test_an_exception_is_pinned_on_its_rank_and_not_on_the_peer_that_lost_it():
    def worker(rank):
        import torch.distributed as dist

        rank.join()
        rank.record(value=1)
        dist.barrier()
        rank.progress("step two")
        if rank.index == 1:
            raise MemoryError("out of luck")
        dist.barrier()

    run = rackbook.start("own", device="cpu")
    samples = run.launch(worker)
    assert (len(samples), samples["complete"].any()) == (2, False)
    with pytest.raises(Error, match=r"rank 1 on \S+ failed during step two: MemoryError: out of l"):
        run.finish()
    result = rackbook.load(run.folder)
    assert result.status == "failed"
    assert "MemoryError" in result.folder.rank_log(1).read_text()


def test_a_rank_that_exits_cleanly_too_soon_is_a_failure():
    def worker(rank):
        raise SystemExit(0)

    with pytest.raises(Error, match="exited with status 0"):
        rackbook.start("own", device="cpu", ranks_per_node=1).launch(worker)


def test_the_rank_that_the_others_wait_for_is_named():
    def worker(rank):
        import time

        if rank.index != 1:
            rank.progress("the wait")
        time.sleep(600)

    with pytest.raises(Error, match=r"^rank 1 on \S+ hung during .* raise `timeout`"):
        rackbook.start("own", device="cpu", ranks_per_node=3, timeout=1).launch(worker)


def test_a_worker_that_leans_on_the_notebook_is_told_why_it_cannot():
    def worker(rank):
        return os.getpid()

    with pytest.raises(Error, match=r"NameError.*imports"):
        rackbook.start("own", device="cpu", ranks_per_node=1).launch(worker)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"device": "cuda", "env": "CUDA_VISIBLE_DEVICES="}, "device=cpu"),
        ({"nodes": 2}, "2 nodes need Slurm"),
        ({"python": "/no/such/python"}, "cannot start /no/such/python"),
        ({"python": "false"}, "exited with status 1 during start-up"),
    ],
)
def test_asking_for_what_is_absent_is_an_error(parameters, message):
    run = rackbook.start("own", **parameters)
    with pytest.raises(Error, match=message):
        run.launch("builtins:print")
    assert rackbook.load(run.folder).status == "failed"


@pytest.mark.slow
def test_ranks_run_under_a_python_that_has_neither_rackbook_nor_pandas(tmp_path):
    import venv
    from importlib.metadata import distribution

    venv.create(tmp_path / "bare", symlinks=True)
    packages = next((tmp_path / "bare").glob("lib/*/site-packages"))
    for name in ("torch", "numpy", "typing_extensions", "sympy", "mpmath", "filelock"):
        for top in {file.parts[0] for file in distribution(name).files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(distribution(name).locate_file(top))

    def worker(rank):
        import importlib.util
        import sys

        from rackbook.collectives.worker import main

        assert not importlib.util.find_spec("pandas")
        main(rank, collectives="all_reduce", sizes="1K")
        rank.record(prefix=sys.prefix)

    python = tmp_path / "bare" / "bin" / "python"
    run = rackbook.start("own", python=str(python), device="cpu", launches=1, env="PYTHONPATH=")
    samples = run.launch(worker)
    assert set(samples["prefix"].dropna()) == {str(tmp_path / "bare")} != {sys.prefix}
    assert list(samples["wrong"].dropna()) == [0, 0]


def test_a_sample_cannot_pass_for_another_ranks():
    def worker(rank):
        rank.record(rank=7)

    with pytest.raises(Error, match="already has the column 'rank'"):
        rackbook.start("own", device="cpu", ranks_per_node=1).launch(worker)


def test_a_worker_cannot_be_a_lambda():
    with pytest.raises(UsageError, match="plain `def`"):
        rackbook.start("own").launch(lambda rank: None)
