"""Turning a plan into Slurm batch jobs."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from rackbook.errors import Error, UsageError
from rackbook.inputs import files
from rackbook.launch import site
from rackbook.launch.site import Site
from rackbook.record.folder import safe_name, write_text
from rackbook.suite.plan import BatchJob, Plan

# These choose the cluster and log in to it. Any other SLURM_ variable describes an outer job.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# These would run several copies of the job, make sbatch block, or divide the log.
_UNWANTED = ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_ERROR")
_SEPARATOR = "hetjob"  # between the components of a heterogeneous job; `:` on a command line


def scripts(plan: Plan, settings: Site) -> dict[str, str]:
    """Add the plan's jobs, one for each number of nodes, and give each one's script by name.

    Points of one size share a job, so that they are measured on the same nodes.
    """
    plan.refuse_secrets()
    if any(re.match(r"--array\b|-a", word) for word in settings.sbatch):
        raise UsageError(
            "the tasks of a job array would all write the same run folder. Use --sweep, or call "
            "`rackbook run` from an array script of your own, with one --out per task."
        )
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
        *(["--no-kill"] if plan.is_check else []),  # a check goes on without a node that dies
        *settings.job_options(nodes),
    ]
    directives: list[str] = []
    for word in options:
        # sbatch splits as a shell does, but takes a backslash as an escape even inside quotes.
        quoted = shlex.quote(word).replace("\\", "\\\\")
        if word in (":", _SEPARATOR):
            directives.append(f"#SBATCH {_SEPARATOR}")
        elif word.startswith("-"):
            directives.append(f"#SBATCH {quoted}")
        else:
            directives[-1] += f" {quoted}"
    if inherited := [name for name in _environment(options) if name.startswith("SBATCH_")]:
        directives.append(
            f"# The options above override these variables: {' '.join(sorted(inherited))}"
        )
    config = site.find()
    variables = settings.env | ({site.VARIABLE: str(config.resolve())} if config else {})
    command = [sys.executable, "-P", "-m", "rackbook", "job", str(plan.run.path.resolve())]
    lines = [
        "#!/bin/bash" + (" --login" if settings.modules else ""),
        *directives,
        "",
        "set -e",
        'ulimit -Sn "$(ulimit -Hn)" || true  # srun and rank 0 need a socket per rank',
        "unset SLURM_CLUSTERS  # from here on, only the cluster that runs this job matters",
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


def _options_in(script: Path) -> list[str]:
    """The options of a script's #SBATCH lines, as a command line has them."""
    directives = re.findall(r"^#SBATCH (.*)", files.read_text(script, files.MAX_TYPED), re.M)
    lines = (shlex.split(line.replace("\\\\", "\\"), comments=True) for line in directives)
    return [word for words in lines for word in ([":"] if words == [_SEPARATOR] else words)]


def _environment(options: list[str]) -> dict[str, str]:
    """This process's variables, without those that would change what the job's options say."""
    names_gpus = any(re.match(r"--gpus|-G|--gres=.*gpu", option) for option in options)
    return {
        name: value
        for name, value in os.environ.items()
        if (name in _CONNECTION or not name.startswith("SLURM_"))
        and name not in _UNWANTED
        # Slurm refuses a job that asks for GPUs in two ways.
        and not (names_gpus and re.match(r"SBATCH_(GPUS|GRES=.*gpu)", f"{name}={value}"))
    }


def submit(plan: Plan, job: BatchJob, text: str | None = None) -> None:
    """Give a job to Slurm, writing its script first where it is new."""
    script = plan.run.jobs / job.script
    if text is not None:
        write_text(script, text)
    options = _options_in(script)
    job.id = None
    try:
        answer = subprocess.run(
            # An SBATCH_ variable overrides the script's options, but not the command line.
            ["sbatch", "--parsable", *options, script.resolve()],
            cwd=plan.cwd,
            env=_environment(options),
            capture_output=True,
            text=True,
            timeout=300,
        )
    except subprocess.TimeoutExpired:
        raise Error("sbatch did not answer. Check squeue before you submit again.") from None
    if answer.returncode or not answer.stdout.split():
        said = " ".join(answer.stderr.replace("sbatch: error: ", "").split())
        raise Error(f"Slurm refused the job: {said}. Check its options, in {script}")
    job.id, _, cluster = answer.stdout.split()[-1].partition(";")
    job.cluster = cluster or None
    plan.save()
