"""Running one notebook with papermill. However it ends, it gets a correct status and a report."""

import logging
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import nbformat
from nbclient.exceptions import DeadKernelError

from rackbook import lazy
from rackbook.errors import Error, describe, one_line
from rackbook.launch.processes import describe_exit, last_line
from rackbook.record import provenance
from rackbook.record.findings import Finding
from rackbook.record.folder import Folder, write_text
from rackbook.record.json_values import plain
from rackbook.record.result import Result, Status, load
from rackbook.record.secrets import Secrets
from rackbook.report.page import write_report
from rackbook.suite.interrupts import Interrupts
from rackbook.suite.kernel import kernel_for
from rackbook.suite.points import Point

with lazy.without("pyarrow.fs"):  # 45 MB, for notebooks on HDFS
    import papermill
    from papermill.engines import NBClientEngine

# Ranks that fail this shortly before a signal were stopped by its sender, and are not at fault.
_SAME_MOMENT_S = 2

logging.getLogger("papermill").setLevel(logging.CRITICAL)  # we say what went wrong ourselves


def begin(point: Point, folder: Folder, findings: Iterable[Finding] = ()) -> Result:
    folder.create()
    result = Result(
        folder,
        Path(point.notebook).stem,
        point=point.swept,
        parameters=point.parameters,
        environment=provenance.driver(),
        findings=list(findings),
    )
    result.save()
    return result


def execute(
    point: Point,
    folder: Folder,
    interrupts: Interrupts,
    write_index: Callable[[], object],
    findings: Iterable[Finding] = (),
) -> Result:
    """Run a point. Its result starts with `findings`, which the notebook can read."""
    begin(point, folder, findings)
    try:
        folder.hold_reserve()
        failure = _run_cells(point, folder, interrupts, write_index)
    except Exception as error:  # a full disk, a kernel that cannot start, a damaged notebook
        failure = one_line(error)
    finally:
        interrupts.on_stop = interrupts.on_kill = lambda: None
    if interrupts.cause:
        return conclude(folder, interrupts.status, interrupts.cause)
    result = load(folder.path)
    if result.status != "running":  # the notebook knows the first cause
        return conclude(folder, result.status, result.error)
    return conclude(folder, "failed" if failure else "passed", failure)


def _run_cells(
    point: Point, folder: Folder, interrupts: Interrupts, write_index: Callable[[], object]
) -> str | None:
    """Run the notebook, and return why it stopped early, if it did."""
    notebook = papermill.execute_notebook(
        nbformat.reads(Path(point.notebook).read_text(encoding="utf-8-sig"), as_version=4),
        None,
        {name: point.parameters[name] for name in point.given},
        prepare_only=True,
        kernel_name="python3",
        language="python",
    )
    secrets = Secrets(point.parameters)

    def save(**_: object) -> None:
        hidden = nbformat.from_dict(secrets.hide(plain(notebook)))
        write_text(folder.notebook, nbformat.writes(hidden))
        if interrupts.cause:  # SIGKILL may come at any moment now
            _write_status(folder, interrupts.status, interrupts.cause)

    def stop() -> None:
        earlier = load(folder.path)
        age = time.time() - datetime.fromisoformat(earlier.finished or earlier.started).timestamp()
        if earlier.status == "failed" and age > _SAME_MOMENT_S:
            interrupts.status, interrupts.cause = "failed", earlier.error
        with suppress(Error):  # before the signal, so that the kernel finds the cause and keeps it
            _save_status(folder, interrupts.status, interrupts.cause)
        kernel.send(signal.SIGTERM)
        with suppress(Error):
            write_report(folder)
            write_index()

    def check(**_: object) -> None:
        if interrupts.cause and not any(cell.get("execution_count") for cell in notebook.cells):
            raise Error(interrupts.cause)  # it came before there was a kernel to tell

    with kernel_for(folder) as kernel:
        interrupts.on_stop, interrupts.on_kill = stop, lambda: kernel.send(signal.SIGKILL)
        try:
            NBClientEngine.execute_notebook(
                notebook,
                "python3",
                progress_bar=False,
                start_timeout=300,
                km=kernel,
                on_notebook_start=check,
                on_cell_executed=save,
            )
        except DeadKernelError:
            status = kernel.process.wait() if kernel.process else 0
            said = last_line(folder.logs / "kernel.log")
            return (
                f"the kernel {describe_exit(status)} in {_last_cell(notebook)}. "
                + ("It may have run out of memory. " if status == -signal.SIGKILL else "")
                + (f"Its last output: {said}" if said else "")
            ).strip()
        finally:
            with suppress(Error):
                save()
    return _cell_error(notebook)


def _last_cell(notebook: Any) -> str:
    begun = [cell for cell in notebook.cells if cell.metadata.papermill.get("start_time")]
    first_line = begun[-1].source.strip().partition("\n")[0][:60] if begun else ""
    return f"the cell that starts `{first_line}`"


def _cell_error(notebook: Any) -> str | None:
    for cell in notebook.cells:
        if cell.metadata.papermill.get("exception"):
            errors = [output for output in cell.outputs if output.output_type == "error"]
            kind, message = (errors[-1].ename, errors[-1].evalue) if errors else ("A failure", "")
            if kind == "SystemExit":  # which papermill takes for success
                return f"sys.exit({message}) ended the notebook in {_last_cell(notebook)}."
            text = describe(kind, message)
            return f"{text}, in {_last_cell(notebook)}." if text.startswith(kind) else text
    return None


def _write_status(folder: Folder, status: Status, cause: str | None) -> None:
    _save_status(folder, status, cause)
    write_report(folder)


def _save_status(folder: Folder, status: Status, cause: str | None) -> None:
    result = load(folder.path)
    result.end(status, cause)
    if status == "interrupted":  # a scheduler ends the ranks first, which is not their fault
        result.findings = [found for found in result.findings if found.code != "launch-failed"]
    result.save()


def conclude(folder: Folder, status: Status, cause: str | None) -> Result:
    """Give a notebook's folder its final status and report, keeping what its ranks left."""
    folder.reserve.unlink(missing_ok=True)
    secrets = Secrets(load(folder.path).parameters)
    with suppress(Error):
        secrets.hide_in_logs(folder)
    _write_status(folder, status, cause)
    for left in sorted(folder.samples.glob("*")):
        from rackbook.launch import samples  # and with it pandas, which most runs can do without

        with suppress(Error):  # on a full disk the samples stay as the ranks wrote them
            samples.keep(folder, left.name, [], secrets)
            write_report(folder)
    return load(folder.path)
