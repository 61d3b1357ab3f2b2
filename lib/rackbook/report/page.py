"""A notebook's report: one file that opens offline, with the findings first."""

import re
from functools import cache
from typing import Any

import nbformat
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from rackbook.record.folder import Folder, write_text
from rackbook.record.result import Result, load, read_notebook
from rackbook.report import environment
from rackbook.report.display import FILTERS, TEMPLATES, Table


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
        "merged": _merged(result),
        "code_style": HtmlFormatter().get_style_defs(".highlight"),
    }
    html, _ = _exporter().from_notebook_node(notebook, {"page": page})
    write_text(folder.report, html)


def _merged(result: Result) -> str:
    """The headline figures of an interleaved point, which has no notebook of its own."""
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
    """The cells that ran. The prose of the others would introduce figures that are not there."""
    return [c for c in notebook.cells if c.metadata.get("papermill", {}).get("start_time", True)]


def _unshown_samples(result: Result, notebook: Any) -> str:
    """What was measured, where the notebook stopped before it could draw anything."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    if result.status == "passed" or any("image/png" in o.get("data", {}) for o in outputs):
        return ""
    if not (result.folder.tables / "samples.parquet").exists():
        return ""
    return Table(result.tables["samples"])._repr_html_()
