"""The runs whose history is analysed."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any

from rackbook.errors import UsageError
from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.values import Share, split_paths
from rackbook.record.search import find_results


def _folders(value: Any) -> tuple[str, ...]:
    folders = split_paths(value)
    find_results(folders)
    return folders


def _date(value: Any) -> str:
    try:
        return date.fromisoformat(str(value).strip()).isoformat()
    except ValueError:
        raise UsageError(f"{value!r} is not a date. Write it like 2026-03-31.") from None


@documented
@dataclass(frozen=True, kw_only=True)
class Period:
    """Which runs to analyse, and how large a change must be to count."""

    runs: Annotated[tuple[str, ...], _folders] | None = parameter(
        None, "Folders or globs that contain the runs, at any depth, such as outputs."
    )
    since: Annotated[str, _date] | None = parameter(
        None, "Ignore the runs before this date, such as 2026-03-31, to accept a new level."
    )
    tolerance: Share = parameter("5%", "A smaller change counts as no change.")

    def __post_init__(self) -> None:
        convert_fields(self)
        if not self.runs:
            raise FieldError("runs", "name a folder of runs, as in: rackbook history outputs")
