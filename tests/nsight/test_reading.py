import gzip
import json
import os
import sqlite3
import statistics
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nsight.simulated import MS, Export, Job
from nsight.traces import event
from rackbook import nsight
from rackbook.nsight.analysis import tally
from rackbook.nsight.analysis.activity import Activity
from rackbook.nsight.analysis.tally import Pool, Tally
from rackbook.nsight.readers import chrome_json, nsys
from rackbook.nsight.readers.trace import Events, Trace, ints

NCCL = "ncclDevKernel_SendRecv()"


def codes(profile):
    return [f.code for f in nsight.Analysis(profile).findings()]


def test_an_index_or_times_since_the_epoch_change_no_figure(tmp_path):
    (path,) = Job(ranks=1, steps=3).write(tmp_path / "c").iterdir()
    plain = nsight.read(path)
    ranges, messages = plain.summary("ranges"), plain.messages()
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE INDEX by_text ON NVTX_EVENTS (eventType, text)")
        zero = "(SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME)"
        for table in ("NVTX_EVENTS", nsys.KERNELS, nsys.API):  # as --ts-normalize does
            db.execute(f"UPDATE {table} SET start = start + {zero}, end = end + {zero}")
    changed = nsight.read(path)
    assert changed.summary("ranges").equals(ranges)
    assert changed.messages().equals(messages)


def test_a_capture_of_the_host_alone_is_not_said_to_be_of_a_gpu(tmp_path):
    export = Export()
    export.mark("step", MS, 2 * MS)
    assert nsight.read(export.write(tmp_path / "a.sqlite")).label == "1 rank on an unknown device"


def test_a_process_is_a_rank_on_each_gpu_that_it_really_uses(tmp_path):
    export = Export(variables={"SLURM_PROCID": 0})
    for at, device in enumerate([0] + [1, 2] * 20):
        export.kernel("k", 1000 * at + 1000, 1000 * at + 1500, device=device)
    profile = nsight.read(export.write(tmp_path / "a.sqlite"))
    assert profile.summary("kernels", by_rank=True)["count"].tolist() == [21, 20]


def test_every_gpu_of_a_process_has_its_steps_and_its_ranges_count_once(tmp_path):
    export = Export()
    for at in range(24):
        export.kernel("layer", (at // 2 + 1) * MS, (at // 2 + 2) * MS, device=at % 2)
        if at % 6 == 0:
            export.mark("step", (at // 2 + 1) * MS - 1000, (at // 2 + 4) * MS - 1000)
    profile = nsight.read(export.write(tmp_path / "a.sqlite"))
    assert (profile.step_ns, len(profile.steps)) == (3 * MS, 8)
    assert profile.summary("ranges")["count"].tolist() == [4]


def test_a_nics_rate_is_the_mean_over_time(tmp_path):
    (path,) = Job(ranks=1, steps=1).write(tmp_path / "c").iterdir()
    with closing(sqlite3.connect(path)) as db:
        db.executescript("""
            CREATE TABLE TARGET_INFO_NIC_INFO (nicId, name);
            INSERT INTO TARGET_INFO_NIC_INFO VALUES (3, 'mlx5_3');
            CREATE TABLE NIC_ID_MAP (nicId, globalId);
            INSERT INTO NIC_ID_MAP VALUES (3, 99);
            CREATE TABLE TARGET_INFO_NETWORK_METRICS (metricsListId, metricsIdx, name);
            INSERT INTO TARGET_INFO_NETWORK_METRICS
                VALUES (0, 1, 'IB: Bytes sent'), (0, 2, 'IB: Packets sent');
            CREATE TABLE NET_NIC_METRIC
                (start, end, globalId, portId, metricsListId, metricsIdx, value);
            INSERT INTO NET_NIC_METRIC VALUES (0, 1000000, 99, 1, 0, 1, 40000000),
                (1000000, 4000000, 99, 1, 0, 1, 0), (0, 4000000, 99, 1, 0, 2, 7);
        """)
    table = dict(nsight.Analysis(nsight.read(path)).tables())["nic_metrics"]
    assert table.to_numpy().tolist() == [["node1", "mlx5_3", 1, "IB: Bytes sent", 10, 40]]


def test_a_report_is_read_with_an_nsys_that_cannot_export_sizes(tmp_path, monkeypatch):
    (export,) = Job(ranks=1, steps=1).write(tmp_path / "c").iterdir()
    (old := tmp_path / "nsys").write_text(f"""#!/bin/sh
        case "$*" in *blobs*) echo "unrecognised option '--include-blobs'" >&2; exit 1;; esac
        while [ "$1" != -o ]; do shift; done; cp '{export}' "$2"
    """)
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    (tmp_path / "r.nsys-rep").write_text("x")
    assert nsight.read("r.nsys-rep").kernel_summary()["count"].sum() == 4


def test_an_export_that_is_older_than_its_report_is_pointed_out(tmp_path):
    (export,) = Job(ranks=1, steps=1).write(tmp_path / "c").iterdir()
    (report := export.with_suffix(".nsys-rep")).touch()
    os.utime(report, (0, export.stat().st_mtime))
    assert "stale-export" not in codes(nsight.read("c"))
    os.utime(report, (0, export.stat().st_mtime + 60))
    with pytest.warns(UserWarning, match=report.name):
        assert "stale-export" in codes(nsight.read("c"))


def test_a_trace_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("w") as file:
        file.write('{"traceEvents": [' + " " * 5000)
        file.truncate(chrome_json.MAX_CHARACTERS + 1)
    with pytest.raises(ValueError, match=r"huge.json: it is over 16 GiB.*Profile fewer steps"):
        nsight.read("huge.json")


def test_a_launchers_number_gives_way_where_it_repeats_and_two_jobs_are_not_matched(tmp_path):
    for rank in (1, 0):
        export = Export(variables={"SLURM_PROCID": 0}, host=f"n{rank}")
        export.init(0xA, size=2, rank=rank)
        export.write(tmp_path / "c" / f"{1 - rank}.sqlite")
    assert list(nsight.read(tmp_path / "c").ranks["host"]) == ["n0", "n1"]
    both = [Job(ranks=2, late={1: 5 * MS}).write(tmp_path / name) for name in "ab"]
    found = codes(nsight.read(both))
    assert "repeated-rank" in found
    assert "late-rank" not in found


def test_bad_files_are_named_and_the_rest_are_read_and_left_untouched(tmp_path, monkeypatch):
    folder = Job(ranks=2).write(tmp_path / "a b?#%")
    whole = next(folder.iterdir()).read_bytes()
    bad = {
        "cut.sqlite": (whole[:-5000], "truncated"),
        "spoilt.sqlite": (whole[:4096] + b"\xff" * (len(whole) - 4096), "damaged"),
        "empty.sqlite": (b"", "is empty"),
        "notes.txt": (b"hello", "not an nsys report"),
        "config.json": (b'{"a": 1}', "not a PyTorch trace"),
        "odd.json": (b'{"traceEvents": [1]}', "damaged"),
        "cut.json": (b'{"traceEvents": [{"ph"', "truncated"),
        "cut.json.gz": (gzip.compress(b"[" + b"1," * 9000 + b"1]")[:40], "truncated"),
        "r.nsys-rep": (b"x", "nsys export --type sqlite --include-blobs true"),
    }
    for name, (content, _) in bad.items():
        (folder / name).write_bytes(content)
    with closing(sqlite3.connect(folder / "other.db")) as db:
        db.execute("CREATE TABLE t (a)")
    bad["other.db"] = (b"", "not an export of Nsight")
    monkeypatch.setenv("PATH", "")
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    with pytest.warns(UserWarning) as warned:
        profile = nsight.read(folder)
    assert (len(profile.ranks), len(warned)) == (2, len(bad))
    assert all(why in profile.unread[folder / name] for name, (_, why) in bad.items())
    assert before == {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.iterdir()}
    with pytest.raises(ValueError, match=r"no capture could be read.*cut.sqlite"):
        nsight.read(folder / "cut.sqlite")


@given(st.data())
def test_a_spoilt_export_is_read_or_refused_but_never_crashes(data):
    if not Path("c").exists():
        Job(ranks=1, steps=3).write(Path("c"))
    whole = bytearray(Path("c/profile_0.sqlite").read_bytes())
    used = [at for at, byte in enumerate(whole) if byte]
    for at in data.draw(st.lists(st.sampled_from(used), min_size=1, max_size=4)):
        whole[at] = data.draw(st.integers(0, 255))
    Path("spoilt.sqlite").write_bytes(whole)
    try:
        assert len(nsight.read("spoilt.sqlite").ranks) >= 1
    except ValueError as error:
        assert "no capture could be read. spoilt.sqlite" in str(error)


@pytest.mark.parametrize(
    ("encoding", "form"), [("utf-8-sig", int), ("utf-16", float), ("utf-8", str)]
)
def test_an_older_trace_has_its_sizes_around_the_launch(tmp_path, encoding, form):
    about = {"In msg nelems": form(800), "Group size": form(4)}
    about["Collective name"] = "_reduce_scatter_base"
    events = [
        event("Operator", "record_param_comms", 1.7e15, 50, **about, dtype="BFloat16"),
        event("Runtime", "cudaLaunchKernel", 1.7e15 + 10, 5, correlation=3),
        event("Kernel", "ncclKernel_ReduceScatter\t", 1.7e15 + 99, 7.25, "stream 7", correlation=3),
        event("Memcpy", "Memcpy HtoD (Pinned -> Device)", 1.7e15 + 200, 1, bytes=64),
    ]
    text = json.dumps({"traceEvents": events}).replace("\\t", "\t")  # unescaped, as Kineto's are
    (tmp_path / "rank-3.json").write_text(text, encoding)
    profile = nsight.read(tmp_path / "rank-3.json")
    (call,) = profile.messages().itertuples()
    assert (call.rank, call.bytes, call.kernel_ns, call.start_ns) == (3, 1600, 7250, 17 * 10**17)
    assert profile.matched.launches["bytes"].tolist() == [1600]  # the input is already the whole
    assert profile.summary("memory_size")["name"].tolist() == ["[CUDA memcpy Host-to-Device]"]


def test_on_a_cpu_only_the_outermost_operators_count(tmp_path):
    events = [event("cpu_op", "autograd::engine::evaluate_function: X", 0, 100)]
    events += [event("cpu_op", "aten::linear", 10, 50), event("cpu_op", "aten::addmm", 20, 30)]
    events += [event("user_annotation", "gloo:all_gather", 40, 60, tid=2)]
    events += [event("cpu_op", "aten::copy_", 80, 10, tid=2)]
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    profile = nsight.read(tmp_path / "t.json")
    assert set(profile.kernel_summary()["name"]) == {"aten::linear", "gloo:all_gather"}
    split = profile.ranks[["compute_ns", "hidden_ns", "exposed_ns"]].to_numpy().tolist()
    assert split == [[30_000, 20_000, 40_000]]
    assert "cpu-stand-in" in codes(profile)


def test_a_step_begins_where_the_gpu_gets_to_it_and_not_where_the_host_does(tmp_path):
    export = Export()
    for step in range(4):  # the host queues all four before the GPU has finished one
        export.mark(f"iteration {step}", step * 1000, step * 1000 + 990)
        export.mark("step", step * 1000 + 800, step * 1000 + 900)
        export.kernel("k", (step + 1) * MS, (step + 2) * MS, launched=step * 1000 + 10)
    profile = nsight.read(export.write(tmp_path / "a.sqlite"))
    assert profile.steps["total_ns"].tolist()[:3] == [MS] * 3
    assert profile.ranks["step_mark"].tolist() == ["iteration"]


def trained(steps):
    """Steps of 10 ms, each of which ends with its optimizer's `step`."""
    export = Export()
    for at in range(MS, (1 + 10 * steps) * MS, 10 * MS):
        export.kernel("backward", at, at + 9 * MS)
        export.mark("step", at + 9 * MS - 1000, at + 10 * MS - 2000)
        export.kernel("adam", at + 9 * MS, at + 10 * MS)
    return export


def test_the_optimizers_step_is_not_taken_for_the_loops(tmp_path):
    export = trained(4)
    for step in range(4):
        export.mark("step", (1 + 10 * step) * MS - 1000, (11 + 10 * step) * MS - 1000)
    assert nsight.read(export.write(tmp_path / "a.sqlite")).step_ns == 10 * MS
    alone = nsight.read(trained(1).write(tmp_path / "b.sqlite"))
    assert (alone.period, alone.step_ns) == ("capture", 10 * MS)
    export = trained(5)
    export.ranges.clear()
    export.mark("iteration", 41 * MS - 1000, 51 * MS - 1000)
    assert nsight.read(export.write(tmp_path / "c.sqlite")).period == "step"


@pytest.mark.parametrize(("name", "end"), [("iteration", None), ("batch", MS // 2)])
def test_another_mark_does_not_make_a_step_of_a_small_part_of_the_work(tmp_path, name, end):
    export = trained(1)
    export.kernel("load", MS // 2, MS)
    export.mark(name, 0, MS // 2)
    export.ranges[-1] = (export.ranges[-1][0], end, *export.ranges[-1][2:])
    assert nsight.read(export.write(tmp_path / "a.sqlite")).period == "capture"


@pytest.mark.parametrize("end", [None, 10**12])
def test_a_step_that_the_capture_cut_off_is_no_step(tmp_path, end):
    export = Export()
    for step, length in enumerate([10, 10, 7]):
        at = (1 + 10 * step) * MS
        export.kernel("k", at, at + length * MS)
        export.mark("step", at - 1000, at + length * MS - 1000)
    export.ranges[-1] = (export.ranges[-1][0], end, *export.ranges[-1][2:])
    export.mark("later", 27 * MS, 28 * MS)
    with closing(sqlite3.connect(path := export.write(tmp_path / "a.sqlite"))) as db:
        db.execute(f"CREATE TABLE ANALYSIS_DETAILS AS SELECT {28 * MS} duration, {10**12} stopTime")
    profile = nsight.read(path)
    assert profile.steps["total_ns"].tolist() == [10 * MS] * 2
    assert profile.summary("ranges")["total_ns"].max() == 27 * MS + 1000


def test_without_marks_a_cycle_is_inferred_or_a_kernel_named(tmp_path):
    folder = Job(ranks=2, marks=False, jitter=0).write(tmp_path / "c")
    inferred, named = nsight.read(folder), nsight.read(folder, step="AllGather")
    assert (inferred.period, inferred.step_ns) == ("cycle", 11 * MS)
    assert (named.period, named.step_ns) == ("step", 11 * MS)
    assert "step-not-found" in codes(nsight.read(folder, step="nowhere"))
    pace = named.summary("kernel_pace", by_rank=True)
    assert (set(pace["count"]), set(pace["median_ns"])) == ({11}, {11 * MS})


spans = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12)), max_size=8)


@given(spans, spans, spans, st.lists(st.integers(-3, 60), min_size=2, max_size=5).map(sorted))
def test_the_five_way_split_is_what_counting_each_nanosecond_gives(compute, nccl, copies, edges):
    def events(*kinds):
        rows = [(at, at + length, name) for name, own in enumerate(kinds) for at, length in own]
        return Events(*(ints(row[column] for row in rows) for column in range(3)), ["k", NCCL])

    expected = np.zeros((len(edges) - 1, 5), int)
    for time in range(edges[0], edges[-1]):
        a, b, c = (any(s <= time < s + n for s, n in own) for own in (compute, nccl, copies))
        category = [a and not b, a and b, b, c, True].index(True)
        expected[np.searchsorted(edges, time, side="right") - 1, category] += 1
    trace = Trace(source="", kernels=events(compute, nccl), copies=events(copies))
    assert Activity(trace).split(ints(edges)).tolist() == expected.tolist()


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2**40))), min_size=1))
def test_statistics_pooled_over_ranks_are_those_of_all_the_values(ranks):
    pool = Pool()
    for who, rows in enumerate(ranks):
        pool.add(who, Tally(str, ints(n for n, _ in rows), ints(v for _, v in rows)))
    job = pool.of_job()
    assert job["count"].sum() == sum(map(len, ranks))
    for row in job.itertuples():
        values = [value for rows in ranks for name, value in rows if str(name) == row.name]
        assert (row.total_ns, row.min_ns, row.max_ns) == (sum(values), min(values), max(values))
        assert row.median_ns == statistics.median(values)
        deviation = statistics.stdev(values) if values[1:] else 0
        assert row.std_ns == pytest.approx(deviation, abs=1e-2)


def test_many_files_round_only_the_median_and_keep_the_pool_small(monkeypatch):
    monkeypatch.setattr(tally, "_MAX_DISTINCT", 2000)
    values, pool = np.random.default_rng(0).integers(10**6, 2 * 10**6, (40, 3000)), Pool()
    for who, own in enumerate(values):
        pool.compact()
        pool.add(who, Tally(str, np.zeros_like(own), own))
    (row,) = pool.of_job().itertuples()
    assert row.total_ns == values.sum()
    assert row.median_ns == pytest.approx(np.median(values), rel=5e-4)
    assert sum(len(counts.name) for counts in pool._counts) < 6000
