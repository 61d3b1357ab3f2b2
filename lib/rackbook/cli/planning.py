"""The options that `run` and `check` share, and the plan that they describe."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import click

from rackbook.cli.options import (
    PATH,
    expect_option,
    junit_option,
    out_option,
    verbose_flag,
    wait_flag,
)
from rackbook.errors import UsageError
from rackbook.launch import site
from rackbook.record.folder import RunFolder
from rackbook.suite import settings
from rackbook.suite.catalog import Notebook
from rackbook.suite.plan import Plan
from rackbook.suite.points import points
from rackbook.suite.settings import Setting

Command = TypeVar("Command", bound=Callable[..., None])

_ONLY_SLURM = {"partition", "account", "sbatch"}
_ONLY_KUBERNETES = {"image", "namespace", "context"}


class _Options:
    """Several of click's options as one decorator."""

    def __init__(self, *options: Any) -> None:
        self._options = options

    def __call__(self, command: Command) -> Command:
        for option in reversed(self._options):
            command = option(command)
        return command


parameter_options = _Options(
    click.option(
        "-p",
        "values",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _context, _option, values: list(settings.from_options(values)),
        help="Set a parameter. Write a list as 1,8,32.",
    ),
    click.option(
        "-f", "files", multiple=True, metavar="FILE", type=PATH, help="Read parameters from YAML."
    ),
    click.option(
        "--preset",
        default="quick",
        metavar="quick|full",
        help="Run size. Use full on a real cluster.",
    ),
)

result_options = _Options(
    expect_option,
    junit_option,
    out_option,
    click.option(
        "--dry-run", is_flag=True, help="Show what would run, the batch script or the manifests."
    ),
)

job_options = _Options(
    click.option("--slurm", is_flag=True, help="Submit a Slurm batch job."),
    click.option("--kubernetes", is_flag=True, help="Run the ranks in Kubernetes pods."),
    click.option("--nodes", metavar="N"),
    click.option("--gpus-per-node", metavar="G"),
    click.option("--partition", metavar="NAME"),
    click.option("--account", metavar="NAME"),
    click.option("--time", metavar="LIMIT", help="Time limit, such as 30, 90m or 1:30:00."),
    click.option("--nodelist", metavar="NODES"),
    click.option(
        "--sbatch",
        multiple=True,
        metavar="ARG",
        help="Extra option, such as --sbatch=--exclude=node3.",
    ),
    click.option(
        "--image", metavar="IMAGE", help="For the pods. It needs Python, torch and numpy."
    ),
    click.option("--namespace", metavar="NAME"),
    click.option("--context", metavar="NAME", help="A context of your kubeconfig."),
    wait_flag,
    verbose_flag,
)


def plan_of(
    notebooks: Sequence[Notebook],
    values: Sequence[Setting],
    files: Sequence[Path],
    preset: str,
    out: Path | None,
    slurm: bool,
    kubernetes: bool,
    wait: bool,
    sweeps: Sequence[str] = (),
    interleave: bool = False,
    **job: Any,
) -> Plan:
    """Check the options, and plan one point per notebook and swept value."""
    given = [setting for file in files for setting in settings.from_file(file)]
    given += [*values, *settings.from_options(sweeps, swept=True)]
    _refuse_stray_options(slurm, kubernetes, [name for name in job if job[name]] + ["wait"] * wait)
    job_site = site.read().overridden(**job)
    shared = ["nodes"] * (slurm or kubernetes) + ["launcher"] * kubernetes
    given += [Setting("launcher", "kubernetes")] * kubernetes
    planned = points(notebooks, given, preset, shared=shared, interleave=interleave)
    sizes = [point.parameters.get("nodes") for point in planned]
    if job["nodes"] and any(size not in (None, job_site.nodes) for size in sizes):
        raise UsageError("--nodes and the parameter `nodes` disagree. Give one of them.")
    return Plan(RunFolder.at(out), planned, interleave=interleave, site=asdict(job_site))


def _refuse_stray_options(slurm: bool, kubernetes: bool, given: list[str]) -> None:
    if slurm and kubernetes:
        raise UsageError("--slurm and --kubernetes exclude each other. Give one of them.")
    for name in given:
        option = f"--{name.replace('_', '-')}"
        if name in _ONLY_KUBERNETES and not kubernetes:
            raise UsageError(f"{option} is for pods. Add --kubernetes.")
        if name in _ONLY_SLURM and kubernetes:
            raise UsageError(f"{option} is for Slurm. Use [kubernetes] in rackbook.toml instead.")
        if not (slurm or kubernetes):
            other = "" if name in _ONLY_SLURM else " or --kubernetes"
            raise UsageError(f"{option} is for a cluster. Add --slurm{other}.")
