"""Reading the text files that users bring, however they were saved. Ranks do not import this."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import chardet
from xopen import xopen

from rackbook.errors import UsageError
from rackbook.inputs.units import format_size

MAX_TYPED = 1 << 20

_UNICODE = ["utf-8", "utf-8-sig"]
_UNICODE += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_PASTED = str.maketrans("\xa0\u202f\u2009“”„‘’", '   """\'\'', "\u200b\ufeff\x1a")
_AROUND_PASTED = re.compile(r"^```\w* *$|\x1b\[[\d;]*m", re.M)  # Markdown fences and colour codes


class _Decompressed(io.RawIOBase):
    """A stream that raises OSError for damaged data. Each decompressor has its own error type."""

    def __init__(self, compressed: BinaryIO) -> None:
        self._stream: Any = xopen(compressed, "rb", threads=0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto1(buffer))
        except Exception as error:
            raise OSError(error) from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file in any Unicode encoding, with any line ending, compressed or not."""
    # xopen trusts a file's extension. Given only a descriptor, it looks at the content instead.
    with open(os.open(path, os.O_RDONLY), "rb") as raw:  # noqa: PTH123
        stream = io.BufferedReader(_Decompressed(raw))
        found = chardet.detect(stream.peek(), include_encodings=_UNICODE, no_match_encoding=None)
        yield io.TextIOWrapper(stream, found["encoding"] or "utf-8", errors="replace")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Add the file's name to any error that is raised in this block."""
    try:
        yield
    except OSError as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {path}: {cause}.") from None
    except UsageError as error:
        if re.match(rf"(cannot read )?{re.escape(str(path))}[ ,:]", str(error)):
            raise
        raise UsageError(f"{path}: {error}") from None


def read_text(path: Path, most: int) -> str:
    """Read a whole file of at most `most` bytes, and at most `most` characters if compressed."""
    with reading(path), open_text(path) as file:
        if path.stat().st_size <= most and len(text := file.read(most + 1)) <= most:
            return text
    raise UsageError(
        f"{path} is over {format_size(most)}, which is the limit. Check that it is the right file, "
        "or shorten it."
    )


def read_typed(path: Path, most: int = MAX_TYPED) -> str:
    """Read a hand-written file, without what pasting from a page or a terminal adds."""
    return _AROUND_PASTED.sub("", read_text(path, most).translate(_PASTED))
