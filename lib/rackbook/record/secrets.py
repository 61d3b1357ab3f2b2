"""Keeping secrets out of a run folder, which is made to be shared."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rackbook.record.folder import Folder, whole

HIDDEN = "[hidden]"

_WORDS = "token|secret|password|passwd|passphrase|credentials?|authorization|cookie|jwt|apikey"
_SECRET_NAME = re.compile(
    rf"(?:^|[_-])(?:{_WORDS})(?:$|[_-])|(?:[_-]key|[_-]auth|[_-]pass|password|token)$", re.I
)
_IN_URL = re.compile(
    r"(?<=://)[^/\s@\"']+(?=@)"
    rf"|([?&][\w-]{{0,30}}(?:{_WORDS}|key|sig|signature|auth|code|pass|pwd)=)[^&\s\"'<]+",
    re.I,
)
_REFERENCE = re.compile(r"(\w+ )?\$\{\w+\}")  # `Bearer ${KEY}` names a secret, and is none
# Replacing a short value, such as `true`, wherever it stands would damage the results.
_SHORTEST = 8


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


class Secrets:
    """The values of variables and parameters with a secret's name, and credentials in URLs."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        given = {value for value in _secret_values(parameters) if len(value) >= 4}
        inherited = {value for value in _secret_values(os.environ) if len(value) >= _SHORTEST}
        # A folder's name, as in HF_TOKEN_PATH, may also be part of the run's own paths.
        values = {value for value in given | inherited if not os.path.isdir(value)}  # noqa: PTH112
        self._values = sorted(values - {HIDDEN}, key=len, reverse=True)

    def hide(self, value: Any) -> Any:
        """Text, or JSON data, with every secret replaced."""
        if isinstance(value, dict):
            return {key: self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        for secret in self._values:
            value = value.replace(secret, HIDDEN)
        if "://" in value:
            value = _IN_URL.sub(lambda match: (match[1] or "") + HIDDEN, value)
        return value

    def hide_in_logs(self, folder: Folder) -> None:
        """Rewrite the logs, which other processes wrote, where they hold a secret."""
        for log in folder.logs.glob("*.log"):
            if any(self.hide(block) != block for block in _blocks(log)):
                with whole(log) as path, path.open("w", errors="surrogateescape") as clean:
                    clean.writelines(map(self.hide, _blocks(log)))


def _blocks(log: Path) -> Iterator[str]:
    with log.open(errors="surrogateescape") as text:
        while lines := text.readlines(1 << 20):
            yield "".join(lines)


def _secret_values(values: Mapping[str, Any], all_secret: bool = False) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value, all_secret=name == "headers")
        elif not isinstance(value, str) or _REFERENCE.fullmatch(value):
            continue
        elif is_secret(str(name)) or (
            len(value) >= _SHORTEST and (all_secret or name == "headers")
        ):
            yield value  # nobody can tell a secret header by its name
        elif name == "url" and "://" not in value:
            yield from (m[0].removeprefix(m[1] or "") for m in _IN_URL.finditer(f"://{value}"))
