"""One timed request to an OpenAI-compatible server."""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from time import monotonic, time
from typing import Any

import aiohttp
import orjson

from rackbook.serving.worker.endpoint import Endpoint
from rackbook.serving.worker.prompts import Prompt
from rackbook.serving.worker.stream import Stream, StreamError, error_message

Row = dict[str, Any]

_CONNECT_S = 10
_IDLE_S = 1.5  # servers close an idle connection after two seconds or more
_MAX_BODY_BYTES = 4 << 20
_SPARE_CHUNKS = 4096  # allowed beyond the requested tokens, before a stream counts as endless


class Client:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint, self._timeout = endpoint, timeout
        self._connections = 0
        trace = aiohttp.TraceConfig()
        trace.on_connection_create_start.append(self._note_connection)
        reuse: dict[str, Any] = {"force_close": True}
        if endpoint.keep_alive:
            reuse = {"keepalive_timeout": _IDLE_S}
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, **reuse),  # the default limit is 100
            timeout=aiohttp.ClientTimeout(),
            trace_configs=[trace],
            cookie_jar=aiohttp.DummyCookieJar(),  # a cookie would pin every user to one replica
            headers={
                "Content-Type": "application/json",
                "Accept-Encoding": "identity",  # compression would delay tokens
                **endpoint.headers,
            },
        )

    async def _note_connection(self, *_: object) -> None:
        self._connections += 1

    async def models(self) -> Row:
        """Return the server's model names or an error, and whether a connection was reused."""
        before = self._connections
        url = self.endpoint.url("/models")
        timeout = aiohttp.ClientTimeout(min(self._timeout, 3 * _CONNECT_S), connect=_CONNECT_S)
        try:
            async with self.session.get(url, allow_redirects=False, timeout=timeout) as response:
                await _raise_for_status(response)
                listed = orjson.loads(await _read(response))["data"]
                answer: Row = {"models": [str(model["id"]) for model in listed]}
        except (StreamError, aiohttp.ClientError, OSError) as error:
            answer = self._failure(error)
        except (ValueError, LookupError, TypeError, AttributeError):
            answer = {"models": []}
        return answer | {"reused": self._connections == before}

    async def send(self, prompt: Prompt, due: float | None = None) -> Row:
        """Time one request from when it was `due`, so that a late start does not hide queueing.

        If the server refused to start the request, the row has `retry_after_s`, which may be 0.
        """
        endpoint, asked = self.endpoint, prompt.output_tokens or 1
        content = prompt.messages if endpoint.api == "chat" else prompt.text
        body = orjson.dumps(endpoint.request(content, asked))
        stream, sent = Stream(), monotonic()
        start = due or sent
        row: Row = {"start_s": start, "late_ms": (sent - start) * 1e3, "asked_output_tokens": asked}
        try:
            await self._receive(body, stream, 2 * asked + _SPARE_CHUNKS)
        except (StreamError, aiohttp.ClientError, OSError) as error:
            if isinstance(error, StreamError) and error.is_refusal and not stream.pieces:
                row["retry_after_s"] = error.retry_after_s
            return row | self._failure(error) | {"end_s": monotonic(), "chunks": len(stream.pieces)}
        details = stream.usage.get("prompt_tokens_details")
        reasoning = _count(stream.usage.get("completion_tokens_details"), "reasoning_tokens")
        reasoning = reasoning or _count(stream.usage, "reasoning_tokens") or 0  # older SGLang
        # Some servers stream reasoning as content. Then chunks outnumber the non-reasoning tokens.
        counted = _count(stream.usage, "completion_tokens") or 0
        shown = stream.shows_reasoning or len(stream.pieces) > counted - reasoning
        unseen = 0 if shown else reasoning
        # With ignore_eos, a response may end in special tokens, which take time but have no text.
        has_textless = counted - unseen > len(stream.pieces)
        last = max(stream.last, stream.ended) if has_textless else stream.last
        row |= {
            "end_s": monotonic(),
            "ttft_ms": (stream.first - start) * 1e3,
            "latency_ms": (last - start) * 1e3,
            "input_tokens": _count(stream.usage, "prompt_tokens") or None,
            "output_tokens": counted or None,
            "cached_tokens": _count(details, "cached_tokens"),
            "unseen_tokens": unseen,
            "chunks": len(stream.pieces),
            "bursts": stream.bursts,
            "finish_reason": stream.finish_reason and endpoint.redact(stream.finish_reason),
        }
        return row if row["output_tokens"] else row | {"text": "".join(stream.pieces)}

    async def _receive(self, body: bytes, stream: Stream, max_chunks: int) -> None:
        clock = asyncio.get_running_loop().time
        async with (
            asyncio.timeout(self._timeout) as deadline,
            self.session.post(self.endpoint.url(), data=body, allow_redirects=False) as response,
        ):
            await _raise_for_status(response)
            data = await response.content.readany()
            if data.lstrip().startswith((b"{", b"<")) and "stream" not in response.content_type:
                raise StreamError("not-streamed", error_message(data + await _read(response)))
            renewed = 0.0
            while data:
                stream.feed(data, monotonic())
                if stream.done:
                    break
                # Only text counts as progress. Resetting the timer for every chunk is too slow.
                if stream.last > renewed + self._timeout / 20:
                    renewed = stream.last
                    deadline.reschedule(clock() + self._timeout * 1.05)
                if len(stream.pieces) > max_chunks:
                    raise StreamError("bad-stream", "the response is far longer than max_tokens")
                data = await response.content.readany()
            stream.close(monotonic())
            # A front end may still send [DONE] after its engine dropped the request.
            if self.endpoint.sends_finish_reason and not stream.finish_reason:
                raise StreamError("truncated", "the stream ended without a finish reason")
            if self.endpoint.keep_alive:  # only a drained connection is reused
                deadline.reschedule(None)
                with suppress(aiohttp.ClientError, OSError):
                    async with asyncio.timeout(0.05):
                        await response.content.read()

    def _failure(self, error: Exception) -> Row:
        if isinstance(error, StreamError):
            kind, message = error.kind, str(error)
        elif isinstance(error, aiohttp.ClientSSLError):
            kind, message = "connect", f"TLS failed: {error.__cause__ or error}"
        elif isinstance(error, aiohttp.ClientConnectorError):
            known = (error.errno or 0) > 0
            kind, message = "connect", os.strerror(error.errno or 0) if known else str(error)
        elif isinstance(error, aiohttp.ConnectionTimeoutError):
            kind, message = "connect", f"no connection in {_CONNECT_S} s"
        elif isinstance(error, TimeoutError):
            kind, message = "timeout", f"no token arrived for {self._timeout:g} s"
        elif isinstance(error, aiohttp.ClientResponseError):
            kind, message = "bad-stream", f"the response is not HTTP: {error.message}"
        else:
            kind, message = "disconnected", "the connection closed before the response ended"
        return {"error": kind, "message": self.endpoint.redact(message)}


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if 300 <= response.status < 400:  # not followed, so the key goes to no other host
        raise StreamError("redirect", response.headers.get("Location", "").partition("?")[0])
    if response.status != 200:
        message, wait_s = error_message(await _read(response)), retry_after(response.headers)
        message += f" (retry after {wait_s:,g} s)" if wait_s else ""
        raise StreamError(f"http-{response.status}", message, response.status, wait_s)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that Retry-After asks for. It holds a number, or a date on the server's clock."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?", text):
        return float(text)
    until, now = parsedate_tz(text), parsedate_tz(headers.get("Date", ""))
    with suppress(ValueError, OverflowError):
        return until and max(0, mktime_tz(until) - (mktime_tz(now) if now else time()))
    return None


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < _MAX_BODY_BYTES and (data := await response.content.readany()):
        body += data
    return body


def _count(usage: Any, name: str) -> int | None:
    number = usage.get(name) if isinstance(usage, dict) else None
    return int(number) if isinstance(number, int | float) and 0 <= number < 1e9 else None
