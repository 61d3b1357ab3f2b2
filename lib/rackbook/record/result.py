"""`result.json`: what ran, how it ended and what it found."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from rackbook.errors import UsageError
from rackbook.inputs.paths import expand_user
from rackbook.inputs.units import label
from rackbook.prose import count, listing
from rackbook.record.exclusion import in_terms_of
from rackbook.record.findings import NO_VERDICT, Finding, Level
from rackbook.record.folder import Folder, RunFolder, damaged, named_folder, write_text
from rackbook.record.json_values import plain
from rackbook.record.secrets import Secrets

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
_NOTES_WITHOUT_ANSWER = 10

Status = Literal["running", "passed", "failed", "skipped", "interrupted"]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


@dataclass
class Result:
    """One notebook's result."""

    folder: Folder = field(repr=False)
    notebook: str
    status: Status = "running"
    error: str | None = None  # why it did not pass
    started: str = field(default_factory=now)
    finished: str | None = None
    point: dict[str, Any] = field(default_factory=dict)  # the swept parameters
    parameters: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict, repr=False)
    findings: list[Finding] = field(default_factory=list)
    answer: str | None = None  # to the notebook's question, in one sentence

    @property
    def tables(self) -> Mapping[str, "pd.DataFrame"]:
        from rackbook.record.tables import Tables

        return Tables(self.folder)

    @property
    def has_metrics(self) -> bool:
        return (self.folder.tables / "metrics.parquet").exists()  # asked without importing pandas

    @property
    def has_problem(self) -> bool:
        return any(finding.level == "problem" for finding in self.findings)

    @property
    def outcome(self) -> str:
        """The status for display. A run that found a problem is never shown as "passed"."""
        if self.status != "passed":
            return self.status
        if problems := sum(finding.level == "problem" for finding in self.findings):
            return count(problems, "problem")
        return "inconclusive" if any(it.code == NO_VERDICT for it in self.findings) else "passed"

    @property
    def labels(self) -> dict[str, str]:
        """The swept parameters, formatted for display."""
        return {name: label(name, value) for name, value in self.point.items()}

    @property
    def seconds(self) -> float | None:
        if self.finished is None:
            return None
        start, end = map(datetime.fromisoformat, (self.started, self.finished))
        return (end - start).total_seconds()

    def add(self, *findings: Finding) -> list[Finding]:
        """Add findings without duplicates, sorted with the most severe first. Return them."""
        launcher = self.environment.get("launcher")
        worded = [dataclasses.replace(it, text=in_terms_of(launcher, it.text)) for it in findings]
        self.findings += [finding for finding in worded if finding not in self.findings]
        self.findings.sort(key=lambda finding: get_args(Level).index(finding.level))
        return worded

    def findings_by_priority(self) -> tuple[list[Finding], list[Finding]]:
        """Split the findings into those to show at once, and notes to show on request.

        Without an answer, the first few notes are all that there is to read, so they are shown.
        """
        shown = [finding for finding in self.findings if finding.text != self.error]
        notes = [it for it in shown if it.level == "info" and it.code != "expectation-met"]
        notes = notes if self.answer else notes[_NOTES_WITHOUT_ANSWER:]
        main = [finding for finding in shown if finding not in notes]
        return main, [note for note in notes if note.text != self.answer]

    def end(self, status: Status, error: str | None = None) -> None:
        self.status, self.error, self.finished = status, error, now()

    def save(self) -> None:
        record = {"format": FORMAT, **vars(self), "findings": list(map(vars, self.findings))}
        del record["folder"]
        hidden = Secrets(self.parameters).hide(plain(record))
        write_text(self.folder.result, json.dumps(hidden, indent=1, ensure_ascii=False) + "\n")


def load(notebook_folder: str | os.PathLike[str]) -> Result:
    """Open the results of one notebook, from the folder that holds its `result.json`.

    The result has `status`, `error`, `answer`, `parameters`, `environment`, `findings`, and
    `tables`, which maps the name of each saved table to a DataFrame:

        rackbook.load("outputs/first/collectives").tables["summary"]
    """
    folder = Folder(Path(notebook_folder))
    if not folder.result.is_file():
        inside = listing(found.path for found in RunFolder(folder.path).notebooks())
        hint = f"Open one of its notebooks: {inside}." if inside else "Name a notebook's folder."
        raise UsageError(f"{folder.path} has no result.json. {hint}")
    record = read_record(folder.result)
    try:
        record["findings"] = [Finding(**finding) for finding in record["findings"]]
        names = {known.name for known in dataclasses.fields(Result)}
        return Result(folder, **{name: value for name, value in record.items() if name in names})
    except (KeyError, TypeError, UsageError) as error:
        raise damaged(folder.result, error) from None


def load_all(folders: Iterable[Folder]) -> list[Result]:
    """Load the results that exist. A requeued job may move its last attempt aside at any time."""
    results = []
    for folder in folders:
        try:
            results.append(load(folder.path))
        except UsageError:
            if folder.result.exists():  # it is damaged, or the new attempt has just written it
                results.append(load(folder.path))
    return results


def results_in(folder: str) -> dict[str, Result]:
    """Load the results in a run folder or a notebook's folder, keyed by folder name."""
    path = named_folder(expand_user(folder))
    folders = [Folder(path)] if Folder(path).result.exists() else RunFolder(path).notebooks()
    if not folders:
        hint = "Name one of the folders under outputs/."
        if path.is_file():
            hint = "To use a log, first run: rackbook run collectives -p logs=FILE --out FOLDER"
        raise UsageError(f"{folder} is not a run folder. {hint}")
    return {found.path.resolve().name: load(found.path) for found in folders}


def read_record(path: Path) -> dict[str, Any]:
    """One of the run folder's JSON files, if this version understands it."""
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        newer = record["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from None
    if newer:
        raise UsageError(
            f"{path} has format {record['format']}, and this rackbook reads up to format "
            f"{FORMAT}. Upgrade rackbook."
        )
    return record


def read_notebook(path: Path) -> Any:
    import nbformat

    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise damaged(path, error) from None
