"""Parsing the server-sent events of one streamed response into times and counts."""

import re
from typing import Any

import orjson

BURST_S = 0.0003  # no engine decodes this fast, so closer chunks were delivered together
_MAX_EVENT_BYTES = 16 << 20
# "timeout" and "cancelled" are TensorRT-LLM's and Dynamo's.
_FAILED_REASONS = ("error", "abort", "timeout", "cancelled")
_FULL = re.compile(r"queue|overload|busy|capacity|too many|no slot", re.I)


class StreamError(Exception):
    """A failed request. `kind` goes into the `error` column of the requests table."""

    def __init__(
        self, kind: str, message: str, status: Any = None, retry_after_s: float | None = None
    ) -> None:
        super().__init__(message)
        self.kind, self.retry_after_s = kind, retry_after_s or 0
        # Dynamo refuses with 529, and SGLang with 503. But 503 can also mean that a server is down.
        says_full = retry_after_s is not None or bool(_FULL.search(message))
        self.is_refusal = status in (429, 529) or (status == 503 and says_full)


class Stream:
    """An incremental parser, which accepts bytes split anywhere. Failures raise a StreamError."""

    def __init__(self) -> None:
        self.first = self.last = 0.0  # when the first and the last generated text arrived
        self.ended = 0.0  # when the last choice arrived, which may hold a token without text
        self.pieces: list[str] = []  # the text of each chunk, which may hold several tokens
        self.bursts = 0
        self.shows_reasoning = False
        self.usage: dict[str, Any] = {}
        self.finish_reason: str | None = None
        self.done = False
        self._closing = False  # a final chunk has arrived (some servers send no [DONE])
        self._rest = self._data = b""  # an unfinished line, and an unfinished event
        self._comments: list[bytes] = []  # of the unfinished event
        self._after_return = self._is_error = False

    def feed(self, data: bytes, now: float) -> None:
        if self._after_return or b"\r" in data:
            data, self._after_return = data.removeprefix(b"\n" * self._after_return), data[-1] == 13
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line or self._data or self._is_error or self._comments:
                self._line(line, now)
        if len(self._rest) + len(self._data) > _MAX_EVENT_BYTES:
            raise StreamError("bad-stream", "an event is over 16 MiB long")

    def close(self, now: float) -> None:
        """Call at the end of the body. Raises a StreamError if the stream is truncated or empty."""
        ended = self.done or self._closing
        try:
            self.feed(b"\n\n", now)
        except StreamError as error:
            if ended or error.kind != "bad-stream":
                raise
        if not (self.done or self._closing):
            raise StreamError("truncated", "the stream ended before its last chunk")
        if not self.pieces:
            raise StreamError("empty", "the stream contained no text")

    def _line(self, line: bytes, now: float) -> None:
        name, _, value = line.partition(b":")
        if name in (b"data", b"\xef\xbb\xbfdata"):
            self._data += value
            try:
                event = orjson.loads(self._data)
            except orjson.JSONDecodeError:
                if self._data.strip() == b"[DONE]":
                    self.done, self._data = True, b""
                return  # an event may continue on the next line
            self._data = b""
            self._event(event, now)
        elif name == b"event":
            self._is_error = value.strip() == b"error"
        elif name == b"error":  # older llama.cpp
            raise StreamError("error-event", value.decode(errors="replace"))
        elif not line:
            text, self._data = self._data.decode(errors="replace").strip(), b""
            if self._is_error:  # Dynamo sends no data, and puts the message in a comment
                text = text or b" ".join(self._comments).decode(errors="replace")
                raise StreamError("error-event", text or "an error event without a message")
            if text:
                raise StreamError("bad-stream", text)
            self._comments.clear()
        elif not name:
            self._comments = [*self._comments[-9:], value.strip()]

    def _event(self, event: Any, now: float) -> None:
        try:
            if self._is_error or event.get("error") or event.get("object") == "error":
                raise StreamError("error-event", error_message(event), _error_code(event))
            choices = event.get("choices")
            if usage := event.get("usage"):
                self.usage = dict(usage)
                self._closing |= not choices
            if choices:
                self._choice(choices[0], now)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise StreamError("bad-stream", orjson.dumps(event).decode()) from None

    def _choice(self, choice: dict[str, Any], now: float) -> None:
        delta = choice.get("delta") or {}
        # Reasoning counts as a token. A chunk that holds only the role does not.
        text = delta.get("content") or choice.get("text")
        if not text and (text := delta.get("reasoning_content") or delta.get("reasoning")):
            self.shows_reasoning = True
        if text := text or delta.get("refusal") or _calls_text(delta):
            if not self.pieces:
                self.first = now
            self.bursts += not self.pieces or now - self.last > BURST_S
            self.pieces.append(str(text))
            self.last = now
        if not self.finish_reason:
            self.ended = now
        if reason := choice.get("finish_reason"):
            self.finish_reason, self._closing = str(reason), True
            if isinstance(reason, dict):  # Dynamo: {"error": "the message"}
                raise StreamError("error-event", error_message(reason))
            if reason in _FAILED_REASONS:
                raise StreamError("error-event", f"the server ended the response with {reason!r}")


def _calls_text(delta: dict[str, Any]) -> str:
    functions = (call.get("function") or {} for call in delta.get("tool_calls") or ())
    return "".join(f"{it.get('name') or ''}{it.get('arguments') or ''}" for it in functions)


def _error_code(event: Any) -> Any:
    """vLLM, SGLang and llama.cpp put an HTTP status in an error event, after answering 200."""
    details = event.get("error", event) if isinstance(event, dict) else None
    return details.get("code") if isinstance(details, dict) else None


def error_message(body: Any) -> str:
    """Extract the message from the body of an error. Servers use different keys for it."""
    if isinstance(body, bytes):
        try:
            body = orjson.loads(body)
        except orjson.JSONDecodeError:
            return str(body.decode(errors="replace"))
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and body.get(key):
            return error_message(body[key])
    return body if isinstance(body, str) else orjson.dumps(body).decode()
