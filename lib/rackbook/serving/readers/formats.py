"""Reading a result file, and recognising which load generator wrote it."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rackbook.inputs import files
from rackbook.serving.readers import aiperf, bench_serving, guidellm
from rackbook.serving.readers.estimates import with_estimates
from rackbook.serving.readers.fields import Point

MAX_CHARACTERS = 2 << 30

# Files of raw records can be huge. A file is skipped if this much of it has none of the _MARKS.
_HEAD = 16 << 20
_MARKS = re.compile(
    r'"(output_(token_)?throughput|error_request_count|benchmarks)"'
    r"|output token throughput|error request count",
    re.I,
)
_SETTINGS = (
    *("model", "server", "setup", "asked_input_tokens", "asked_output_tokens", "complete"),
    *("load", "concurrency", "rate", "peak_rate", "queueing"),
)


def read(path: Path) -> list[Point]:
    """Read the points in a file. Other kinds of file have none. A damaged one raises ValueError."""
    return [with_estimates(point) for point in _stated(path)]


def _stated(path: Path) -> list[Point]:
    with files.open_text(path) as file:
        if not _MARKS.search(file.read(_HEAD)):
            return []
    text = files.read_text(path, MAX_CHARACTERS).strip(" \t\n\ufeff\x1a")
    try:
        if text.startswith(("{", "[")):
            found = [point for document in _documents(text) for point in _recognise(document)]
        else:
            found = [point | _settings_beside(path) for point in aiperf.parse_csv(text, path)]
    except (AttributeError, TypeError, RecursionError, csv.Error) as error:
        raise ValueError(f"its layout is unknown: {error}") from None
    return [{name: value for name, value in p.items() if value is not None} for p in found]


def _documents(text: str) -> Iterator[Any]:
    """Parse one JSON document, a list of them, or several in a row (from `--append-result`)."""
    decoder, gap, place = json.JSONDecoder(), re.compile(r"\s*"), 0
    while place < len(text):
        document, place = decoder.raw_decode(text, place)
        yield from document if isinstance(document, list) else [document]
        place = space.end() if (space := gap.match(text, place)) else place


def _recognise(document: Any) -> list[Point]:
    """Each parser returns nothing unless the document has the fields that its tool writes."""
    if not isinstance(document, dict):
        return []
    return bench_serving.parse(document) or aiperf.parse(document) or guidellm.parse(document)


def _settings_beside(path: Path) -> Point:
    """The settings of a CSV file, from the JSON export of the same run."""
    with suppress(ValueError, OSError):
        for twin in _stated(path.with_suffix(".json")) if path.suffix != ".json" else ():
            return {name: twin.get(name) for name in _SETTINGS}
    return {}
