"""Running the points of a plan on this machine, one after another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path

import psutil

from rackbook.errors import Error, UsageError
from rackbook.launch.slurm import queue
from rackbook.notebook.progress import say
from rackbook.prose import listing
from rackbook.record.folder import explained
from rackbook.record.provenance import hostname
from rackbook.record.result import Result, load
from rackbook.suite import stages
from rackbook.suite.interrupts import Interrupts
from rackbook.suite.plan import PAGE, Plan
from rackbook.suite.points import Point


def claim(plan: Plan) -> None:
    """Create the run folder, unless that would overwrite files that rackbook did not write."""
    run = plan.run
    with explained(run.path):
        folders = [run.notebook(point.name) for point in plan.points]
        foreign = [f.path for f in folders if any(f.path.glob("*")) and not f.result.exists()]
        if foreign := foreign + run.foreign_pages():
            raise UsageError(f"{foreign[0]} was not written by rackbook. Choose another --out.")
    plan.start_over(plan.points)
    names = {Path(point.notebook).stem for point in plan.points}
    for folder in run.notebooks():  # the points of an earlier sweep would be drawn with this one's
        if load(folder.path).notebook in names:
            folder.move_aside()
    plan.save()


def is_open(result: Result) -> bool:
    """Whether it has yet to be concluded. A status is written earlier, in case SIGKILL follows."""
    return result.status == "running" or result.folder.reserve.exists()


def is_running_here(result: Result) -> bool:
    """Whether the process that writes a result is on this machine, and alive."""
    pid = result.environment.get("pid")
    if is_open(result) and result.environment.get("host") == hostname():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            # A process that began after the result did has merely been given the same number.
            began = datetime.fromisoformat(result.started).timestamp() + 2
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < began
    return False


def run_points(plan: Plan, points: Sequence[Point], show: Callable[[Result], None]) -> None:
    """Run each point. A failure does not stop the next one; an interrupt does."""
    if not points:
        return
    with Interrupts() as interrupts, queue.time_limit_signal():
        from rackbook.suite.execute import execute
        from rackbook.suite.slurm.each_node import fan_out

        if plan.on_kubernetes:
            from rackbook.suite import kubernetes

            kubernetes.prepare(plan)
        # One node of --each-node leaves the index to the runner that started them all.
        index = (lambda: None) if "node" in points[0].swept else plan.write_index
        groups = [[point] for point in points]
        if plan.interleave:
            groups = [list(own) for _, own in groupby(points, lambda point: point.notebook)]
        for number, (point, *alternatives) in enumerate(groups, 1):
            place = f" ({number} of {len(groups)})" if groups[1:] else ""
            try:
                results: Iterable[Result]
                if alternatives:
                    from rackbook.suite.interleave import take_turns

                    results = list(take_turns(plan.run, [point, *alternatives], interrupts, index))
                elif plan.each_node:
                    say(f"Running {point.name} on each node{place}")
                    results = fan_out(plan, point, interrupts)
                elif plan.is_check:
                    results = _run_stage(plan, point, interrupts, place)
                else:
                    say(f"Running {point.name}{place}")
                    results = [execute(point, plan.run.notebook(point.name), interrupts, index)]
                for result in results:
                    show(plan.judge(result))
                if number < len(groups) and not point.swept:
                    plan.write_index()
            except Error as error:  # not even its status could be written
                say(f"rackbook: {error}")
            if interrupts.cause:
                break
        if any(point.swept for point in points) and "node" not in points[0].swept:
            from rackbook.suite.confirmation import confirm_winners

            confirm_winners(plan, points, interrupts, show)


def _run_stage(plan: Plan, stage: Point, interrupts: Interrupts, place: str) -> Iterator[Result]:
    """Run a stage of a check, and repeat it without the nodes that it or earlier stages blame."""
    from rackbook.suite.execute import execute

    while not interrupts.cause and (point := stages.next_point(plan, stage)):
        excluded = listing(point.parameters.get("exclude_nodes", []))
        say(f"Running {point.name}{excluded and f' without {excluded}'}{place}")
        rules = stages.rule_findings(plan) if point.name == PAGE else []
        yield execute(point, plan.run.notebook(point.name), interrupts, plan.write_index, rules)
