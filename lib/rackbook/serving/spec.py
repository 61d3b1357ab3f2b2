"""What to measure, and where."""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from rackbook.errors import UsageError
from rackbook.inputs.spec import FieldError, convert_fields
from rackbook.inputs.units import parse_share
from rackbook.inputs.values import Files, Unquoted, between, convert, pairs, split
from rackbook.serving import endpoint, prompts

MAX_POINTS = 100
MAX_REQUESTS = 1_000_000  # at one point
ROUND_S = 5  # an open loop has no users to count, so its round is this many seconds of arrivals
KEY_VARIABLE = "OPENAI_API_KEY"

_OWN_FIELDS = ("model", "messages", "prompt", "stream")


class Load(NamedTuple):
    """One point of a sweep: so many users in a closed loop, or so many arrivals a second."""

    concurrency: int | None = None
    rate: float | None = None

    def requests_in(self, rounds: int) -> int:
        return rounds * (self.concurrency or math.ceil(ROUND_S * (self.rate or 0)))


def _positive(value: Any) -> float:
    number: float = convert(value, float)
    if number <= 0:
        raise UsageError(f"{value!r} is not above zero.")
    return number


def _milliseconds(value: Any) -> float:
    match = re.fullmatch(r"(.+?) ?(ms|s)?", str(value).strip())
    return _positive(match and match[1]) * (1000 if match and match[2] == "s" else 1)


def _share(value: Any) -> float:
    return 0.0 if re.fullmatch(r"0+(\.0*)?%?", str(value).strip()) else parse_share(value)


def _gpus(value: Any) -> int | dict[str, int]:
    check = between(1, 100_000)
    if not isinstance(value, Mapping) and not re.search("[={]", str(value)):
        if len(split(value)) > 1:
            raise UsageError("say which deployment has which, as in one=8,other=16.")
        return check(value)
    named = pairs(value if "{" in str(value) else split(value))
    return {name: check(number) for name, number in named.items()}


def _body(value: Any) -> dict[str, Any]:
    given = _typed(Unquoted(value) if isinstance(value, str) else value)
    fields = pairs(given)
    if not isinstance(given, Mapping) and not str(given).lstrip().startswith("{"):  # A=1,B=x
        fields = {name: _typed(Unquoted(item)) for name, item in fields.items()}
    if own := [name for name in _OWN_FIELDS if name in fields]:
        raise UsageError(f"the client sets {own[0]!r} itself. Leave it out.")
    if fields.get("n", 1) != 1:
        raise UsageError("n must be 1: several answers in one stream have no inter-token latency.")
    return fields


def _typed(value: Any) -> Any:
    """Unquoted text that spells JSON, as that JSON. What came with a type keeps it."""
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, Unquoted):
        with suppress(ValueError):
            spelled = {"True": "true", "False": "false"}.get(value, value)
            return json.loads(spelled, parse_constant=str)
    return value


def _prompt_file(value: Any) -> str:
    prompts.read(Path(value), most=1_000)  # a quick look; the client reads it all
    return str(value)


Tokens = Annotated[int, between(1, 10_000_000)]
Limit = Annotated[float, _milliseconds]


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Loads on one or more deployments. The notebook's parameters cell explains each field."""

    url: Annotated[tuple[str, ...], endpoint.parse_urls] | None = None
    model: str | None = None
    gpus: Annotated[int | dict[str, int], _gpus] | None = None
    results: Files | None = None
    concurrency: tuple[Annotated[int, between(1, 65_536)], ...] = (1, 2, 4)
    rate: tuple[Annotated[float, _positive], ...] | None = None
    requests: Annotated[int, between(1, MAX_REQUESTS)] | None = None
    rounds: Annotated[int, between(1, 10_000)] = 2
    warmup: Annotated[int, between(0, 1_000)] = 1
    input_tokens: Tokens = 32
    output_tokens: Tokens = 8
    shared_prefix: Annotated[float, _share] = 0
    prompts: Annotated[str, _prompt_file] | None = None
    max_ttft_ms: Limit | None = 2000
    max_itl_ms: Limit | None = 200
    api: Literal["chat", "completions"] = "chat"
    ignore_eos: bool = True
    body: Annotated[dict[str, Any], _body] | None = None
    headers: Annotated[dict[str, str], endpoint.parse_headers] | None = None
    api_key_env: str | None = KEY_VARIABLE
    tokenizer: str | None = None
    clients: Annotated[int, between(1, 256)] | None = None

    def __post_init__(self) -> None:
        convert_fields(self)
        loads = self.loads()
        field = "rate" if self.rate else "concurrency"
        if not 1 <= len(loads) <= MAX_POINTS:
            raise FieldError(field, f"it takes 1 to {MAX_POINTS} values, such as 1,8,32.")
        if max(self.measured(loads[-1]), loads[-1].requests_in(self.warmup)) > MAX_REQUESTS:
            raise FieldError(field, f"the limit is {MAX_REQUESTS:,} requests at one point.")
        if self.prompts and self.shared_prefix:
            raise FieldError("shared_prefix", "it shapes synthetic prompts, not those of a file.")
        # The value is not repeated, since it may be the key itself.
        if self.api_key_env not in (None, KEY_VARIABLE, *os.environ):
            raise FieldError(
                "api_key_env", "no such variable is set. Export the key, and give its name here."
            )

    def loads(self) -> list[Load]:
        """The points, lightest first."""
        if self.rate:
            return [Load(rate=rate) for rate in sorted(set(self.rate))]
        return [Load(concurrency=users) for users in sorted(set(self.concurrency))]

    def measured(self, load: Load) -> int:
        return self.requests or load.requests_in(self.rounds)
