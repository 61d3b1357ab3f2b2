"""Reading what scontrol and squeue print, in the forms of several Slurm versions."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.launch.slurm import gpus, queue


@pytest.fixture(autouse=True)
def _plain_host_lists(monkeypatch):
    monkeypatch.setattr(gpus, "hostnames", lambda nodes: nodes.split(","))


def job(number, request, held):
    lines = [f"     Nodes={node} CPU_IDs=0-7 Mem=0 GRES={gres}" for node, gres in held.items()]
    return "\n".join([f"JobId={number} JobName=x", *lines, f"   {request}", ""])


@pytest.mark.parametrize(
    ("request_", "gres", "expected"),
    [
        ("TresPerNode=gres:gpu:4", "gpu:8(IDX:0-7)", "4"),
        ("TresPerNode=gres/gpu:h100:8", "gpu:h100:8(IDX:0-7)", "h100:8"),
        ("TresPerTask=cpu=4,gres/gpu=1", "gpu:h100:8(IDX:0-7),nic:4(IDX:0-3)", "8"),
        ("TresPerJob=gres/gpu:16", "gpu:a:2(IDX:0-1),gpu:b:2(IDX:2-3)", "4"),
        ("TresPerNode=gres/gpu", "gpu:1(IDX:3)", "1"),
        ("TresPerNode=gres/gpumem:10", "", None),
    ],
)
def test_a_step_requests_what_the_job_holds(request_, gres, expected):
    found = gpus.parse(job(7, request_, {"a,b": gres}), "7")
    assert (found.request(["a", "b"]), found.requested) == (expected, bool(expected))


@given(st.lists(st.integers(1, 16), min_size=1, max_size=6))
def test_uneven_nodes_give_their_smallest_count_whatever_other_tasks_hold(counts):
    held = {f"n{at}": f"gpu:{count}(IDX:0)" for at, count in enumerate(counts)}
    other = job(71, "TresPerNode=gres/gpu:64", {"n0": "gpu:64(IDX:0-63)"})
    found = gpus.parse(other + job(7, "TresPerJob=gres/gpu:99", held) + other, "7")
    assert (list(map(found.held.get, held)), found.per_node(list(held))) == (counts, min(counts))


def test_a_job_is_found_among_the_lines_of_its_array(tmp_path, monkeypatch):
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 'COMPLETED|n1|8'; echo 'RUNNING|n2|7'")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    assert queue.queued("7", "%T", "%N") == ["RUNNING", "n2"]
