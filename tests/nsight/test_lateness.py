"""Who is accused, in simulated jobs whose late ranks are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nsight.simulated import MIB, MS, Export, Job
from rackbook import nsight
from rackbook.nsight.analysis import lateness, matching

LATE = {3: 3 * MS}
PAIRS, RAILS = [(0, 1), (2, 3), (4, 5)], [(0, 2, 4), (1, 3, 5)]
TWO_LEVELS = (("ncclAllGather", MIB, MS, PAIRS), ("ncclAllReduce", MIB, MS, RAILS))


def explain(folder, only=None, group_size=None, **job):
    profile = nsight.read(Job(**job).write(folder / "c", only), group_size=group_size)
    findings = nsight.Analysis(profile).findings()
    accused = [f.subjects for f in findings if f.code == "late-rank"]
    return profile, {f.code: f for f in findings}, accused


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"ids": False},
        {"skew": 900 * MS},
        {"jitter": 0, "skew": -7 * MS},
        {"marks": False},
        {"window": lambda rank: (rank % 3, 13 + rank % 2), "world": True, "steps": 16},
        {"window": lambda rank: (rank % 3, 15), "group_size": 6, "ids": False, "skew": 25 * MS},
    ],
)
def test_the_late_rank_and_its_node_are_named_and_waiting_is_split_from_transfer(tmp_path, job):
    profile, found, accused = explain(tmp_path, late=LATE, **job)
    assert accused == [[3, "node2"]]
    assert "clock" in found["late-rank"].text
    calls = profile.matched.launches.query("complete")
    assert set(zip(calls["operation"], calls["transfer_ns"], strict=True)) == {
        ("all_reduce", 2 * MS),
        ("all_gather", MS),
    }
    assert profile.late["cost_ns"].iloc[0] == pytest.approx(3 * MS, rel=0.2)


def test_causes_come_in_the_order_of_their_cost(tmp_path):
    for delay, order in ((1, -1), (6, 1)):
        _, found, _ = explain(tmp_path / str(delay), late={3: delay * MS})
        causes = [code for code in found if code in ("late-rank", "exposed-communication")]
        assert causes == ["late-rank", "exposed-communication"][::order]


def test_a_late_node_is_named_whole(tmp_path):
    _, found, accused = explain(tmp_path, late={4: 3 * MS, 5: 3 * MS})
    assert accused == [[4, 5, "node3"]]
    alone = explain(tmp_path / "one", late={4: 3 * MS})[1]
    assert "the node" in found["late-rank"].text
    assert "the node" not in alone["late-rank"].text


def test_a_communicator_that_was_split_off_does_not_get_its_parents_size(tmp_path):
    profile, _, accused = explain(tmp_path, late=LATE, calls=TWO_LEVELS, split=True)
    sizes = profile.messages().groupby("collective")["group_size"].unique().map(list)
    assert sizes.to_dict() == {"ncclAllGather": [2], "ncclAllReduce": [3]}
    assert accused == [[3, "node2"]]


def test_a_rank_that_only_passes_a_delay_on_is_not_accused(tmp_path):
    profile, found, accused = explain(tmp_path, late=LATE, calls=TWO_LEVELS)
    assert accused == [[3, "node2"]]
    assert list(profile.late.query("verdict == @lateness.HELD_UP")["rank"]) == [2]
    assert "delay-passed-on" in found
    assert "3.00 ms per step" in found["late-rank"].text  # once, although two groups wait


def test_waiting_in_kernels_that_have_no_calls_also_excuses_a_rank(tmp_path):
    for rank, export in enumerate(Job(late=LATE, calls=TWO_LEVELS)._run()):
        replayed = export.string("ncclAllGather")  # a CUDA graph's kernels come without calls
        export.ranges = [event for event in export.ranges if event[5] != replayed]
        export.write(tmp_path / f"c/{rank}.sqlite")
    late = nsight.read(tmp_path / "c").late
    assert list(late.query("verdict == @lateness.LATE")["rank"]) == [3]


def test_why_a_rank_is_late_is_told_from_its_own_pipeline_stage(tmp_path):
    calls = (("ncclAllReduce", MIB, MS, PAIRS), ("ncclBroadcast", 8, MS // 10, None))
    exports = Job(late={4: 5 * MS, 5: 8 * MS}, calls=calls)._run()
    gemm = exports[5].string("void gemm_0<float>(int)")
    exports[5].kernels = [
        (k[0], k[1] - 3 * MS * (k[5] == gemm), *k[2:]) for k in exports[5].kernels
    ]
    profile = nsight.read([own.write(tmp_path / f"{n}.sqlite") for n, own in enumerate(exports)])
    (late,) = (found for found in nsight.Analysis(profile).findings() if found.code == "late-rank")
    assert (late.subjects, "data loader" in late.text) == ([5, "node3"], True)
    assert "clock" not in late.text


def test_a_rank_that_is_late_for_two_reasons_is_given_both(tmp_path):
    exports = Job(late={3: 8 * MS})._run()
    gemm = exports[3].string("void gemm_0<float>(int)")
    exports[3].kernels = [
        (k[0], k[1] - 3 * MS * (k[5] == gemm), *k[2:]) for k in exports[3].kernels
    ]
    profile = nsight.read([own.write(tmp_path / f"{n}.sqlite") for n, own in enumerate(exports)])
    (late,) = (found for found in nsight.Analysis(profile).findings() if found.code == "late-rank")
    assert 0 < late.text.find("clock") < late.text.find("data loader")


def test_a_helper_process_with_a_kernel_or_two_is_no_rank(tmp_path):
    for rank, export in enumerate(Job(late=LATE, world=True, window=lambda _: (0, 99))._run()):
        export.thread = Export(pid=99).thread
        export.kernel("fill", 5 * MS, 6 * MS)
        export.write(tmp_path / f"c/{rank}.sqlite")
    profile = nsight.read(tmp_path / "c")
    assert (len(profile.ranks), profile.late["rank"].iloc[0]) == (6, 3)


def test_a_node_whose_own_links_are_slow_is_pointed_out(tmp_path):
    calls = (("ncclAllGather", MIB, [MS, 4 * MS, MS], PAIRS), TWO_LEVELS[1])
    _, found, accused = explain(tmp_path, calls=calls)
    assert (accused, found["held-up"].level) == ([], "warning")
    assert "2 and 3 on node2" in found["held-up"].text


def test_steps_that_one_rank_marks_are_not_averaged_with_the_others_cycles(tmp_path):
    twice = (("ncclAllReduce", MIB, MS, PAIRS), ("ncclAllReduce", MIB, MS, RAILS))
    profile, found, accused = explain(tmp_path, late=LATE, calls=twice, marks=[0], jitter=0)
    assert (profile.period, list(profile.stepped["rank"])) == ("step", [0])
    assert profile.step_kernels["count"].sum() == 4
    assert found["steps-on-some-ranks"].subjects == [0]
    assert accused == [[3, "node2"]]
    assert profile.late["cost_ns"].iloc[0] == pytest.approx(3 * MS, rel=0.2)


@pytest.mark.parametrize(
    ("job", "code"),
    [
        ({"late": {}}, "nobody-late"),
        ({"late": {}, "ranks": 2, "jitter": 4 * MS, "steps": 40}, "nobody-late"),
        ({"late": {3: MS // 20}, "jitter": 0}, "nobody-late"),  # always last, and harmless
        ({"steps": 2}, "nobody-late"),
        ({"only": [0, 3, 4]}, "members-missing"),
        ({"only": [0, 2, 4], "calls": TWO_LEVELS}, "members-missing"),  # 2 waits for the unseen 3
        ({"window": lambda _: (2, 11)}, "group-unknown"),
        ({"window": lambda _: (2, 11), "world": True, "only": [0, 1, 2, 3]}, "group-unknown"),
        ({"ids": False, "calls": TWO_LEVELS}, "group-unknown"),
        ({"ids": False, "calls": TWO_LEVELS, "split": True}, "group-unknown"),
        ({"calls": TWO_LEVELS, "split": True, "only": [0, 2, 3]}, "group-unknown"),
        ({"calls": (("ncclBroadcast", MIB, MS, None),)}, "time-split"),
    ],
)
def test_thin_evidence_accuses_nobody_and_says_why(tmp_path, job, code):
    _, found, accused = explain(tmp_path, **{"late": LATE} | job)
    assert (accused, code in found) == ([], True)


@pytest.mark.parametrize("ranks", [2, 8, 256])
def test_ranks_that_take_turns_at_being_last_are_rarely_taken_for_habitual(ranks):
    luck, alarms = np.random.default_rng(0), 0
    for _ in range(500):
        late = np.eye(ranks, dtype=bool)[luck.integers(ranks, size=60)]
        alarms += lateness._consistently_late(late, luck.random(60), ranks).any()
    assert alarms <= 8  # 1% would be 5


@given(st.integers(0, 20), st.integers(0, 20), st.integers(-200 * MS, 200 * MS), st.integers(0, 99))
def test_calls_are_paired_whatever_the_windows_and_the_clocks(skip_a, skip_b, skew, seed):
    luck = np.random.default_rng(seed)
    ends = np.cumsum(luck.uniform(4 * MS, 5 * MS, 80))

    def run(skip, clock):
        end = ends + clock + luck.uniform(0, 20_000, 80)
        columns = (np.arange(80) % 2, end - luck.uniform(MS, 3 * MS, 80), end, np.zeros(80, bool))
        return matching.CallSequence(*(column[skip:] for column in columns))

    theirs, ours, ahead = matching.pair(run(skip_a, 0), run(skip_b, skew))
    assert list(theirs + skip_a) == list(ours + skip_b) == list(range(max(skip_a, skip_b), 80))
    assert ahead == pytest.approx(skew, abs=20_000)
