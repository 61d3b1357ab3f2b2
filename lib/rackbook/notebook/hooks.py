"""Keeping a run's status and findings correct while cells fail, are interrupted or run again."""

from dataclasses import dataclass, field
from typing import Any

from rackbook.errors import one_line
from rackbook.notebook.progress import has_audience
from rackbook.notebook.status import Ending, RunStatus
from rackbook.prose import listing
from rackbook.record.findings import Finding


@dataclass
class Cell:
    """What the running cell has done."""

    starts: bool = False
    measures: bool = False
    findings: list[Finding] = field(default_factory=list)


class CellHooks:
    """IPython's hooks, from the start of a run until `remove`. Outside IPython they do nothing."""

    def __init__(self, shell: Any, status: RunStatus) -> None:
        self.cell = Cell(starts=True)
        self.is_attended = has_audience()
        self._shell, self._status = shell, status
        self._findings_by_cell: dict[str, list[Finding]] = {}
        self._measurement_ending: Ending | None = None  # if the last measurement ended early
        if shell:
            shell.events.register("pre_run_cell", self._before_cell)
            shell.events.register("post_run_cell", self._after_cell)
            shell.set_custom_exc((KeyboardInterrupt,), self._show_interrupt)

    def remove(self) -> None:
        if self._shell:
            self._shell.events.unregister("pre_run_cell", self._before_cell)
            self._shell.events.unregister("post_run_cell", self._after_cell)
            self._shell.set_custom_exc((), None)

    def _before_cell(self, cell: Any) -> None:
        """A cell that runs again replaces its earlier findings, just as it replaces its tables."""
        self.cell = Cell()
        if self.is_attended:
            name, result = cell.cell_id or cell.raw_cell, self._status.result
            stale = self._findings_by_cell.get(name, [])
            result.findings = [finding for finding in result.findings if finding not in stale]
            self._findings_by_cell[name] = self.cell.findings

    def _after_cell(self, cell: Any) -> None:
        if self._status.failure or self._status.has_runner:  # the runner sees a cell fail itself
            return
        error = cell and (cell.error_before_exec or cell.error_in_exec)
        ending: Ending | None = None
        if isinstance(error, KeyboardInterrupt):
            ending = "interrupted", "interrupted while a cell was running."
        elif error:
            ending = "failed", one_line(error)
        if ending and self.cell.starts:  # later cells would use the variables of an earlier run
            self._status.fail(*ending)
            return
        if self.cell.measures:
            self._measurement_ending = ending
        result = self._status.result
        if ending := self._measurement_ending or ending:
            result.end(*ending)
        else:  # a cell that failed has been fixed and run again
            result.status, result.error, result.finished = "running", None, None
        result.save()

    def _show_interrupt(self, shell: Any, _kind: type, interrupt: Any, *_: Any, **__: Any) -> None:
        """Show one line instead of a traceback."""
        result = self._status.result
        kept = "No table had been saved yet."
        if tables := list(result.tables):
            kept = f"Kept in {result.folder.tables}: {listing(tables)}."
        interrupt._render_traceback_ = lambda: [f"rackbook: interrupted. {kept}"]
        shell.showtraceback()
