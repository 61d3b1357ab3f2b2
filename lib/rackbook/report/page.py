"""A notebook's report: one file that opens offline, with the findings first."""

import os
import re
from functools import cache
from typing import Any

import nbformat
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from rackbook.inputs.units import label
from rackbook.record.folder import Folder, RunFolder, write_text
from rackbook.record.result import Result, load, read_notebook
from rackbook.report import environment
from rackbook.report.display import NOT_IN_REPORT, Table
from rackbook.report.templating import FILTERS, TEMPLATES

_PLOT_OBJECT = re.compile(r"[\[(]*(<|Text\()")  # what a plotting call returns, such as <Axes: ...>


@cache
def _exporter() -> HTMLExporter:
    # nbconvert's own templates load scripts from the network, which clusters often lack.
    exporter = HTMLExporter(
        template_name="base",
        template_file="report.html",
        extra_template_paths=[str(TEMPLATES)],
        filters=dict(FILTERS),
        exclude_anchor_links=True,
        embed_images=True,
    )
    exporter.environment.autoescape = True
    return exporter


def write_report(folder: Folder) -> None:
    """Make `report.html` from what the folder holds."""
    result = load(folder.path)
    if folder.notebook.exists():
        notebook = read_notebook(folder.notebook)
    else:
        notebook = nbformat.v4.new_notebook()
    page = {
        "title": _take_title(notebook) or result.notebook,
        "result": result,
        "reached": _reached(notebook),
        "where": environment.where(result.environment),
        "nodes": environment.node_rows(result.environment),
        "ranks": environment.rank_rows(result.environment),
        "tables": sorted(path.stem for path in folder.tables.glob("*.csv")),
        "samples": _unshown_samples(result, notebook),
        "launches": [launch.path.name for launch in folder.launches()],
        "parameters": [(name, label(name, value)) for name, value in result.parameters.items()],
        "outputs_of": _outputs_of,
        "index": _link_to_index(folder),
        "lacks_notebook": lacks_notebook(folder),
        "merged": _merged(result),
        "code_style": HtmlFormatter().get_style_defs(".highlight"),
    }
    html, _ = _exporter().from_notebook_node(notebook, {"page": page})
    write_text(folder.report, html)


def lacks_notebook(folder: Folder) -> bool:
    """Whether JupyterLab or plain papermill made the run, and its notebook has not been added."""
    return not (folder.notebook.exists() or _planned_run(folder))


def _planned_run(folder: Folder) -> RunFolder | None:
    """The run folder of `rackbook run`. It is two levels up from an interleaved launch."""
    runs = map(RunFolder, folder.path.resolve().parents[:2])
    return next((run for run in runs if run.plan.exists()), None)


def _link_to_index(folder: Folder) -> str | None:
    planned = _planned_run(folder)
    run = planned or RunFolder(folder.path.resolve().parent)
    has_index = planned or run.index.exists()
    return os.path.relpath(run.index, folder.path.resolve()) if has_index else None


def _outputs_of(cell: Any) -> list[Any]:
    """A cell's outputs, without those that mean nothing to the reader of a report."""
    has_plot = any("image/png" in output.get("data", {}) for output in cell.outputs)

    def is_shown(output: Any) -> bool:
        if output.output_type == "stream":  # a progress bar erases itself with a carriage return
            return bool(re.sub(r".*\r", "", output.text).strip())
        if has_plot and output.output_type == "execute_result" and len(output.data) == 1:
            return not _PLOT_OBJECT.match(output.data.get("text/plain", ""))
        return not output.get("metadata", {}).keys() & NOT_IN_REPORT

    return list(filter(is_shown, cell.outputs))


def _merged(result: Result) -> str:
    """The headline metrics of an interleaved point, which has no notebook of its own."""
    if not (result.folder.launches() and result.has_metrics and len(result.tables["metrics"])):
        return ""
    from rackbook.report import headlines

    return Table(headlines.table(result))._repr_html_()


def _take_title(notebook: Any) -> str | None:
    """Lift the first heading out of the notebook, to stand above the findings."""
    for cell in notebook.cells:
        if cell.cell_type == "markdown" and (match := re.match(r"\s*# +(.+)", cell.source)):
            cell.source = cell.source[match.end() :]
            return match[1]
    return None


def _reached(notebook: Any) -> list[Any]:
    """The cells that ran. The prose of the others would introduce plots that are not there."""
    return [c for c in notebook.cells if c.metadata.get("papermill", {}).get("start_time", True)]


def _unshown_samples(result: Result, notebook: Any) -> str:
    """What was measured, where the notebook stopped before it could draw anything."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    if result.status == "passed" or any("image/png" in o.get("data", {}) for o in outputs):
        return ""
    if not (result.folder.tables / "samples.parquet").exists():
        return ""
    return Table(result.tables["samples"])._repr_html_()
