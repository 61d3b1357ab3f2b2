"""The parameters of a serving benchmark."""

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
from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.units import parse_share
from rackbook.inputs.values import Files, Unquoted, between, convert, pairs, split
from rackbook.record.secrets import HIDDEN
from rackbook.serving import prompt_file
from rackbook.serving.worker import endpoint

MAX_POINTS = 100
MAX_REQUESTS = 1_000_000  # per load
ROUND_S = 5  # with `rate`, one round is this many seconds of arrivals
KEY_VARIABLE = "OPENAI_API_KEY"

_OWN_FIELDS = ("model", "messages", "prompt", "stream")


class Load(NamedTuple):
    """A number of concurrent users (closed loop), or of requests per second (open loop)."""

    concurrency: int | None = None
    rate: float | None = None

    def requests_in(self, rounds: int) -> int:
        return rounds * (self.concurrency or math.ceil(ROUND_S * (self.rate or 0)))


def _positive(value: Any) -> float:
    number: float = convert(value, float)
    if number <= 0:
        raise UsageError(f"{value!r} must be greater than zero.")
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
            raise UsageError("name the deployment of each GPU count, as in one=8,other=16.")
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
        raise UsageError("n must be 1. Inter-token latency needs one response per stream.")
    return fields


def _typed(value: Any) -> Any:
    """Parse unquoted text as JSON where possible. Values that already have a type keep it."""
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
    prompt_file.read(Path(value), most=1_000)  # a quick check; the whole file is read later
    return str(value)


Tokens = Annotated[int, between(1, 10_000_000)]
Limit = Annotated[float, _milliseconds]


@documented
@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The deployments to measure, their workload, and the latency limits. Pass it to `measure`."""

    url: Annotated[tuple[str, ...], endpoint.parse_urls] | None = parameter(
        None, "http://HOST:8000, or one=URL,other=URL. Default: start a small local model."
    )
    model: str | None = parameter(None, "Model name on the server. Default: ask the server.")
    gpus: Annotated[int | dict[str, int], _gpus] | None = parameter(
        None, "GPUs per deployment, prefill and decode together: 8, or one=8,other=16."
    )
    results: Files | None = parameter(
        None, "Earlier runs, or files of aiperf, genai-perf, guidellm, vLLM or SGLang."
    )
    concurrency: tuple[Annotated[int, between(1, 65_536)], ...] = parameter(
        "1,2,4", "Numbers of users. Each user has one request in flight at a time."
    )
    rate: tuple[Annotated[float, _positive], ...] | None = parameter(
        None, "Requests per second (Poisson arrivals), such as 2,4,8. Replaces concurrency."
    )
    requests: Annotated[int, between(1, MAX_REQUESTS)] | None = parameter(
        None, "Requests to measure per load and launch. Default: set by rounds."
    )
    rounds: Annotated[int, between(1, 10_000)] = parameter(
        2, "Rounds to measure. A round is one request per user, or 5 seconds of arrivals."
    )
    warmup: Annotated[int, between(0, 1_000)] = parameter(1, "Unmeasured rounds before each load.")
    input_tokens: Tokens = parameter(32, "Length of a synthetic prompt, without the chat template.")
    output_tokens: Tokens = parameter(8, "Length of a response.")
    shared_prefix: Annotated[float, _share] = parameter(
        0.0, "Fraction of each synthetic prompt that is the same in all prompts."
    )
    prompts: Annotated[str, _prompt_file] | None = parameter(
        None, "JSON Lines file of your own prompts. Default: synthetic prompts."
    )
    max_ttft_ms: Limit | None = parameter(2000, "Limit on time to first token. None for no limit.")
    max_itl_ms: Limit | None = parameter(200, "Limit on inter-token latency. None for no limit.")
    api: Literal["chat", "completions"] = parameter("chat", "API to call: chat or completions.")
    ignore_eos: bool = parameter(True, "Force responses to full length, if the server allows it.")
    body: Annotated[dict[str, Any], _body] | None = parameter(
        None, 'Extra fields for each request, such as {"temperature": 0}.'
    )
    headers: Annotated[dict[str, str], endpoint.parse_headers] | None = parameter(
        None, "Extra HTTP headers, such as X-Team: search, X-Key: ${MY_KEY}."
    )
    api_key_env: str | None = parameter(
        KEY_VARIABLE, "Environment variable with the API key. The key is never saved."
    )
    tokenizer: str | None = parameter(
        None, "A tokenizer.json or model name, to count tokens if the server does not."
    )
    clients: Annotated[int, between(1, 256)] | None = parameter(
        None, "Client processes. Default: one per 64 users, if there are enough cores."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
        loads = self.loads()
        field = "rate" if self.rate else "concurrency"
        if not 1 <= len(loads) <= MAX_POINTS:
            raise FieldError(field, f"give 1 to {MAX_POINTS} values, such as 1,8,32.")
        if max(self.measured(loads[-1]), loads[-1].requests_in(self.warmup)) > MAX_REQUESTS:
            raise FieldError(field, f"the limit is {MAX_REQUESTS:,} requests per load.")
        if self.prompts and self.shared_prefix:
            raise FieldError("shared_prefix", "this needs synthetic prompts. Remove `prompts`.")
        # The error omits the value, because the user may have pasted the key itself.
        if self.api_key_env not in (None, KEY_VARIABLE, *os.environ):
            raise FieldError(
                "api_key_env",
                "no such variable is set. Export the key, and give the variable name.",
            )

    def __repr__(self) -> str:
        """Hide the fields that may hold secrets, because a cell can display a sweep."""
        hidden = {name: HIDDEN for name in ("url", "headers", "body") if getattr(self, name)}
        return f"Sweep({', '.join(f'{k}={v!r}' for k, v in (vars(self) | hidden).items())})"

    @property
    def extra(self) -> str | None:
        """The optional dependency that this needs: the small server, if nothing else is given."""
        return None if self.url or self.results else "serving"

    def loads(self) -> list[Load]:
        """The loads to measure, lowest first."""
        if self.rate:
            return [Load(rate=rate) for rate in sorted(set(self.rate))]
        return [Load(concurrency=users) for users in sorted(set(self.concurrency))]

    def measured(self, load: Load) -> int:
        """The number of requests to measure at a load, per launch."""
        return self.requests or load.requests_in(self.rounds)
