"""Acceptance rules as people type them: `all_reduce plateau >= 400 GB/s`."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rackbook.errors import UsageError
from rackbook.inputs import files
from rackbook.inputs.paths import expand_user
from rackbook.inputs.units import parse_size
from rackbook.prose import squash, suggest

MAX_RULES = 1_000

_AT_LEAST, _AT_MOST = operator.ge, operator.le
_OPERATORS: dict[str, Callable[[float, float], bool]] = {
    **dict.fromkeys([">=", "=>", "≥", "at least"], _AT_LEAST),
    **dict.fromkeys(["<=", "=<", "≤", "at most"], _AT_MOST),
    **dict.fromkeys(["==", "="], operator.eq),
    ">": operator.gt,
    "<": operator.lt,
}
_RULE = re.compile(
    r"(?:(?P<notebook>[\w-]+): ?)?"
    r"(?:(?P<case>(?:(?! ==? )[^<>≥≤])+?)(?:'s | |\.|/))??(?P<metric>[\w-]+)"
    r"(?:(?: at | ?@ ?)(?P<x>\d[\d.]*(?: ?[kmgt]i?b?)?))?"
    rf"(?: is)? ?(?P<operator>{'|'.join(_OPERATORS)}) ?"
    r"(?P<bound>[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) ?(?P<unit>[^\d\s,.<>=][^\s<>=]*)?",
    re.I,
)


@dataclass(frozen=True)
class Rule:
    text: str
    notebook: str | None
    case: str  # a name, its first words, or a glob
    metric: str  # a name, or its first words
    x: float | None
    holds: Callable[[float, float], bool]
    bound: float
    unit: str | None


def parse(typed: str) -> Rule:
    text = " ".join(typed.split()).rstrip(".;,")
    if len(text) > 500 or not (match := _RULE.fullmatch(text)):
        raise UsageError(
            f"{text[:80]!r} is not a rule. Write it in quotes as [NOTEBOOK:] [CASE] METRIC [at X] "
            ">= NUMBER [UNIT], such as 'all_reduce plateau >= 400 GB/s'."
        )
    return Rule(
        text,
        match["notebook"],
        match["case"] or "*",
        match["metric"],
        _place(match["x"]) if match["x"] else None,
        _OPERATORS[match["operator"].lower()],
        float(match["bound"]),
        match["unit"],
    )


def _place(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    return parse_size(text)


def read(options: Sequence[str], notebooks: Sequence[str]) -> list[str]:
    """The rules in `--expect` options, each a rule or a file of them, about these notebooks."""
    rules: list[str] = []
    for option in options:
        if re.search("[<>=≥≤]|at (least|most)", option) and not Path(option[:255]).is_file():
            rules.append(parse(option).text)
        elif expand_user(option[:255]).exists():
            rules += _in_file(expand_user(option))
        else:
            raise UsageError(
                f"--expect {option!r} is neither a file nor a rule. Quote a rule, so that the "
                "shell does not take > as a redirection: --expect 'all_reduce plateau >= 400 GB/s'."
            )
    if len(rules) > MAX_RULES:
        raise UsageError(f"there are {len(rules):,} rules, and the limit is {MAX_RULES:,}.")
    for rule in map(parse, rules):
        if rule.notebook and squash(rule.notebook) not in map(squash, notebooks):
            hint = suggest(rule.notebook, notebooks)
            raise UsageError(f"{rule.text!r} is about a notebook that is not in this run. {hint}")
    return list(dict.fromkeys(rules))


def _in_file(path: Path) -> Iterator[str]:
    """One rule per line. A comment starts with #, and a YAML list reads the same."""
    found = False
    for number, line in enumerate(files.read_typed(path).splitlines(), 1):
        text = re.sub(r"^\s*- |(^|\s)#.*|^---\s*$", "", line).strip()
        if text := text[1:-1] if re.fullmatch(r"(['\"]).*\1", text) else text:
            try:
                yield parse(text).text
            except UsageError as error:
                raise UsageError(f"{path}, line {number}: {error}") from None
            found = True
    if not found:
        raise UsageError(f"{path} has no rules, so anything would pass. Write one rule per line.")
