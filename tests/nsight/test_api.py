"""The public names: events, tables, the answer, the plots and `show`."""

import re

import matplotlib.pyplot as plt
import pytest
from matplotlib.figure import Figure

from nsight.simulated import EPOCH, MIB, MS, Export, Job
from rackbook import nsight
from rackbook.collectives import read_logs
from rackbook.errors import UsageError
from rackbook.nsight.readers import formats
from rackbook.report.display import Note, Table
from support import ROOT, nccl_log, saturating

RELEASED = (ROOT / "tests/released/7f6cbb9/nsight.ipynb").read_text()
PARTS = re.findall(r'show\(job, \\"(\w+)', RELEASED)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "a.log").write_text(nccl_log(saturating(200), ranks=4, nodes=2))
    return nsight.Analysis(
        nsight.read(Job(ranks=4, late={2: 3 * MS}).write(tmp_path / "now")),
        baseline=nsight.read_baseline(tmp_path / "a.log", read_logs),
        before=Job(ranks=4).write(tmp_path / "then"),
    )


def test_events_have_a_row_per_kernel_and_read_only_the_files_of_the_chosen_ranks(
    tmp_path, monkeypatch
):
    profile = nsight.read(Job(ranks=3, steps=2, jitter=0).write(tmp_path / "c"))
    assert profile.events()["rank"].tolist() == [0] * 8 + [1] * 8 + [2] * 8
    opened, traces = [], formats.traces
    monkeypatch.setattr(formats, "traces", lambda path: opened.append(path) or traces(path))
    events = profile.events(2)
    assert list(map(str, opened)) == [profile.ranks["source"][2]]
    assert events[:2].drop(columns="name").to_numpy().tolist() == [
        [2, 7, EPOCH + MS, 4 * MS, 0, False, "gemm_0"],
        [2, 20, EPOCH + 5 * MS, 2 * MS, 0, True, "ncclDevKernel_AllReduce_RING_LL"],
    ]
    assert events["step"].tolist() == [0] * 4 + [1] * 4
    assert events["name"][0] == "void gemm_0<float>(int)"
    with pytest.raises(UsageError, match="rank 7"):
        profile.events([1, 7])
    opened[0].unlink()
    with pytest.raises(UsageError, match=opened[0].name):
        profile.events()


def test_the_saved_ranges_are_grouped_without_pytorchs_serial_numbers(tmp_path):
    export = Export()
    for serial, length in enumerate([1, 2, 9]):
        export.mark(f"aten::to, op_id = {serial}", 10 * serial * MS, (10 * serial + length) * MS)
    profile = nsight.read(export.write(tmp_path / "a.sqlite"))
    tables = dict(nsight.Analysis(profile).tables())
    for name in ("ranges", "ranges_by_rank"):
        rows = tables[name][["name", "count", "total_ns", "median_ns"]].to_numpy().tolist()
        assert rows == [["aten::to", 3, 12 * MS, 2 * MS]]
    assert len(profile.summary("ranges")) == 3  # as nsys lists them


def test_every_table_is_available_in_milliseconds(job):
    for name, saved in job.tables():
        table = job.table(name)
        assert table.shape == saved.shape and table.columns.is_unique
        assert all(name.endswith("start_ns") for name in table.filter(regex="_(ns|us)$"))
    row = job.table("baseline").iloc[0]
    assert (row["bytes"], row["transfer_ms"], row["step_transfer_ms"]) == (64 * MIB, 2, 2)
    assert row["busbw_gb_s"] == pytest.approx(64 * MIB / (2 * MS) * 1.5)
    cost = job.table("cost").iloc[0]
    assert cost["baseline_transfer_ms"] + cost["exposed_excess_ms"] == pytest.approx(2)
    ranks = job.table("time_per_rank")
    assert ranks["is_late"].tolist() == [False, False, True, False]
    assert ranks["transfer_ms"].tolist() == [36] * 4
    assert (ranks["transfer_ms"] + ranks["waiting_ms"]).tolist() == pytest.approx(
        ranks["exposed_communication_ms"].tolist()
    )
    with pytest.raises(UsageError, match="'kernels'"):
        job.table("kernel")


def test_what_read_returns_can_be_explained_and_plotted_and_a_table_is_refused(job):
    profile = job.profile
    assert "late-rank" in [finding.code for finding in nsight.explain(profile)]
    for plot in (nsight.plot_timeline, nsight.plot_utilisation):
        figure, ax = plt.subplots()
        assert plot(profile, ax=ax) is figure and ax.has_data()
        plt.close(figure)
    for function in (nsight.explain, nsight.answer, nsight.plot_timeline, nsight.plot_utilisation):
        with pytest.raises(UsageError, match=r"nsight\.read"):
            function(profile.kernel_summary())


@pytest.mark.slow
def test_the_answer_leads_with_the_problem_and_clears_the_ranks_only_with_evidence(tmp_path):
    def answer(name, only=None, **job):
        return nsight.answer(nsight.read(Job(jitter=0, **job).write(tmp_path / name, only)))

    assert re.match(r"Rank 3 on node2 .* 3\.00 ms .* 14\.0 ms", answer("late", late={3: 3 * MS}))
    cleared = answer("even").rpartition("; ")[2]
    assert cleared.startswith("no rank")
    assert cleared not in answer("partial", only=[0, 1], late={3: 3 * MS})
    pairs = (("ncclAllReduce", MIB, MS, [(0, 1), (2, 3), (4, 5)]),)
    assert "only 2 ranks" in answer("one-group", only=[0, 1], calls=pairs, world=True)
    assert cleared not in answer("short", steps=2, late={3: 3 * MS})
    (tmp_path / "even/cut.sqlite").write_bytes(b"SQLite format 3\0")
    with pytest.warns(UserWarning):
        assert nsight.answer(nsight.read(tmp_path / "even")).startswith("1 file")


def test_the_answer_gives_the_lost_time_and_mentions_a_costly_rank_that_is_not_late(tmp_path):
    profile = nsight.read(Job(jitter=0).write(tmp_path / "even"))
    late = nsight.read(Job(jitter=0, late={3: 3 * MS}).write(tmp_path / "late"))
    assert re.search(r"\(\d+% exposed", nsight.answer(late))
    assert "rank 2" not in nsight.answer(profile)
    profile.late.loc[profile.late["rank"] == 2, "cost_ns"] = profile.step_ns / 5
    assert "rank 2" in nsight.answer(profile)


@pytest.mark.slow
def test_show_gives_every_released_part_with_or_without_data(job, tmp_path):
    export = Export()
    export.mark("step", MS, 2 * MS)
    empty = nsight.read(export.write(tmp_path / "host.sqlite"))
    assert len(PARTS) == 23
    for part in PARTS:
        assert isinstance(nsight.show(empty, part), Note | Table)
    shown = {part: nsight.show(job, part) for part in PARTS}
    assert [part for part in PARTS if isinstance(shown[part], Note)] == ["gpu_metrics"]
    assert sum(isinstance(part, Figure) for part in shown.values()) == 9
    assert not plt.get_fignums()


def test_the_tables_of_show_are_numeric_and_so_sort_correctly(job):
    kernels = nsight.show(job, "kernels")
    assert kernels.frame.sort_values("total", ascending=False).equals(kernels.frame)
    assert kernels.formatted()["min"].iloc[-1] == "1.00 ms"
    for part in ("kernels", "kernel_pace", "cuda_api", "ranges", "nccl", "lateness", "baseline"):
        text = nsight.show(job, part).frame.select_dtypes(exclude=["number", "bool"])
        assert set(text) <= {"name", "collective", "host", "communicator", "verdict", "baseline"}
