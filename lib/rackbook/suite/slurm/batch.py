"""Turning a plan into Slurm batch jobs."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from rackbook.errors import Error
from rackbook.launch import site
from rackbook.launch.site import Site
from rackbook.record.folder import safe_name, write_text
from rackbook.suite.plan import BatchJob, Plan


def scripts(plan: Plan, settings: Site) -> dict[str, str]:
    """Add the plan's jobs, one for each number of nodes, and give each one's script by name.

    Points of one size share a job, so that they are measured on the same nodes.
    """
    plan.refuse_secrets()
    by_nodes: dict[int | None, list[str]] = {}
    for point in plan.points:
        nodes = point.parameters.get("nodes")
        by_nodes.setdefault(nodes if isinstance(nodes, int) else None, []).append(point.name)
    texts = {}
    for nodes, names in by_nodes.items():
        plan.jobs.append(job := BatchJob(f"job-{len(plan.jobs) + 1}.sbatch", names))
        texts[job.script] = _script(plan, job, settings, nodes)
    return texts


def _script(plan: Plan, job: BatchJob, settings: Site, nodes: int | None) -> str:
    notebooks = dict.fromkeys(Path(point.notebook).stem for point in plan.points_of(job))
    options = [
        f"--job-name=rackbook-{safe_name('+'.join(notebooks))[:40]}",
        f"--output={_literal(plan.run.jobs.resolve() / job.log)}",
        "--open-mode=append",  # or a requeued job loses its first log
        *settings.job_options(nodes),
    ]
    directives: list[str] = []
    for word in options:
        # sbatch splits as a shell does, but takes a backslash as an escape even inside quotes.
        quoted = shlex.quote(word).replace("\\", "\\\\")
        directives.append(
            f"#SBATCH {quoted}" if word[:1] == "-" else f"{directives.pop()} {quoted}"
        )
    config = site.find()
    variables = settings.env | ({site.VARIABLE: str(config.resolve())} if config else {})
    command = [sys.executable, "-P", "-m", "rackbook", "job", str(plan.run.path.resolve())]
    lines = [
        "#!/bin/bash" + (" --login" if settings.modules else ""),
        *directives,
        "",
        "set -e",
        *(f"module load {shlex.quote(module)}" for module in settings.modules),
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f"cd {shlex.quote(plan.cwd)}",
        "",
        "# Each notebook runs once, here, and starts its ranks with srun. Its parameters are in",
        f"# ../run.json. This job runs: {' '.join(job.points)}",
        f"exec {shlex.join([*command, job.script])}",
    ]
    return "\n".join(lines) + "\n"


def _literal(path: Path) -> str:
    """A path as Slurm's file name pattern, in which a backslash turns the % codes off."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def submit(plan: Plan, job: BatchJob, text: str | None = None) -> None:
    """Give a job to Slurm, writing its script first where it is new."""
    script = plan.run.jobs / job.script
    if text is not None:
        write_text(script, text)
    # Submitted from inside another job, it must not inherit that one's shape.
    env = {k: v for k, v in os.environ.items() if k == "SLURM_CONF" or not k.startswith("SLURM_")}
    job.id = None
    try:
        answer = subprocess.run(
            ["sbatch", "--parsable", script.resolve()],
            cwd=plan.cwd,
            env=env,
            capture_output=True,
            text=True,
            timeout=300,
        )
    except subprocess.TimeoutExpired:
        raise Error("sbatch did not answer. Check squeue before you submit again.") from None
    if answer.returncode or not answer.stdout.split():
        said = " ".join(answer.stderr.replace("sbatch: error: ", "").split())
        raise Error(f"Slurm refused the job: {said}. Check its options, in {script}")
    job.id = answer.stdout.split()[-1].partition(";")[0]
    plan.save()
