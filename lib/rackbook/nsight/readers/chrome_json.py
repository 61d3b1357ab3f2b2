"""Decode a trace in Chrome's JSON format block by block, so that it is never in memory whole."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rackbook.inputs import files
from rackbook.nsight.readers.trace import UnreadableError

T = TypeVar("T")

MAX_CHARACTERS = 16 << 30
_BLOCK = 1 << 20
_MAX_PENDING = 64 << 20  # characters that hold no complete event
_EVENTS_BEGIN = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
_LAST_BOUNDARY = re.compile(r'.*\}\s*(,)\s*\{\s*"', re.DOTALL)
_TOO_LARGE = "it is over 16 GiB of JSON. Profile fewer steps"


class Event(msgspec.Struct, gc=False):
    """A tool that rewrote the trace may have changed the type of any value."""

    ph: Any = None
    cat: Any = None
    name: Any = ""
    tid: Any = None
    ts: Any = None
    dur: Any = 0
    args: msgspec.Raw = msgspec.Raw(b"null")  # not decoded, and keeps its whole block in memory


class Document(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    distributed_info: Any = None
    device_properties: Any = None
    base_time_nanoseconds: Any = None
    host_name: Any = msgspec.field(default=None, name="host_name")
    rackbook_node: Any = msgspec.field(default=None, name="rackbook_node")


def read(path: Path, take: Callable[[list[Event]], None]) -> Document:
    """Pass each block of events to `take`, and return the rest of the file."""
    with files.open_text(path) as file:
        text = file.read(4096)
        if not text.lstrip().startswith(("{", "[")):
            raise UnreadableError("it is not an nsys report, its SQLite export or a PyTorch trace")
        if path.stat().st_size > MAX_CHARACTERS:
            raise UnreadableError(_TOO_LARGE)
        while not (begin := _EVENTS_BEGIN.search(text)):
            if len(text) > _MAX_PENDING or not (block := file.read(len(text))):
                raise UnreadableError("it is JSON, but not a PyTorch trace")
            text += block
        head, text, size = text[: begin.end()], text[begin.end() :], 0
        while len(text) < _MAX_PENDING and (block := file.read(_BLOCK)):
            if (size := size + len(block)) > MAX_CHARACTERS:
                raise UnreadableError(_TOO_LARGE)
            events, text = _complete_events(text)
            take(events)
            text += block
    is_bare_list = head.strip() == "["
    try:
        whole = f'{{"traceEvents": [{text}}}' if is_bare_list else head + text
        document = _decode(whole, Document)
    except ValueError as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise UnreadableError(f"its JSON is truncated or damaged ({cause})") from None
    take(document.trace_events)
    return document


def _complete_events(text: str) -> tuple[list[Event], str]:
    """Split off the events before the last boundary between two events.

    What looks like a boundary may be inside an event or after the list. The text before it is then
    not valid JSON, so a wrong guess only delays the decoding until the next block.
    """
    if not (boundary := _LAST_BOUNDARY.match(text)):
        return [], text
    try:
        return _decode(f"[{text[: boundary.start(1)]}]", list[Event]), text[boundary.end(1) :]
    except ValueError:
        return [], text


def _decode(text: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:  # Kineto does not escape every name, and writes NaN
        return msgspec.json.decode(msgspec.json.encode(json.loads(text, strict=False)), type=kind)
