"""Tables that people save as CSV: any delimiter, a title above the header, and gaps between."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rackbook.errors import UsageError
from rackbook.inputs.values import convert
from rackbook.prose import squash

_TITLE_LINES = 100
_WORDS_AFTER_HASH = re.compile(r"# +[^\W\d]")

Row = tuple[int, list[str]]  # a line's number, and its cells


def rows(lines: Iterable[str], is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """The header and the rows under it, or nothing where no line is a header.

    The delimiter is the one that turns a line into a valid header. Empty rows, comments and
    repeated headers (from joined files) are skipped.
    """
    lines = iter(lines)
    try:
        for above, line in zip(range(1, _TITLE_LINES + 1), lines, strict=False):
            for delimiter in sorted(",;\t|", key=line.count, reverse=True):
                style: Any = {"delimiter": delimiter, "skipinitialspace": True}
                header = [cell.strip() for cell in next(csv.reader([line], **style), [])]
                if is_header(header):
                    yield above, header
                    reader = csv.reader(lines, **style)
                    yield from _body(((above + reader.line_num, row) for row in reader), header)
                    return
    except csv.Error as error:
        raise UsageError(f"cannot be read as CSV: {error}.") from None


def _body(numbered: Iterable[Row], header: list[str]) -> Iterator[Row]:
    for number, row in numbered:
        cells = [cell.strip() for cell in row]
        if any(cells) and cells != header and not _is_comment(cells):
            if _WORDS_AFTER_HASH.match(cells[0]):
                raise UsageError(
                    f"line {number} could be a comment or a data row. Remove the line or its #."
                )
            if any(cells[len(header) :]):
                raise UsageError(
                    f"line {number} has more cells than the header. Remove thousands separators, "
                    "and put quotes around a cell with a comma."
                )
            yield number, cells


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's #N/A and #DIV/0! are invalid values, not comments."""
    if any(cells[1:]):
        has_number = any(cell[:1].isdigit() for cell in cells[1:])
        return bool(_WORDS_AFTER_HASH.match(cells[0])) and not has_number
    return bool(re.match(r"#(?![A-Z/]{3})", cells[0]))


def refuse_total(cell: str) -> None:
    if squash(cell) in ("total", "totals", "subtotal", "grandtotal", "sum"):
        raise UsageError(f"{cell!r} looks like a total of the other rows. Remove or rename it.")


def count(cell: Any) -> int:
    """A count, from `1000000`, `1,000,000`, `1e6` or `1M`. These are not bytes, so M is 10^6."""
    text = str(cell).strip()
    if re.fullmatch(r"\d{1,3}(([,' ])\d{3})(\2\d{3})*|\d{1,3}(\.\d{3}){2,}", text):
        text = re.sub(r"\D", "", text)
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,2})?) ?([kKmM])", text):
        return round(float(match[1]) * (1e3 if match[2] in "kK" else 1e6))
    number: int = convert(text, int)
    return number
