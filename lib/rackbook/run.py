"""The calls that a notebook makes: start a run, launch a worker, save a table, add a finding."""

import atexit
import dataclasses
import inspect
import os
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import pandas as pd

from rackbook.errors import Error, UsageError
from rackbook.inputs import spec
from rackbook.launch import samples
from rackbook.launch.cluster import Cluster
from rackbook.launch.job import Job
from rackbook.launch.launcher import refuse_several_copies
from rackbook.launch.rank.protocol import Task
from rackbook.launch.watch import RankError
from rackbook.notebook import saved
from rackbook.notebook.hooks import CellHooks
from rackbook.notebook.progress import Progress, say
from rackbook.notebook.scope import Scope
from rackbook.notebook.signals import stop_on_sigterm
from rackbook.notebook.status import RunStatus
from rackbook.record import provenance, tables
from rackbook.record.findings import Finding
from rackbook.record.folder import FOLDER_VARIABLE, RunFolder, safe_name
from rackbook.record.json_values import plain
from rackbook.record.result import Result, load
from rackbook.record.secrets import Secrets
from rackbook.report.display import Findings, ReportLink
from rackbook.report.environment import hardware

T = TypeVar("T")

# Removed from the environment, so that a notebook started from this one gets its own folder.
_RUNNER_FOLDER = os.environ.pop(FOLDER_VARIABLE, None)
_current: "Run | None" = None


def start(name: str, *specs: Any, **parameters: Any) -> "Run":
    """Begin a run of the notebook `name`, and return it.

    specs: dataclasses that say what to measure, such as a `Sweep`. Their fields are recorded as
        the run's parameters. If there are none, the variables of the parameters cell are recorded.
    parameters: further values to record. These say where and how often workers run: `launcher`,
        `device`, `nodes`, `ranks_per_node`, `env`, `python`, `launches`, `seed` and `timeout`.

    The results go into a new folder under `outputs/`, or into the one that `rackbook run` made.
    """
    global _current
    if _current:
        _current._close()
    refuse_several_copies()
    if not all(map(dataclasses.is_dataclass, specs)):
        raise UsageError("`start` takes a name, then specs, then parameters as name=value.")
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if _RUNNER_FOLDER:
        result = load(_RUNNER_FOLDER)
    else:
        run_folder = RunFolder(RunFolder.new().path.absolute())  # a cell may change directory
        result = Result(run_folder.notebook(safe_name(name)), name)
    scope = Scope(shell, result.parameters if _RUNNER_FOLDER else None)
    fields = {field: getattr(one, field) for one in specs for field in spec.kinds(type(one))}
    result.parameters = scope.explicit(fields | parameters) if specs else scope.inferred(parameters)
    _current = Run(result, shell, scope, set(fields))
    return _current


class Run:
    """One run of a notebook. Tables and findings are written to disk as soon as they are added.

    `job`, `measuring`, `cluster` and `raise_if_failed` are for a benchmark that does more than
    launch a worker, such as one that runs another program or is the client of a server.
    """

    def __init__(self, result: Result, shell: Any, scope: Scope, fields: set[str]) -> None:
        self._result, self._shell, self._scope = result, shell, scope
        self._fields = fields  # of the run's specs
        self._status = RunStatus(result, has_runner=bool(_RUNNER_FOLDER))
        self._cluster: Cluster | None = None
        self.job = self._build(Job)
        if not self._status.has_runner:
            result.folder.create()
            result.environment |= provenance.driver()
        self._status.save()
        self._hooks = CellHooks(shell, self._status)
        atexit.register(self._close)
        if shell and not self._status.has_runner:
            saved.announce(shell, result.folder)
        if shell and not self._hooks.is_attended:
            stop_on_sigterm(shell, self._status)

    @property
    def folder(self) -> Path:
        """The folder that holds this run's `result.json`, tables and logs."""
        return self._result.folder.path

    @property
    def environment(self) -> dict[str, Any]:
        """Software versions and tuning variables. After a launch, also the nodes and ranks."""
        return self._result.environment

    @property
    def hardware(self) -> str:
        """A label for plots: the GPU model, "CPU, not GPU", or empty if nothing was launched."""
        return hardware(self.environment)

    @property
    def _secrets(self) -> Secrets:
        return Secrets(self._result.parameters)

    def spec(self, kind: type[T]) -> T:
        """Create the dataclass `kind` from the run's parameters that match its fields."""
        built = self._build(kind)
        self.add(*self._scope.changes(self._fields))
        return built

    def _build(self, kind: type[T]) -> T:
        parameters = self._result.parameters
        self._fields.update(spec.kinds(kind))
        for name, value in self._scope.fields(kind).items():
            parameters.setdefault(name, plain(value))
        built = spec.build(kind, parameters)
        converted = {name: getattr(built, name) for name in parameters.keys() & spec.kinds(kind)}
        parameters |= plain(converted)
        return built

    def launch(
        self,
        worker: Callable[..., object] | str,
        arguments: Any = None,
        *,
        env: Mapping[str, str] | None = None,
    ) -> pd.DataFrame:
        """Run `worker(rank, **arguments)` on every rank, `launches` times, and return its samples.

        worker: a function that contains its own imports, or "module:function".
        arguments: a dict or a dataclass of JSON values.
        env: environment variables for the ranks. The user's `env` parameter overrides them.

        There is one row per call of `rank.record`, with the added columns `launch`, `rank`, `host`
        and `complete`. If a rank fails, the run fails, but the samples so far are still returned,
        with `complete` false.
        """
        if dataclasses.is_dataclass(arguments):
            arguments = vars(arguments)
        names = ("samples" if number == 1 else f"samples_{number}" for number in count(1))
        taken = {*self._result.tables, *(p.name for p in self._result.folder.samples.glob("*"))}
        task = Task(
            worker=worker if isinstance(worker, str) else worker.__name__,
            source=None if isinstance(worker, str) else _source(worker),
            arguments=plain(arguments or {}),
            folder=str(self.folder.resolve()),
            table=next(name for name in names if name not in taken),
            env=dict(env or {}),
        )
        complete: list[int] = []
        try:
            with self.measuring() as progress:
                cluster = self.cluster()
                for launch in range(self.job.launches):
                    part = progress.part(launch, self.job.launches)
                    cluster.launch(dataclasses.replace(task, launch=launch), part)
                    complete.append(launch)
        finally:
            kept = samples.keep(self._result.folder, task.table, complete, self._secrets)
        if kept.empty:
            self.raise_if_failed()
        return kept

    def save(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """Save a table as `tables/<name>.parquet` and `tables/<name>.csv`, and return it."""
        tables.save(self._result.folder, name, table, self._secrets)
        return table

    def add(self, *findings: Finding) -> None:
        """Add findings to the report. A finding of level "problem" makes the run exit with 3."""
        self._hooks.cell.findings += self._result.add(*findings)
        self._status.save()

    def answer(self, sentence: str) -> None:
        """Set the one-sentence answer to the notebook's question. The report opens with it."""
        self._result.answer = sentence
        self._status.save()

    def skip(self, reason: str) -> NoReturn:
        """End the notebook with the status `skipped`. `reason` says what is missing."""
        self._status.fail("skipped", reason)
        raise Error(f"skipped: {reason}")

    def finish(self) -> Findings:
        """End the run, and show its answer and findings. Raises an error if a launch failed."""
        if not self._status.is_closed:
            self.add(*self._scope.unused(self._result.parameters, self._fields))
        self._close(finished=True)
        if not self._status.has_runner:
            self.raise_if_failed()
        return Findings(self._result, self._hooks.is_attended)

    def report(self) -> ReportLink:
        """In JupyterLab, write the run's HTML report with every plot that the notebook shows.

        Nothing is measured again. The plots are read from the notebook file, so this waits until
        you save it. In a terminal, `rackbook report NOTEBOOK.ipynb` does the same.
        """
        from rackbook.report.page import write_report

        folder = self._result.folder
        if not self._status.has_runner:  # the runner writes the report after the last cell
            if not self._hooks.is_attended:
                say("To write the report, run `rackbook report` on the executed notebook.")
                return ReportLink(None)
            path = saved.wait_until_saved(folder, self._shell.last_execution_result.execution_count)
            saved.copy_into(folder, path, self._result.parameters)
            write_report(folder)
        return ReportLink(folder.report)

    def cluster(self, *, with_torch: bool = True) -> Cluster:
        """The job's nodes. The first call probes them, and must be made inside `measuring`."""
        self._cluster = self._cluster or Cluster(self.job, self._result, say, with_torch)
        return self._cluster

    @contextmanager
    def measuring(self) -> Iterator[Progress]:
        """Measure in this block. If it ends early, record why, and let the notebook continue."""
        if self._status.is_closed:
            raise UsageError("this run has ended. Run the cell with `rackbook.start` again.")
        self.raise_if_failed()
        self._result.add(*self._scope.changes(self._fields))
        self._hooks.cell.measures = True
        try:
            with Progress(self.folder.name) as progress:
                yield progress
        except KeyboardInterrupt:
            self._release()
            if not self._status.has_runner:
                raise
            self._status.fail("interrupted", "interrupted while measuring.")
        except Error as error:
            self._release()
            if isinstance(error, RankError):
                self._result.add(Finding("problem", "launch-failed", str(error), error.subjects))
                self.environment["lost"] = error.lost
            self._status.fail("failed", str(error))
        finally:
            self._secrets.hide_in_logs(self._result.folder)

    def raise_if_failed(self) -> None:
        """End the notebook here if the run has failed. Call it when there is nothing to show."""
        if self._status.failure:
            raise Error(self._status.failure[1])

    def _release(self) -> None:
        if self._cluster:
            self._cluster.launcher.close()
            self._cluster = None

    def _close(self, *, finished: bool = False) -> None:
        if self._status.is_closed:
            return
        self._status.is_closed = True
        self._release()
        atexit.unregister(self._close)
        self._hooks.remove()
        if not self._status.has_runner and self._result.status == "running":
            if finished or not self._hooks.is_attended:  # papermill runs every cell, or one fails
                self._result.end("passed")
            else:
                self._result.end("interrupted", "the notebook did not reach `run.finish()`.")
            self._result.save()


def _source(worker: Callable[..., object]) -> str:
    try:
        source = textwrap.dedent(inspect.getsource(worker))
    except (OSError, TypeError):
        source = ""
    if not source.startswith("def "):
        raise UsageError("a worker must be a plain `def` function, or 'module:function'.")
    return f"from __future__ import annotations\n{source}"
