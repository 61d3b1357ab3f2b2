import random

from rackbook import stats


def nodes(seed, count, noise):
    draw = random.Random(seed)
    return {f"n{i}": [draw.gauss(100, noise) for _ in range(3)] for i in range(count)}


def test_a_slow_subject_is_named_and_no_other():
    launches = nodes(0, 16, noise=1) | {"slow": [79, 80, 81], "fast": [130, 131, 129]}
    assert list(stats.stragglers(launches, "higher")) == ["slow"]
    assert list(stats.stragglers(launches, "lower")) == ["fast"]


def test_noise_alone_names_nobody():
    trials = [
        nodes(seed, count, noise) for seed in range(50) for count in (3, 64) for noise in (3, 15)
    ]
    assert sum(bool(stats.stragglers(trial, "higher")) for trial in trials) <= 2


def test_one_bad_launch_too_few_launches_or_two_subjects_are_no_evidence():
    peers = nodes(0, 8, noise=1)
    assert not stats.stragglers(peers | {"once": [50, 50, 100], "brief": [50, 50]}, "higher")
    assert not stats.stragglers({"a": [100] * 3, "b": [10] * 3}, "higher")
