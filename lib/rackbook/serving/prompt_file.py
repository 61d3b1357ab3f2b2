"""Reading the user's file of prompts. Client processes read a plain copy, to stay small."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from rackbook.errors import UsageError
from rackbook.inputs import files
from rackbook.inputs.paths import expand_user
from rackbook.serving.worker.prompts import Prompt

MAX_LINES = 1_000_000
MAX_BYTES = 1 << 30  # each client process holds them all

_TEXT_KEYS = ("prompt", "text", "text_input", "input")
_LENGTH_KEYS = ("output_tokens", "max_tokens", "max_completion_tokens", "output_length")


@contextmanager
def plain_copy(path: Path) -> Iterator[str]:
    """Yield the name of a private temporary file that has one Prompt per line, as JSON."""
    with NamedTemporaryFile("w", encoding="utf-8", prefix="rackbook-prompts-") as copy:
        copy.writelines(json.dumps(prompt, ensure_ascii=False) + "\n" for prompt in read(path))
        copy.flush()
        yield copy.name


def read(path: Path, most: int = MAX_LINES) -> list[Prompt]:
    """Read the first `most` prompts of a JSON Lines file."""
    with files.reading(path), files.open_text(expand_user(path)) as text:
        if expand_user(path).stat().st_size > MAX_BYTES:
            raise UsageError("the file is over 1 GiB, which is the limit. Shorten it with `head`.")
        lines = ((number, line.strip(" \t\n\ufeff\x1a")) for number, line in enumerate(text, 1))
        filled = islice(((number, line) for number, line in lines if line), most)
        found = [_parse(line, f"{path}, line {number}") for number, line in filled]
    if not found:
        raise UsageError(f'{path} is empty. Write one line per prompt, like {{"prompt": "..."}}.')
    return found


def _parse(line: str, place: str) -> Prompt:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()  # half of a surrogate pair cannot be sent
    except (ValueError, RecursionError):
        hint = " (`jq -c '.[]'` converts a JSON list)" * line.startswith("[")
        raise UsageError(f"{place} is not JSON. Write one object per line{hint}.") from None
    record = record if isinstance(record, dict) else {"prompt": record}
    if isinstance(record.get("body"), dict):  # a line of OpenAI's batch format
        record = record["body"]
    text = next((record[key] for key in _TEXT_KEYS if record.get(key)), None)
    messages = record.get("messages")
    if messages is None and isinstance(text, str):
        messages = [{"role": "user", "content": text}]
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise UsageError(f'{place} needs a "prompt" string, or "messages" that each have a role.')
    length = next((record[key] for key in _LENGTH_KEYS if key in record), None)
    if length is not None and not re.fullmatch(r"[1-9]\d{0,6}(\.0)?", str(length)):
        raise UsageError(f"{place}: {length!r} is not a number of output tokens, such as 150.")
    return Prompt(messages, length and int(float(length)))


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message
