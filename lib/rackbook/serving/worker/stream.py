"""Parsing the server-sent events of one streamed response into times and counts."""

from typing import Any

import orjson

_BURST_S = 0.0003  # no engine decodes this fast, so closer chunks were delivered together
_MAX_EVENT_BYTES = 16 << 20


class StreamError(Exception):
    """A failed request. `kind` goes into the `error` column of the requests table."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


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
        self._after_return = self._is_error = False

    def feed(self, data: bytes, now: float) -> None:
        if self._after_return or b"\r" in data:
            data, self._after_return = data.removeprefix(b"\n" * self._after_return), data[-1] == 13
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line or self._data:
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
            if text:
                raise StreamError("error-event" if self._is_error else "bad-stream", text)

    def _event(self, event: Any, now: float) -> None:
        try:
            if self._is_error or event.get("error") or event.get("object") == "error":
                raise StreamError("error-event", error_message(event))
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
            self.bursts += not self.pieces or now - self.last > _BURST_S
            self.pieces.append(str(text))
            self.last = now
        if not self.finish_reason:
            self.ended = now
        if reason := choice.get("finish_reason"):
            self.finish_reason, self._closing = str(reason), True
            if reason in ("error", "abort"):
                raise StreamError("error-event", f"the server ended the response with {reason!r}")


def _calls_text(delta: dict[str, Any]) -> str:
    functions = (call.get("function") or {} for call in delta.get("tool_calls") or ())
    return "".join(f"{it.get('name') or ''}{it.get('arguments') or ''}" for it in functions)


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
