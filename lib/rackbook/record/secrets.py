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
# Alone, these can also name a method, as in `auth = "none"`, so only a long value is a secret.
_MAYBE_SECRET_NAME = re.compile(r"auth(entication)?|bearer|pass|signature", re.I)
_IN_URL = re.compile(
    r"(?<=://)[^/\s@\"']+(?=@)"
    rf"|([?&][\w-]{{0,30}}(?:{_WORDS}|key|sig|signature|auth|code|pass|pwd)=)[^&\s\"'<]+",
    re.I,
)
_URL_NAME = re.compile(r"(?:^|_)(?:url|uri|endpoint|webhook)s?$", re.I)
# Elsewhere in a URL a token has no name, only its look: a vendor's prefix, a UUID, or a long
# run of letters and digits. Models' and deployments' names have hyphens between short words.
_LIKE_A_TOKEN = re.compile(
    r"^(sk|hf|nvapi|gsk|xai|key|tok|token)[_-][\w-]{8}|[\da-f]{8}(-[\da-f]{4}){3}-"
    r"|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}",
    re.I,
)
_A_KEY = re.compile(r"(sk|hf|nvapi|gsk|xai)[_-][\w-]*[A-Za-z\d]{20}")
_AFTER_SCHEME = re.compile(r"\b(?:bearer|basic) +([^\s,$]{8,})", re.I)
_VARIABLE = re.compile(r"[A-Za-z_]\w{0,60}")
_REFERENCE = re.compile(r"(\w*[ :])?\$\{\w+\}")  # `Bearer ${KEY}` names a secret, and is none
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
            value = _IN_URL.sub(_hidden, value)
        return value

    def hide_in_logs(self, folder: Folder) -> None:
        """Rewrite the logs, which other processes wrote, where they hold a secret."""
        for log in folder.logs.glob("*.log"):
            if any(self.hide(block) != block for block in _blocks(log)):
                with whole(log) as path, path.open("w", errors="surrogateescape") as clean:
                    clean.writelines(map(self.hide, _blocks(log)))


def _hidden(match: re.Match[str]) -> str:
    name = match[1] or ""
    return match[0] if _REFERENCE.fullmatch(match[0].removeprefix(name)) else name + HIDDEN


def _blocks(log: Path) -> Iterator[str]:
    with log.open(errors="surrogateescape") as text:
        while lines := text.readlines(1 << 20):
            yield "".join(lines)


def _secret_values(value: Any, name: str = "", is_private: bool = False) -> Iterator[str]:
    """`is_private` is true below a key such as `headers` or `auth`, where any name may be used."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)  # clientSecret
    is_private |= name == "headers" or is_secret(name) or bool(_MAYBE_SECRET_NAME.fullmatch(name))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secret_values(item, str(key), is_private)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secret_values(item, name, is_private)
    elif isinstance(value, str) and not _REFERENCE.fullmatch(value):
        if name.endswith("_env") and is_secret(name.removesuffix("_env")):
            # It names a variable, unless the key itself was pasted there.
            key = os.environ.get(value, "") if _VARIABLE.fullmatch(value) else value
            yield from [key] if len(key) >= _SHORTEST else []
        if is_secret(name) or (is_private and len(value) >= _SHORTEST) or _is_key(name, value):
            yield value
            yield from _AFTER_SCHEME.findall(value)
        elif _URL_NAME.search(name):
            yield from tokens_in(value)


def _is_key(name: str, value: str) -> bool:
    return bool(_A_KEY.match(value) or (name.lower() == "key" and _LIKE_A_TOKEN.search(value)))


def tokens_in(url: str) -> Iterator[str]:
    """Those secrets of a URL that have to be searched for by their value."""
    if "://" not in url:  # so `hide` would not know it for one
        found = (match[0].removeprefix(match[1] or "") for match in _IN_URL.finditer(f"://{url}"))
        yield from (secret for secret in found if not _REFERENCE.fullmatch(secret))
    after_host = url.split("://", 1)[-1].partition("/")[2]
    yield from filter(_LIKE_A_TOKEN.search, re.split(r"[/?&=,#\s]", after_host))
