"""The reason that is given for a slowdown since an earlier capture."""

import pytest

from nsight.simulated import MIB, MS, Job
from nsight.traces import findings, read, training, write
from rackbook import nsight

SYNC, LOAD = ("cuda_runtime", "cudaStreamSynchronize"), ("user_annotation", "load batch")


@pytest.mark.parametrize(
    ("before", "after", "level", "subjects"),
    [
        ({}, {"gap": 55}, "info", []),
        ({"time": 300}, {}, "info", []),
        ({}, {"time": 300}, "warning", ["a"]),
        (
            {"during": [SYNC]},
            {"during": [SYNC], "gap": 99, "launch": 9},
            "warning",
            ["cudaLaunchKernel"],
        ),
        ({}, {"during": [SYNC], "pause": 300}, "warning", ["cudaStreamSynchronize"]),
        ({"during": [LOAD]}, {"during": [LOAD], "pause": 300}, "warning", ["load batch"]),
        ({}, {"during": [("cuda_runtime", "cudaFree")], "pause": 300}, "warning", ["cudaFree"]),
        ({"during": [SYNC]}, {"during": [SYNC], "pause": 300}, "warning", []),
    ],
)
def test_a_slowdown_is_a_warning_that_names_what_grew(before, after, level, subjects):
    job = nsight.Analysis(read(training(**after)), before=write(training(**before), "before.json"))
    first = job.findings()[0]
    assert (first.code, first.level, first.subjects) == ("change", level, subjects)
    assert first.text.startswith(nsight.answer(job).partition(";")[0])


def test_one_long_step_is_no_slowdown():
    events = training()
    for each in events[-9:]:
        each["ts"] += 2000
    job = nsight.Analysis(read(events), before=write(training(), "before.json"))
    assert job.change["change_ns"][0] == MS / 4
    assert findings(job)["change"].level == "info"


def test_waiting_for_a_rank_that_became_slower_is_not_slower_communication(tmp_path):
    def change(name, **job):
        profile = nsight.read(Job(ranks=4, jitter=0, **job).write(tmp_path / name))
        return findings(nsight.Analysis(profile, before=before))["change"]

    before = Job(ranks=4, jitter=0).write(tmp_path / "before")
    late = change("late", late={2: 3 * MS})
    assert late.subjects == ["gemm_0"]
    assert "rank 2" in late.text.partition(". ")[0]
    calls = (("ncclAllReduce", 64 * MIB, 5 * MS, None), Job.calls[1])
    assert change("slow", calls=calls).subjects == ["ncclDevKernel_AllReduce_RING_LL"]
