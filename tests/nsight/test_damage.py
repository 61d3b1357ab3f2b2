"""Events with impossible times, missing events, and traces that are read block by block."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nsight.simulated import MS, Job
from nsight.traces import START, event, findings, of, read, training, write
from rackbook import nsight
from rackbook.nsight.readers import chrome_json, kineto, nsys

WINDOW = event("Trace", "PyTorch Profiler (0)", START - 100, 8200)
DAMAGE = {"impossible-times", "gpu-events-missing"}


def assert_as_undamaged(profile):
    assert profile.steps["total_ns"].tolist() == [MS] * len(profile.steps) != []
    assert set(profile.steps["idle_ns"]) == {MS // 5}
    assert profile.step_kernels["count"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("cat", "at", "change", "window"),
    [
        ("kernel", 12, {"ts": 0, "dur": 0}, []),
        ("kernel", 13, {"ts": 1.8e16}, []),
        ("kernel", 13, {"ts": float("nan")}, []),
        ("kernel", 13, {"dur": -5}, []),
        ("kernel", 13, {"dur": 3000}, []),  # it would run during the next kernels of its stream
        ("kernel", 13, {"ts": START + 1000}, []),  # before its launch
        ("kernel", 13, {"ts": START + 7000}, []),  # after kernels that were launched later
        ("kernel", 0, {"ts": START - 5e6}, []),
        ("kernel", -1, {"ts": START + 60e6}, []),
        ("kernel", -1, {"dur": 60e6}, []),
        ("kernel", -1, {"dur": 60e6}, [WINDOW]),
        ("cuda_runtime", 13, {"ts": 0}, [WINDOW]),
        ("user_annotation", 3, {"ts": 0, "dur": 0}, []),
        ("user_annotation", 3, {"dur": 60e6}, []),
    ],
)
def test_an_event_with_an_impossible_time_changes_no_value_per_step(cat, at, change, window):
    events = training()
    of(events, cat)[at].update(change)
    profile = read(events + window)
    found = findings(profile)["impossible-times"]
    assert (found.level, found.subjects) == ("warning", ["trace.json"])
    assert sum(profile.digests[0].damage.impossible.values()) == 1
    assert_as_undamaged(profile)


def test_most_kernels_may_be_impossible_and_without_an_intact_step_no_cause_is_named():
    events = training()
    for kernel in of(events, "kernel")[11:]:
        kernel.update(ts=0, dur=0)
    assert_as_undamaged(read(events))
    for kernel in of(events, "kernel")[::2]:
        kernel.update(ts=0, dur=0)
    job = nsight.Analysis(read(events))
    assert "idle" not in findings(job)
    assert "%" not in nsight.answer(job)
    assert not job.table("metrics")["complete"].any()


def test_kernels_that_the_profiler_lost_are_not_idle_time():
    events = training()
    lost = of(events, "kernel")[17:]
    profile = read([each for each in events if each not in lost])
    assert findings(profile)["gpu-events-missing"].level == "warning"
    assert_as_undamaged(profile)


def test_clock_skew_a_hang_a_long_pause_and_a_graphs_branches_are_possible():
    skewed, hung, graph = training(), training(), training()
    for kernel in of(skewed, "kernel"):
        kernel["ts"] -= 3000
    of(hung, "kernel")[-1]["dur"] = 600e6
    hung.append(event("cuda_runtime", "cudaDeviceSynchronize", START + 8000, 600e6))
    graph.append(event("cuda_runtime", "cudaGraphLaunch", START + 8000, 5, correlation=999))
    for offset, time in [(10, 5000), (20, 10), (40, 10), (60, 10), (80, 10)]:
        graph.append(event("kernel", "a", START + 8000 + offset, time, stream=7, correlation=999))
    paused = [*training(), event("user_annotation", "checkpoint", START + 600e6, 30e6)]
    for events in (skewed, hung, graph, paused):
        assert not DAMAGE & findings(read(events)).keys()


@pytest.mark.parametrize("times", ["start = 0, end = 0", "end = NULL", "end = 9e18"])
def test_an_nsys_export_is_checked_too_even_by_the_quick_summary(tmp_path, times):
    (path,) = Job(ranks=1, jitter=0).write(tmp_path / "c").iterdir()
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(
            f"UPDATE {nsys.KERNELS} SET {times.replace('9e18', str(9 * 10**18))} WHERE rowid = 21"
        )
    with pytest.warns(UserWarning, match="impossible"):
        profile = nsight.read(path)
    assert profile.kernel_summary()["count"].sum() == 47
    assert "impossible-times" in findings(profile)
    assert profile.step_ns == 11 * MS


awkward = st.sampled_from(['}, {"', "]}", "\\", "é", "a", '"traceEvents": ['])
values = awkward | st.just([{"ph": 1}, {"ph": 2}]) | st.just(float("nan"))


@given(st.lists(st.tuples(awkward, values), max_size=12), st.integers(1, 200), st.data())
def test_a_trace_reads_the_same_wherever_its_blocks_end(parts, block, data):
    events = [event("cpu_op", name, at, 1, more=more) for at, (name, more) in enumerate(parts)]
    events.insert(0, event("cpu_op", "x" * 4000, -1, 1))  # past the first read
    gpus = [{"id": at} for at in range(40)]
    whole = {"traceEvents": events, "deviceProperties": gpus, "host_name": "n1"}
    shape = data.draw(st.sampled_from([events, whole, dict(reversed(whole.items()))]))
    Path("t.json").write_text(json.dumps(shape, indent=data.draw(st.sampled_from([None, 1]))))
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chrome_json, "_BLOCK", block)
        document = chrome_json.read(Path("t.json"), found.extend)
    assert [(each.name, each.ts) for each in found] == [(e["name"], e["ts"]) for e in events]
    assert document.device_properties == (None if shape is events else gpus)


def test_running_out_of_memory_names_the_file_and_a_remedy(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(kineto, "_load", exhausted)
    with pytest.raises(ValueError, match=r"large\.json.*memory.*fewer steps"):
        nsight.read(write(training(), "large.json"))


def test_nccl_kernels_without_a_call_are_reported(tmp_path):
    (path,) = Job(ranks=1).write(tmp_path / "c").iterdir()
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM NVTX_EVENTS")
    assert "kernels-without-calls" in findings(nsight.read(path))
