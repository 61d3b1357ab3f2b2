"""What a cell can show besides plots: tables, notes, listings and a run's findings."""

import html
import re
import sys
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rackbook.prose import in_notebook_syntax
from rackbook.record.result import Result
from rackbook.report.columns import Format, cell, format_for, heading, plain_text
from rackbook.report.templating import render_part, sentence

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 500  # shown on a page; the saved table has all rows
MAX_COLUMNS = 60
NOT_IN_REPORT = {"shown_on_top": True}  # output metadata, as saved notebooks of format 1 have it


def printable(text: str) -> str:
    """Remove terminal control characters from text that came from a file or a rank."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


@dataclass(frozen=True)
class Note:
    """A sentence that takes the place of a table or plot that has no data."""

    text: str

    def _repr_html_(self) -> str:
        return f"<p><i>{sentence(in_notebook_syntax(self.text))}</i></p>"

    def __repr__(self) -> str:
        return self.text


def has_rows(table: Sized, otherwise: str) -> bool:
    """Return whether a table has rows. If it has none, show the sentence `otherwise`.

    Use it around a plot, so that a cell without data says what would fill it:

        if has_rows(calls, "The captures have no NCCL calls."):
            sns.scatterplot(calls, x="bytes", y="time_us")
    """
    if not len(table):
        ipython = sys.modules.get("IPython")
        (ipython.display.display if ipython else print)(Note(otherwise))
    return bool(len(table))


@dataclass(frozen=True)
class Table:
    """Show a DataFrame with readable headings and numbers. `frame` itself stays numeric.

    After `set_theme()`, every DataFrame is shown this way. Use `Table` for its options.

    caption: a sentence to show above the table.
    formats: a function per column that turns a value into text, such as `"{:.2f}×".format`. By
        default, columns whose names end in `bytes` are shown as sizes, those that end in `share`
        or `spread` as percentages, and other numbers with three significant digits.
    if_empty: a sentence to show if there are no rows.
    """

    frame: "pd.DataFrame"
    caption: str = ""
    formats: Mapping[str, Format] = field(default_factory=dict)
    if_empty: str = "This table has no rows."

    def formatted(self) -> "pd.DataFrame":
        """The rows and columns that are displayed, as text. A meaningful index becomes columns."""
        import pandas as pd

        frame = pd.DataFrame(self.frame).iloc[:MAX_ROWS, :MAX_COLUMNS]
        if any(frame.index.names) or frame.index.dtype.kind not in "iu":
            frame = frame.reset_index(allow_duplicates=True)
        names = [
            "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)
            for name in frame.columns
        ]
        columns = [
            [cell(value, self._format(name, column)) for value in column]
            for name, (_, column) in zip(names, frame.items(), strict=True)
        ]
        return pd.DataFrame(zip(*columns, strict=True), columns=names)

    def _format(self, name: str, column: "pd.Series") -> Format:
        if name in self.formats or column.dtype.kind not in "iuf":
            return self.formats.get(name, plain_text)
        return format_for(name, column.dropna())

    def _repr_html_(self) -> str:
        if not len(self.frame):
            return Note(self.if_empty)._repr_html_()
        text = self.formatted()
        # The columns of a pivot table are values, such as host names, and must not be reworded.
        columns = getattr(self.frame, "columns", None)
        values = set(map(str, columns)) if columns is not None and columns.name else set()
        headings = [name if name in values else heading(name) for name in text.columns]
        rows = list(text.itertuples(index=False, name=None))
        table = render_part("table", headings, rows, len(self.frame), list(text.columns))
        if columns is not None and len(columns) > MAX_COLUMNS:
            table += Note(f"The first {MAX_COLUMNS} of {len(columns)} columns.")._repr_html_()
        return f"<p>{html.escape(self.caption)}</p>{table}" if self.caption else table

    def __repr__(self) -> str:
        return str(self.formatted().to_string(index=False)) if len(self.frame) else self.if_empty


@dataclass(frozen=True)
class Listings:
    """Blocks of fixed-width text under their titles. Only the first block is unfolded."""

    blocks: dict[str, str]

    def _repr_html_(self) -> str:
        return render_part("listings", list(self.blocks.items())[:MAX_ROWS], len(self.blocks))

    def __repr__(self) -> str:
        return "\n\n".join(f"{title}\n{text}" for title, text in self.blocks.items())


@dataclass(frozen=True)
class Findings:
    """A run's answer and findings, as `run.finish()` shows them."""

    result: Result
    is_attended: bool = False

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, str], dict[str, bool]]:
        result = self._in_notebook_syntax()
        page = render_part("in_notebook", result, self._next_step())
        return {"text/html": page, "text/plain": repr(self)}, NOT_IN_REPORT

    def _in_notebook_syntax(self) -> Result:
        findings = [replace(it, text=in_notebook_syntax(it.text)) for it in self.result.findings]
        answer = self.result.answer and in_notebook_syntax(self.result.answer)
        return replace(self.result, findings=findings, answer=answer)

    def _next_step(self) -> str:
        if self.is_attended:
            return "To write the HTML report with the plots above, run `run.report()` in a cell."
        return "To write the HTML report, run `rackbook report NOTEBOOK.ipynb` on this notebook."

    def __repr__(self) -> str:
        result = self._in_notebook_syntax()
        lines = [result.answer, *(f"{it.level}: {it.text}" for it in result.findings)]
        return printable("\n".join(filter(None, [*lines, self._next_step()])))


@dataclass(frozen=True)
class ReportLink:
    """A link to a report, which JupyterLab opens in a tab. It shows nothing if there is none."""

    path: Path | None

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, bool]]:
        if not self.path:
            return {"text/plain": ""}, NOT_IN_REPORT
        # JupyterLab resolves a link from the notebook's directory, which holds `outputs/`.
        link = render_part("report_link", "/".join(self.path.parts[-4:]), self.path)
        return {"text/html": link, "text/plain": repr(self)}, NOT_IN_REPORT

    def __repr__(self) -> str:
        return f"Report: {self.path}" if self.path else ""
