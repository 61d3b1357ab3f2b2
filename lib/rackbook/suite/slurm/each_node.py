"""Running a notebook on every node of a job at once, each node alone."""

import os
import signal
import sys
from dataclasses import replace
from itertools import chain

from rackbook.launch import processes, site
from rackbook.launch.slurm.launcher import Slurm, without_layout
from rackbook.notebook.progress import say
from rackbook.record.provenance import hostname
from rackbook.record.result import Result, load
from rackbook.suite.execute import begin, conclude
from rackbook.suite.interrupts import Interrupts
from rackbook.suite.plan import Plan
from rackbook.suite.points import Point


def on_node(point: Point, host: str) -> Point:
    parameters = point.parameters | ({"nodes": 1} if point.parameters.get("nodes") else {})
    swept = point.swept | {"node": host}
    return replace(point, name=f"{point.name}-node={host}", parameters=parameters, swept=swept)


def fan_out(plan: Plan, point: Point, interrupts: Interrupts) -> list[Result]:
    """Start a runner on each node, and close the result of any that does not come back."""
    nodes = Slurm(point.parameters.get("nodes"), site.read(), plan.run.path, say)
    runner = [sys.executable, "-P", "-m", "rackbook", "node", str(plan.run.path.resolve())]
    srun = nodes.srun(1, "--mpi=none", "--no-kill", "--kill-on-bad-exit=0", "--wait=0")
    step = processes.spawn([*srun, *runner, point.name], without_layout(nodes.env), gentle=True)
    # srun passes SIGUSR2 on to its tasks, where SIGTERM would make it kill them.
    interrupts.on_stop, interrupts.on_kill = (
        lambda: step.send_signal(signal.SIGUSR2),
        step.terminate,
    )
    try:
        for line in chain.from_iterable(processes.output(step)):
            say(line)
    finally:
        processes.stop([step])
    results = []
    for host in nodes.hosts:
        own = on_node(point, host)
        folder = plan.run.notebook(own.name)
        result = load(folder.path) if folder.result.exists() else begin(own, folder)
        if interrupts.cause and result.status in ("running", "interrupted"):
            result = conclude(folder, interrupts.status, interrupts.cause)
        elif result.status == "running":
            cause = f"{host} did not finish: its runner was killed, or the node failed."
            result = conclude(folder, "failed", cause)
        results.append(result)
    return results


def narrow_to_this_node() -> str:
    """Make this process see an allocation of one node, its own, and name that node."""
    del os.environ["SLURM_STEP_NUM_TASKS"]
    os.environ["SLURM_JOB_NODELIST"] = hostname()
    return hostname()
