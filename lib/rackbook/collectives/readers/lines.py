"""The lines of a log, even if another program printed it as one string with escaped newlines."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import TextIO

LONGEST_LINE = 1 << 16

_ESCAPED_NEWLINE = re.compile(r"(?:\\+r)?\\+n")
# Ansible prints the output twice: as one string, and then as a list of lines.
_COPY = re.compile(r"""["']?stdout_lines["']?:""")
_ITEM = re.compile(r"""\s*(["']|- )""")


def lines_of(text: TextIO, first: str) -> Iterator[str]:
    """`first` is the text that was already read. It must end where a line does, or be long."""
    pieces = chain(io.StringIO(first), iter(partial(text.readline, LONGEST_LINE), ""))
    rest, was_escaped, in_copy = "", False, False
    for piece in pieces:
        if not (rest or was_escaped or "\\n" in piece):
            yield piece
            continue
        line, is_whole = rest + piece, piece.endswith("\n")
        if in_copy and (rest or _ITEM.match(line)):
            rest = "" if is_whole else " "
            continue
        copy = _COPY.search(line)
        *lines, rest = _ESCAPED_NEWLINE.split(line[: copy.start()] if copy else line)
        was_escaped |= bool(lines)
        in_copy = bool(copy) and was_escaped
        yield from lines
        if is_whole or copy or len(rest) > LONGEST_LINE:
            yield rest
            rest = "" if is_whole or not in_copy else " "
    yield rest
