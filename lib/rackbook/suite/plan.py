"""`run.json`: what a run is to do, so that a batch job or a later command can take it up."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

from rackbook.errors import UsageError
from rackbook.record.findings import Finding
from rackbook.record.folder import Folder, RunFolder, damaged, write_text
from rackbook.record.json_values import plain
from rackbook.record.result import FORMAT, Result, load_all, read_record
from rackbook.record.secrets import HIDDEN, Secrets
from rackbook.suite import expectations
from rackbook.suite.points import Point

PAGE = "check"  # the notebook that gives the verdict of `rackbook check`


@dataclass
class BatchJob:
    script: str  # its name in the run's slurm/ folder
    points: list[str]
    id: str | None = None  # once Slurm has taken it
    cluster: str | None = None  # that took it, at a site with several

    @property
    def log(self) -> str:
        return self.script.replace(".sbatch", ".log")


@dataclass
class Plan:
    run: RunFolder
    points: list[Point]
    each_node: bool = False
    jobs: list[BatchJob] = field(default_factory=list)
    cwd: str = field(default_factory=os.getcwd)  # what relative paths in parameters start from
    interleave: bool = False
    expect: list[str] = field(default_factory=list)  # rules
    site: dict[str, Any] = field(default_factory=dict)  # the settings, for a rerun
    sources: dict[Path, str] = field(default_factory=dict)  # notebooks to write along with it
    is_check: bool = False  # its points are the stages of `rackbook check`
    lock: Any = None  # on the run folder, while this process is its only writer

    def save(self) -> None:
        record = {
            "format": FORMAT,
            "cwd": self.cwd,
            "each_node": self.each_node,
            "interleave": self.interleave,
            "is_check": self.is_check,
            "expect": self.expect,
            "site": Secrets({}).hide(plain(self.site)),
            "points": [Secrets(point.parameters).hide(asdict(point)) for point in self.points],
            "jobs": [asdict(job) for job in self.jobs],
        }
        for path, text in self.sources.items():
            write_text(path, text)
        write_text(self.run.plan, json.dumps(record, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Plan":
        run = RunFolder(path.resolve().parent if Folder(path).result.exists() else path)
        if not run.plan.is_file():
            if not run.notebooks():
                raise UsageError(
                    f"{path} is not a run folder. Name one of the folders under outputs/."
                )
            # JupyterLab and plain papermill leave results, but nothing to run them again from.
            return cls(run, [Point(folder.path.name, "", {}, []) for folder in run.notebooks()])
        record = read_record(run.plan)
        try:
            points = [Point(**point) for point in record["points"]]
            jobs = [BatchJob(**job) for job in record["jobs"]]
            optional = record.keys() & {"interleave", "expect", "site", "is_check"}
            options = {key: record[key] for key in optional}
            return cls(run, points, record["each_node"], jobs, record["cwd"], **options)
        except (KeyError, TypeError) as error:
            raise damaged(run.plan, error) from None

    def refuse_secrets(self) -> None:
        """Secrets are not saved, and a saved plan must not run with a placeholder instead."""
        for point in self.points:
            for name, value in Secrets(point.parameters).hide(point.parameters).items():
                if name in point.given and HIDDEN in str(value):
                    raise UsageError(
                        f"{name} has a secret, which is never saved, so a later process cannot "
                        "use it. Export it as a variable, and read that in the notebook. In "
                        "rackbook's own notebooks, write ${NAME} instead of the secret."
                    )

    def results(self, *points: Point) -> list[Result]:
        """The results of those points that have started, with those of their nodes and repeats."""
        return load_all(folder for point in points for folder in self._folders(point))

    def all_results(self) -> list[Result]:
        """Every result in the run folder, including any that an earlier command left there."""
        return load_all(self.run.notebooks())

    def _folders(self, point: Point) -> list[Folder]:
        own = self.run.notebook(point.name)
        nodes = self.run.notebooks(f"{point.name}-node=*") if self.each_node else []
        confirmations = self.run.notebooks(f"{point.name}-confirmation-*") if point.swept else []
        repeats = self.run.notebooks(f"{point.name}-*") if self.is_check else []
        return [own, *nodes, *confirmations, *repeats]

    @property
    def on_kubernetes(self) -> bool:
        return any(point.parameters.get("launcher") == "kubernetes" for point in self.points)

    def points_of(self, job: BatchJob) -> list[Point]:
        return [point for point in self.points if point.name in job.points]

    def is_running(self) -> bool:
        return any(result.status == "running" for result in self.all_results())

    def start_over(self, points: Iterable[Point]) -> None:
        """Move these points' earlier attempts aside, so they cannot be mistaken for new ones."""
        earlier = self.results(*points)
        if earlier:  # on a full disk, they are better than a new attempt that cannot be written
            self.run.check_space()
        for result in earlier:
            result.folder.move_aside()

    def has_ended(self, point: Point) -> bool:
        statuses = {result.status for result in self.results(point)}
        return bool(statuses) and "running" not in statuses

    def has_passed(self, point: Point) -> bool:
        return {result.status for result in self.results(point)} == {"passed"}

    def unfinished(self, points: Iterable[Point]) -> list[Point]:
        """These points, and those that take turns with one of them or use its results."""
        chosen = list(points)
        if self.is_check:
            return list(dropwhile(lambda point: point not in chosen, self.points))
        notebooks = {point.notebook for point in chosen if self.interleave}
        return [point for point in self.points if point in chosen or point.notebook in notebooks]

    def judge(self, result: Result) -> Result:
        if self.is_check and result.notebook == PAGE:  # it starts with the outcomes of the rules
            return result
        only_notebook = len({point.notebook for point in self.points}) == 1
        return expectations.judge(result, self.expect, only_notebook=only_notebook)

    def write_index(self) -> list[Finding]:
        from rackbook.suite.index import write_index

        if foreign := self.run.foreign_pages():
            raise UsageError(
                f"{foreign[0]} was not written by rackbook. Give the run a folder of its own."
            )
        jobs = {name: job.id for job in self.jobs for name in job.points}
        waiting = {
            point.name: f"Submitted as Slurm job {job}." if (job := jobs.get(point.name)) else ""
            for point in self.points
            if not self.results(point)
        }
        order = [point.name for point in self.points]
        rules = [] if self.is_check else self.expect  # a check's page reports on its rules
        if self.is_check:  # the verdict, and then each stage with its repeats
            *stages, page = self.points
            order = [result.folder.path.name for result in self.results(page, *stages)]
        return write_index(self.run, order, waiting, partial(expectations.across, rules=rules))

    def exit_status(self, across: Sequence[Finding] = ()) -> int:
        """0: passed. 1: a notebook did not finish. 2: a rule matched nothing. 3: a problem."""
        if self.is_check:
            return self._verdict()
        findings = list(across)
        for point in self.points:
            results = self.results(point)
            fine = {"passed"} if point.by_name else {"passed", "skipped"}
            if not results or any(result.status not in fine for result in results):
                return 1
            findings += [finding for result in results for finding in result.findings]
        if expectations.has_invalid_rule(findings):
            return 2
        return 3 if any(finding.level == "problem" for finding in findings) else 0

    def _verdict(self) -> int:
        """0: pass. 1: the page was not written. 3: fail. 4: inconclusive."""
        if not self.has_passed(self.points[-1]):
            return 1
        (page,) = self.results(self.points[-1])
        if page.has_problem:
            return 3
        return 4 if page.outcome == "inconclusive" else 0
