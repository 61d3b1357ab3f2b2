from rackbook.record.shared_findings import unstable


def test_only_cases_whose_launches_differ_by_over_a_tenth_are_unstable():
    (found,) = unstable({"steady": 0.1, "noisy": 0.11, "wild": 0.4}, "Time", "Try again.")
    assert (found.level, found.code, found.subjects) == ("warning", "unstable", ["noisy", "wild"])
    assert "40%" in found.text
    assert not list(unstable({"steady": 0.1, "one launch": float("nan")}, "Time", "Try again."))
