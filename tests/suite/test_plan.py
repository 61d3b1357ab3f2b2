import pytest

from rackbook.record.findings import Finding
from rackbook.record.folder import RunFolder
from rackbook.record.result import Result
from rackbook.suite.plan import Plan
from rackbook.suite.points import Point


@pytest.mark.parametrize(
    ("statuses", "by_name", "problem", "exit_status"),
    [
        (["passed", "skipped"], False, False, 0),
        (["passed", "skipped"], True, False, 1),
        (["passed", "skipped"], False, True, 3),
        (["passed", "failed"], False, True, 1),
        (["passed", None], False, False, 1),
    ],
)
def test_the_exit_status(tmp_path, statuses, by_name, problem, exit_status):
    plan = Plan(RunFolder(tmp_path), [Point(name, "", {}, [], by_name=by_name) for name in "ab"])
    findings = [Finding("problem" if problem else "warning", "x", "")]
    for point, status in zip(plan.points, statuses, strict=True):
        if status:
            Result(plan.run.notebook(point.name), point.name, status, findings=findings).save()
    assert plan.exit_status() == exit_status
