import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook import stats
from rackbook.stats.comparison import Comparison, compare_many
from rackbook.stats.variation import stragglers


def nodes(seed, count, noise):
    draw = random.Random(seed)
    return {f"n{i}": [draw.gauss(100, noise) for _ in range(3)] for i in range(count)}


def test_a_slow_subject_is_named_and_no_other():
    launches = nodes(0, 16, noise=1) | {"slow": [79, 80, 81], "fast": [130, 131, 129]}
    assert list(stragglers(launches, "higher")) == ["slow"]
    assert list(stragglers(launches, "lower")) == ["fast"]


def test_noise_alone_names_nobody():
    trials = [
        nodes(seed, count, noise) for seed in range(50) for count in (3, 64) for noise in (3, 15)
    ]
    assert sum(bool(stragglers(trial, "higher")) for trial in trials) <= 2


def test_one_bad_launch_too_few_launches_or_two_subjects_are_no_evidence():
    peers = nodes(0, 8, noise=1)
    assert not stragglers(peers | {"once": [50, 50, 100], "brief": [50, 50]}, "higher")
    assert not stragglers({"a": [100] * 3, "b": [10] * 3}, "higher")


def launches(draw, level, noise, count=5):
    return [level * draw.lognormvariate(0, noise) for _ in range(count)]


@pytest.mark.parametrize(
    ("after", "better", "verdict"),
    [
        ([120, 121, 119], "lower", "worse"),
        ([120, 121, 119], "higher", "better"),
        ([80, 81, 79], "higher", "worse"),
        ([101, 102, 101], "lower", "same"),
        ([60, 100, 170], "lower", "inconclusive"),
        ([104, 105, 104], "lower", "inconclusive"),
    ],
)
def test_a_verdict_follows_the_direction_the_tolerance_and_the_noise(after, better, verdict):
    assert stats.compare([100, 101, 99], after, better).verdict == verdict


def test_the_interval_is_welchs():
    before, after = [10, 11, 12, 10.5], [13, 17, 15, 14, 19]
    assert stats.compare(before, after).interval == pytest.approx(
        [1.17764, 1.72287], rel=1e-4
    )  # scipy's


@pytest.mark.parametrize("count", [1, 2])
def test_too_few_launches_give_a_ratio_and_say_how_many_are_needed(count):
    found = stats.compare([10] * count, [20] * count)
    assert (found.verdict, found.launches_needed) == ("inconclusive", 5)
    assert found.ratio == pytest.approx(2)


def test_a_tenfold_change_needs_no_repeats_but_rounding_is_no_change():
    assert stats.compare([122.57], [5.43], "higher").verdict == "worse"
    assert stats.compare([122.57], [0], "higher").verdict == "worse"
    assert stats.compare([122.57], [5.43, 30], "higher").verdict == "inconclusive"
    assert stats.compare([0], [0.525]).verdict == "inconclusive"
    assert stats.compare([0.01] * 5, [0] * 5, "higher").verdict == "inconclusive"


def test_counts_that_are_zero_are_compared_too():
    assert stats.compare([0, 0, 0], [0, 0, 0]) == Comparison("same", 1, (1, 1))
    assert stats.compare([0, 0, 0], [9, 10, 11]).verdict == "worse"
    assert stats.compare([0, 0, 0], [0, 0, 1]).verdict == "inconclusive"
    assert stats.compare([], [1, 2, 3]).verdict == "inconclusive"


values = st.lists(st.floats(1e-6, 1e9), min_size=1, max_size=8)


@given(values, values)
def test_swapping_the_sides_inverts_the_answer(before, after):
    there, back = stats.compare(before, after), stats.compare(after, before)
    assert there.ratio * back.ratio == pytest.approx(1)
    assert there.interval[0] <= there.ratio <= there.interval[1]
    assert back.verdict == {"better": "worse", "worse": "better"}.get(there.verdict, there.verdict)


def test_one_slow_case_among_400_is_found_and_noisy_ones_raise_no_alarm():
    found = false = 0
    for seed in range(20):
        draw = random.Random(seed)
        noises = [0.03] * 390 + [0.3] * 10
        cases = [(launches(draw, 1, noise), launches(draw, 1, noise), "lower") for noise in noises]
        cases[0] = (launches(draw, 1, 0.03), launches(draw, 1.2, 0.03), "lower")
        slow, *rest = (comparison.verdict for comparison in compare_many(cases))
        found += slow == "worse"
        false += bool({"better", "worse"} & set(rest))
        assert set(rest[-10:]) == {"inconclusive"}
    assert found >= 18
    assert false <= 1


def test_the_launches_said_to_be_needed_are_mostly_enough():
    draw, settled = random.Random(0), []
    while len(settled) < 100:
        first = stats.compare(launches(draw, 1, 0.1), launches(draw, 1, 0.1))
        if abs(first.ratio - 1) < 0.04 and (count := first.launches_needed):
            again = stats.compare(launches(draw, 1, 0.1, count), launches(draw, 1, 0.1, count))
            settled.append(again.verdict == "same")
    assert sum(settled) >= 40
