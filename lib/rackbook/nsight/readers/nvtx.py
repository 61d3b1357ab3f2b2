"""The NVTX ranges of an nsys export, and the payloads that some of them carry."""

import json
import struct
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pandas as pd

from rackbook.nsight.readers.database import Database
from rackbook.nsight.readers.names import without_serial
from rackbook.nsight.readers.trace import Events, Ints, ints

TABLE = "NVTX_EVENTS"
IS_RANGE = "eventType IN (59, 60, 70, 71)"  # push/pop and start/end, live and from a text file
_IS_DOMAIN = "eventType = 75"
_MAX_NUMBERED = 200_000  # ranges per file. Above this, PyTorch's serial numbers are removed.

_HEADER = struct.Struct("<4Q")  # domain, schema, the struct's size and its offset
# The integer types among NVTX_PAYLOAD_ENTRY_TYPE_* in nvToolsExtPayload.h.
_FORMATS = {**dict(enumerate("bBhHiIqQqQbBhHiIqQ", start=1)), 22: "Q"}


def pid(column: str) -> str:
    return f"(({column} >> 24) & 0xFFFFFF)"


def pids(threads: Ints) -> Ints:
    return (threads >> 24) & 0xFFFFFF


def ranges(db: Database) -> Events:
    """All ranges, named `domain:text` or just `text`. An open range ends with the capture."""
    start, end, thread, domain, text_id = db.columns(
        TABLE, "start", "end", "globalTid", "domainId", "textId", where=IS_RANGE
    )
    if not len(start):
        return Events()
    last = max(filter(None, next(db.rows(TABLE, "max(start)", "max(end)"))), default=0)
    is_open, is_real = end < 0, np.ones(len(start), bool)
    # When --duration expires, nsys ends open ranges with the machine's uptime as their end time.
    for length, stopped in db.rows("ANALYSIS_DETAILS", "duration", "stopTime"):
        if length and start.min() < length < (stopped or 0) and stopped in end:
            is_open, is_real, last = is_open | (end > length), start <= length, length
    tidy = without_serial if len(start) > _MAX_NUMBERED else str
    texts: dict[str, int] = {}
    inline = db.rows(TABLE, "text", where=IS_RANGE)
    text = ints(texts.setdefault(tidy(words or ""), len(texts)) for (words,) in inline)
    registered, distinct = pd.factorize(text_id)
    known = ints(texts.setdefault(db.string(index), len(texts)) for index in distinct.tolist())
    text = np.where(text_id >= 0, known[registered], text)

    created = db.rows(TABLE, pid("globalTid"), "domainId", "textId", "text", where=_IS_DOMAIN)
    domains = {(p, d): f"{db.string(index) or name}:" for p, d, index, name in created}
    process = pids(thread)
    place, places = pd.factorize(process << 32 | domain.clip(0, 0xFFFFFFFF))
    prefixes = [domains.get(divmod(each, 1 << 32), "") for each in places.tolist()]
    words = list(texts)

    def label(key: int) -> str:
        return prefixes[key // len(words)] + words[key % len(words)]

    keys = place * len(words) + text
    more = {"pid": process, "is_open": is_open.astype(np.int64)}
    return Events.labelled(start, np.where(is_open, last, end), keys, label, **more)[is_real]


class Payloads:
    """Decodes payloads with the export's own schemas, because NCCL versions differ in layout."""

    def __init__(self, db: Database) -> None:
        self._fields: dict[tuple[int, int], dict[str, tuple[str, int]]] = defaultdict(dict)
        columns = ("domainId", "schemaId", "name", "type", "offset")
        for domain, schema, name, kind, offset in db.rows("NVTX_PAYLOAD_SCHEMA_ENTRIES", *columns):
            if kind in _FORMATS:
                self._fields[domain, schema][name] = (f"<{_FORMATS[kind]}", offset or 0)

    def decode(self, blob: bytes | None, text: str | None) -> dict[str, int]:
        """Prefer the blob, because nsys leaves the JSON empty for some of NCCL's reductions."""
        with suppress(struct.error, TypeError, OverflowError):
            domain, schema, _, start = _HEADER.unpack_from(blob or b"")
            if fields := self._fields.get((domain, schema)):
                return {
                    name: struct.unpack_from(form, blob or b"", start + offset)[0]
                    for name, (form, offset) in fields.items()
                }
        with suppress(ValueError, AttributeError):
            return {k: v for k, v in json.loads(text or "{}").items() if isinstance(v, int)}
        return {}
