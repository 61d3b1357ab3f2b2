"""Connecting a saved notebook file to the run that it made.

Under JupyterLab and plain papermill, the plots are in the notebook file and the tables are in the
run folder. `rackbook.start` leaves the folder's path in its output, so that a report can join them.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rackbook.errors import Error, UsageError
from rackbook.notebook.parameters import declared
from rackbook.notebook.progress import say
from rackbook.record.folder import Folder, write_text
from rackbook.record.json_values import plain
from rackbook.record.result import read_notebook
from rackbook.record.secrets import Secrets
from rackbook.report.display import NOT_IN_REPORT

_FOLDER_KEY = "rackbook_folder"
_AUTOSAVE_S = 150  # JupyterLab saves every two minutes by default


def announce(shell: Any, folder: Folder) -> None:
    """Show the run's folder below the cell that started it."""
    shell.display_pub.publish(
        {"text/plain": f"Saving results in {folder.path}"},
        {_FOLDER_KEY: str(folder.path), **NOT_IN_REPORT},
    )


def folder_of(path: Path) -> Folder:
    """Find the results of the last run that a saved notebook started."""
    folders = _announced(read_notebook(path))
    if not folders:
        raise UsageError(
            f"{path} shows no run. Run the notebook and save it with its outputs, or name a run "
            "folder instead."
        )
    if not folders[-1].result.is_file():
        raise UsageError(f"the results of {path} are no longer in {folders[-1].path}.")
    return folders[-1]


def find_notebook(folder: Folder) -> Path | None:
    """Find the saved notebook that made a run, in the directory that holds `outputs/`."""
    return next((path for path, _ in _notebooks_of(folder)), None)


def wait_until_saved(folder: Folder, last_cell: int) -> Path:
    """Find the notebook, once its file is up to date.

    It is if it has the cell with the execution count `last_cell`. That cell may have been deleted
    or run again since, so any save from now on counts too.
    """
    saved_at = {path: path.stat().st_mtime_ns for path, _ in _notebooks_of(folder)}
    for second in range(_AUTOSAVE_S):
        for path, notebook in _notebooks_of(folder):
            has_cell = any(cell.get("execution_count") == last_cell for cell in notebook.cells)
            if has_cell or path.stat().st_mtime_ns != saved_at.get(path):
                return path
        if not second:
            say("Save the notebook (Ctrl+S or Cmd+S), so that the report includes its plots.")
        time.sleep(1)
    raise Error("the notebook was not saved. Save it, then run `rackbook report NOTEBOOK.ipynb`.")


def copy_into(folder: Folder, path: Path, parameters: Mapping[str, Any]) -> None:
    """Copy a saved notebook into its run's folder, without the secrets that its cells assign."""
    import nbformat

    notebook = read_notebook(path)
    cells = [parameters]
    for cell in notebook.cells:
        with suppress(SyntaxError):
            assignments = declared(cell.source).items() if cell.cell_type == "code" else ()
            cells.append({name: it.default for name, it in assignments if not it.computed})
    hidden = Secrets({"cells": cells}).hide(plain(notebook))
    write_text(folder.notebook, nbformat.writes(nbformat.from_dict(hidden)))


def _notebooks_of(folder: Folder) -> Iterator[tuple[Path, Any]]:
    """The notebooks that show this run, the most recently saved first."""
    own = folder.path.resolve()
    paths = own.parent.parent.parent.glob("*.ipynb")
    for path in sorted(filter(Path.is_file, paths), key=lambda path: -path.stat().st_mtime):
        with suppress(UsageError):  # another notebook may be damaged, or in the middle of a save
            notebook = read_notebook(path)
            if any(shown.path.resolve() == own for shown in _announced(notebook)):
                yield path, notebook


def _announced(notebook: Any) -> list[Folder]:
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    paths = (output.get("metadata", {}).get(_FOLDER_KEY) for output in outputs)
    return [Folder(Path(path)) for path in paths if path]
