"""Giving a final status to results whose runner has gone."""

from rackbook.record.result import Result, Status
from rackbook.suite.plan import BatchJob, Plan
from rackbook.suite.runner import is_open


def close(plan: Plan, job: BatchJob, status: Status, cause: str) -> None:
    """Write this status and a report for each point of an ended job that has no final status."""
    for point in plan.points_of(job):
        if not (results := plan.results(point)):
            from rackbook.suite.execute import begin

            results = [begin(point, plan.run.notebook(point.name))]
        for result in filter(is_open, results):
            # A node that goes down may signal its processes first, and that was no interrupt.
            overrule = (result.status, status) == ("interrupted", "failed")
            conclude_open(result, status, cause, overrule=overrule)


def conclude_open(result: Result, status: Status, cause: str, *, overrule: bool = False) -> None:
    """Finish a result whose runner died. Keep any status that the runner wrote."""
    from rackbook.suite.execute import conclude

    if result.status == "running" or overrule:
        conclude(result.folder, status, cause)
    else:
        conclude(result.folder, result.status, result.error)
