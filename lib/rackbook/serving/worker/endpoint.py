"""A deployment's URL, headers and request body, and the secrets in them."""

import base64
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, quote, quote_plus, unquote, unquote_plus, urlsplit

from rackbook.errors import UsageError
from rackbook.inputs.values import pairs
from rackbook.record.secrets import HIDDEN, tokens_in

_ROUTES = {"chat": "/chat/completions", "completions": "/completions"}
_NAMED = re.compile(r"(?:([\w.+ -]+)=)?(.*)", re.S)
_HEADER = re.compile(r"([\w-]+)\s*[:=]\s*([^\x00-\x1f\x7f]*)", re.ASCII)
_VARIABLE = re.compile(r"\$\{\w+\}")
_SHORTEST_SECRET = 4


def parse_urls(value: Any) -> tuple[str, ...]:
    """Normalize each item to `URL` or `NAME=URL`. Errors omit the URL, which may hold a token."""
    if isinstance(value, Mapping):
        value = [f"{name}={url}" for name, url in value.items()]
    items = value if isinstance(value, list | tuple) else str(value).strip("[] ").split(",")
    urls = []
    for name, url in (_split_name(str(item).strip(" \t\n\"'")) for item in items):
        url = url if "://" in url else f"http://{url}"
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or re.search(r"\s", url):
            raise UsageError("expected a URL such as http://HOST:8000, or one=URL,other=URL.")
        urls.append(f"{name}={url}" if name else url)
    names = [_split_name(url)[0] or url for url in urls]
    if len(set(names)) < len(names):
        raise UsageError("a deployment is given twice. Use different names: one=URL,other=URL.")
    return tuple(urls)


def _split_name(item: str) -> tuple[str, str]:
    match = _NAMED.fullmatch(item)
    assert match
    return (match[1] or "").strip(), match[2].strip()


def parse_headers(value: Any) -> dict[str, str]:
    """Parse a mapping, or comma-separated `Name: value` or `Name=value` pairs."""
    if isinstance(value, Mapping) or str(value).lstrip().startswith("{"):
        value = [f"{name}: {item}" for name, item in pairs(value).items()]
    items = re.split(r"[,\n]\s*(?=[\w-]+\s*[:=])", value) if isinstance(value, str) else value
    matches = [_HEADER.fullmatch(str(item).strip()) for item in items]
    if not all(matches):
        raise UsageError("expected single-line headers such as X-Team: search, X-Key: ${MY_KEY}.")
    return {match[1]: match[2] for match in matches if match}


@dataclass(frozen=True)
class Endpoint:
    """What a client process needs to know about one deployment. It holds secrets: never save it."""

    name: str
    base: str  # the URL through /v1, without the login, and with any ${VARIABLE} unexpanded
    api: str
    query: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: list[str] = field(default_factory=list, repr=False)
    model: str | None = None
    body: dict[str, Any] = field(default_factory=dict, repr=False)
    refused: list[str] = field(default_factory=list)  # optional fields that the server rejects
    keep_alive: bool = True
    sends_finish_reason: bool = False

    def url(self, route: str | None = None) -> str:
        url = self.base + (route or _ROUTES[self.api]) + (self.query and f"?{self.query}")
        return _expanded(url)

    def request(self, prompt: Any, output_tokens: int) -> dict[str, Any]:
        """The body of one request. A field that the user set to null is left out."""
        body = {
            "model": self.model,
            "messages" if self.api == "chat" else "prompt": prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": output_tokens,
            "min_tokens": output_tokens,
            "ignore_eos": True,
        }
        if "max_tokens" in self.refused:
            body["max_completion_tokens"] = output_tokens
        body |= dict.fromkeys(self.refused) | self.body
        return {name: value for name, value in body.items() if value is not None}

    def redact(self, text: str) -> str:
        """Hide the secrets in a server's message, which may echo them, and cut it to one line."""
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        return " ".join(text.split())[:300]


def locate(
    item: str, api: str, headers: Mapping[str, str], body: dict[str, Any], key: str
) -> Endpoint:
    """Create an Endpoint from the URL of a server's root, of its /v1, or of the full route."""
    name, url = _split_name(item)
    parts = urlsplit(url)
    host, path = parts.netloc.rpartition("@")[2], parts.path.rstrip("/")
    if routed := next((kind for kind, route in _ROUTES.items() if path.endswith(route)), None):
        api, path = routed, path.removesuffix(_ROUTES[routed])
    elif not re.search(r"/v\d", path):
        path += "/v1"
    sent = _authorization(parts, key)
    sent |= {header.title(): _expanded(text) for header, text in headers.items()}
    if not all(text.isascii() and text.isprintable() for text in sent.values()):
        raise UsageError("the API key or a header has a line break or non-ASCII text. Retype it.")
    private = [*sent.values(), *(text.rpartition(" ")[2] for text in sent.values())]
    private += map(_expanded, _VARIABLE.findall(" ".join([url, *headers.values()])))
    private += [parts.password or parts.username or "", *tokens_in(url)]
    private += [pair.split("=", 1)[-1] for pair in parts.query.split("&")]
    base = f"{parts.scheme}://{host}{path}"
    return Endpoint(name or host, base, api, parts.query, sent, _spellings(private), body=body)


def _authorization(parts: SplitResult, key: str) -> dict[str, str]:
    if parts.username is not None:
        login = _expanded(unquote(f"{parts.username}:{parts.password or ''}"))
        return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
    return {"Authorization": f"Bearer {key.strip()}"} if key.strip() else {}


def _expanded(text: str) -> str:
    """Replace each `${NAME}` with that environment variable, so batch scripts hold no secret."""

    def value(variable: re.Match[str]) -> str:
        if (name := variable[0][2:-1]) not in os.environ:
            raise UsageError(f"the environment variable {name} is not set. Export it.")
        return os.environ[name].strip()

    return _VARIABLE.sub(value, text)


def _spellings(secrets: list[str]) -> list[str]:
    """Each secret as a server might echo it (plain, URL-encoded or in JSON), longest first."""
    plain = {decode(secret) for secret in secrets for decode in (str, unquote, unquote_plus)}
    spellings = {
        spelling
        for text in plain
        if len(text) >= _SHORTEST_SECRET
        for escaped in [json.dumps(text)[1:-1]]
        for spelling in (text, quote(text), quote_plus(text), escaped, escaped.replace("/", r"\/"))
    }
    return sorted(spellings, key=len, reverse=True)
