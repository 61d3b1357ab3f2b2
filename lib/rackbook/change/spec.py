"""The two runs to compare, and how their results are paired."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from rackbook.errors import UsageError
from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.values import Share
from rackbook.prose import listing
from rackbook.record.result import Result, results_in
from rackbook.stats.comparison import TOLERANCE


class Match(NamedTuple):
    name: str
    before: Result
    after: Result


def _folder(value: Any) -> str:
    results = results_in(str(value)).values()
    if not any(result.has_metrics for result in results):
        statuses = listing(dict.fromkeys(result.status for result in results))
        raise UsageError(f"{value} ({statuses}) has no tables/metrics.parquet to compare.")
    return str(value)


@documented
@dataclass(frozen=True, kw_only=True)
class Sides:
    """The two runs to compare."""

    before: Annotated[str, _folder] | None = parameter(
        None, "The earlier run: a run folder, or the folder of one notebook in it."
    )
    after: Annotated[str, _folder] | None = parameter(None, "The later run.")
    tolerance: Share = parameter(f"{TOLERANCE:.0%}", "A smaller change counts as no change.")

    def __post_init__(self) -> None:
        convert_fields(self)
        if not (self.before and self.after):
            raise FieldError(
                "after" if self.before else "before",
                "name a run folder, as in: rackbook compare BEFORE AFTER",
            )
        self.match()

    def match(self) -> tuple[list[Match], list[Result], list[Result]]:
        """Return the paired results, and those that only `before` or only `after` has."""
        before, after = (results_in(str(side)) for side in (self.before, self.after))
        partners = {name: name for name in before if name in after}
        for name, result in before.items():  # two points of a sweep have different names
            ours, theirs = (
                [key for key, other in side.items() if other.notebook == result.notebook]
                for side in (before, after)
            )
            if len(ours) == len(theirs) == 1:
                partners[name] = theirs[0]
        if len(before) == len(after) == 1:
            partners = dict(zip(before, after, strict=True))
        if not partners:
            raise FieldError(
                "after",
                f"this run has {listing(after)}, but the run `before` has {listing(before)}. Name "
                "the folder of one notebook in each run.",
            )
        return (
            [Match(name, before[name], after[other]) for name, other in partners.items()],
            [result for name, result in before.items() if name not in partners],
            [result for name, result in after.items() if name not in partners.values()],
        )
