"""A few requests before the sweep, to check a server and find the fields that it accepts."""

import time
from dataclasses import replace
from itertools import combinations, count

from rackbook.errors import Error
from rackbook.prose import listing, suggest
from rackbook.record.findings import Finding
from rackbook.serving.measuring.pool import Clients, Row
from rackbook.serving.spec import Load
from rackbook.serving.worker.endpoint import Endpoint
from rackbook.serving.worker.prompts import Prompts

LENGTH_FIELDS = ["min_tokens", "ignore_eos"]

_OPTIONAL = [*LENGTH_FIELDS, "stream_options"]
_REJECTED = ("http-400", "http-422")
_CLOSE_S = 0.1  # time for a server to close the connection after a stream
_TRIES = 3  # for transient errors, such as HTTP 503


def check(
    endpoint: Endpoint, clients: Clients, prompts: Prompts, key_variable: str
) -> tuple[Endpoint, float, list[Finding]]:
    """Return the endpoint as its server accepts it, one request's seconds or 0, and the findings.

    Raises an error if no sweep could work. Transient failures are left for the sweep to count.
    """
    answer = clients.models(replace(endpoint, keep_alive=False))
    listed = answer.get("models", [])
    # A gateway may block or lack /models, and still serve the model that the user named.
    if answer.get("error") == "connect" or (
        not endpoint.model and answer.get("error") not in (None, "http-404", "http-405")
    ):
        _raise_if_unusable(endpoint, answer, listed, key_variable)
    if not endpoint.model and len(listed) != 1:
        has = (
            f"serves {listing(listed)}" if listed else f"lists no models at {endpoint.base}/models"
        )
        raise Error(f"{endpoint.name} {has}. Choose a model with `-p model=NAME`.")
    endpoint = replace(endpoint, model=endpoint.model or listed[0])
    accepted, row = _negotiate(endpoint, clients, prompts)
    # Every server knows max_tokens, but OpenAI's reasoning models ask for its new name.
    if "max_completion_tokens" in row.get("message", ""):
        endpoint = replace(endpoint, refused=[*endpoint.refused, "max_tokens"])
        accepted, row = _negotiate(endpoint, clients, prompts)
    _raise_if_unusable(endpoint, row, listed, key_variable)
    # llama-server offers keep-alive and then closes the connection, which fails the next request.
    # With other servers, reuse connections: new ones would add the accept queue's delay to TTFT.
    time.sleep(_CLOSE_S)
    accepted = replace(
        accepted,
        keep_alive=clients.models(accepted)["reused"],
        sends_finish_reason=bool(row.get("finish_reason")),
    )

    findings = []
    if listed and endpoint.model not in listed:
        text = (
            f"{endpoint.name} accepts the model name {endpoint.model!r}, but lists only "
            f"{listing(listed)}. Check that it serves the model that you want to measure."
        )
        findings.append(Finding("warning", "model-not-listed", text, [endpoint.name]))
    if refused := [name for name in accepted.refused if name not in endpoint.refused]:
        text = f"{endpoint.name} rejects these fields, so they were omitted: {listing(refused)}."
        if "ignore_eos" in refused:
            text += " Responses may end early. The workload table shows their actual length."
        findings.append(Finding("info", "fields-refused", text, [endpoint.name]))
    return accepted, row.get("latency_ms", 0) / 1e3, findings


def _negotiate(endpoint: Endpoint, clients: Clients, prompts: Prompts) -> tuple[Endpoint, Row]:
    """Find the fewest optional fields to leave out. Error messages do not reliably name them."""
    optional = [name for name in _OPTIONAL if name not in (*endpoint.refused, *endpoint.body)]
    numbers = count()
    rows: list[Row] = []
    for size in range(len(optional) + 1):
        for dropped in combinations(optional, size):
            trial = replace(endpoint, refused=[*endpoint.refused, *dropped])
            for _ in range(_TRIES):
                number = next(numbers)
                clients.run(trial, prompts, Load(1), range(number, number + 1), rows.extend)
                if rows[-1].get("retry_after_s", 0) > clients.timeout:
                    raise Error(
                        f"the server at {endpoint.base} asks for a longer wait than `timeout`: "
                        f"{rows[-1]['message']}. Try again later, or raise `timeout`."
                    )
                if not _is_transient(rows[-1]):
                    break
            named = any(name in rows[-1].get("message", "") for name in optional)
            if rows[-1].get("error") not in _REJECTED and not named:
                return trial, rows[-1]
    return endpoint, rows[-1]


def _is_transient(row: Row) -> bool:
    kind = row.get("error", "")
    transient = ("http-408", "http-429", "disconnected", "truncated", "error-event", "bad-stream")
    return bool(kind.startswith("http-5") or kind in (*transient, "empty"))


def _raise_if_unusable(endpoint: Endpoint, row: Row, listed: list[str], key_variable: str) -> None:
    if "error" not in row or (_is_transient(row) and endpoint.model):
        return
    kind, said = row["error"], row["message"].rstrip(".")
    answer = f"{kind.replace('http-', 'HTTP ')}: {said}".strip(": ")
    rejected = kind in (*_REJECTED, "http-404")
    if kind == "connect":
        text = f"cannot be reached ({said}). Check the URL, and that the server is up."
    elif kind == "timeout":
        text = "timed out. Check the URL, wait until the model has loaded, or raise `timeout`."
    elif kind in ("http-401", "http-403"):
        sent = "rejected the API key" if "Authorization" in endpoint.headers else "needs an API key"
        text = f"{sent} ({answer}). Export a valid key as {key_variable}."
    elif kind == "redirect":
        text = f"redirects to {said}. Redirects are not followed. If you trust it, set `url` to it."
    elif kind == "not-streamed":
        text = f"does not stream its response ({said[:80]}). Check the URL and any gateway."
    elif rejected and listed and endpoint.model not in listed:
        text = f"has no model {endpoint.model!r} ({answer}). {suggest(str(endpoint.model), listed)}"
    elif kind in ("http-404", "http-405"):
        text = f"has no such route or model ({answer}). Check `url`, `api` and `model`."
    elif rejected or kind == "http-413":
        text = f"rejects the request ({answer}). Check `model`, `body` and the token lengths."
    else:
        text = f"returned an error ({answer}). See the server's log."
    raise Error(f"the server at {endpoint.base} {text}")
