"""Findings: what a run tells its reader."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from rackbook.errors import UsageError
from rackbook.prose import listing, suggest
from rackbook.record.json_values import plain

Level = Literal["problem", "warning", "info"]

NO_VERDICT = "no-verdict"  # the code of a warning that keeps `rackbook check` from passing


@dataclass(frozen=True)
class Finding:
    """Something that the reader of a report should know. Add it to a run with `run.add`.

    level: "problem" (what was measured is faulty, and `rackbook run` exits with 3), "warning"
        (the result may mislead), or "info" (a note).
    code: a stable name for this kind of finding, for programs to match on.
    text: what was found, with its numbers, and what to do.
    subjects: the nodes, ranks or sizes that it is about.
    """

    level: Level
    code: str
    text: str
    subjects: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.level not in (levels := get_args(Level)):
            raise UsageError(
                f"a finding has no level {self.level!r}. {suggest(self.level, levels)}"
            )
        subjects = [self.subjects] if isinstance(self.subjects, str) else self.subjects
        object.__setattr__(self, "subjects", plain(list(subjects)))

    def __getitem__(self, name: str) -> Any:
        """Allow `finding["code"]`, as in `result.json`."""
        return vars(self)[name]


def at_most(findings: Iterable[Finding], most: int = 8) -> list[Finding]:
    """Remove duplicates, keep `most` findings per code, and summarize the rest in one finding."""
    kinds: dict[tuple[Level, str], dict[str, Finding]] = {}
    for finding in findings:
        kinds.setdefault((finding.level, finding.code), {})[finding.text] = finding
    kept = []
    for (level, code), texts in kinds.items():
        alike = list(texts.values())
        kept += alike[:most]
        if rest := alike[most:]:
            subjects = list(dict.fromkeys(s for finding in rest for s in finding.subjects))
            text = (
                f"{len(rest):,} more findings of this kind ({code}) apply to {listing(subjects)}."
            )
            kept.append(Finding(level, code, text, subjects))
    return kept
