"""A few requests before the sweep, which find out what a server takes, or explain why nothing."""

import time
from dataclasses import replace
from itertools import combinations, count
from typing import NamedTuple

from rackbook.errors import Error
from rackbook.prose import listing, suggest
from rackbook.record.findings import Finding
from rackbook.serving.endpoint import Endpoint
from rackbook.serving.pool import Clients, Row
from rackbook.serving.prompts import Prompts
from rackbook.serving.spec import Load

FORCING = ["min_tokens", "ignore_eos"]

_OPTIONAL = [*FORCING, "stream_options"]
_REJECTED = ("http-400", "http-422")
_CLOSE_S = 0.1  # for a server that closes after a stream to have done so
_TRIES = 3  # for faults that may pass, such as a 503


class Checked(NamedTuple):
    endpoint: Endpoint  # with its model, and the fields that it refuses
    latency_s: float  # of one request, or 0 where none got through
    findings: list[Finding]


def check(endpoint: Endpoint, clients: Clients, prompts: Prompts, key_variable: str) -> Checked:
    """Raise where no sweep could work. Mere failures are left for the sweep to count."""
    answer = clients.models(replace(endpoint, keep_alive=False))
    listed = answer.get("models", [])
    # A gateway may guard or lack this route, and still serve the model that is named.
    if answer.get("error") == "connect" or (
        not endpoint.model and answer.get("error") not in (None, "http-404", "http-405")
    ):
        _explain(endpoint, answer, listed, key_variable)
    if not endpoint.model and len(listed) != 1:
        has = (
            f"serves {listing(listed)}" if listed else f"lists no models at {endpoint.base}/models"
        )
        raise Error(f"{endpoint.name} {has}. Name one with -p model=NAME.")
    endpoint = replace(endpoint, model=endpoint.model or listed[0])
    accepted, row = _negotiate(endpoint, clients, prompts)
    # Every server knows max_tokens, but OpenAI's reasoning models ask for its new name.
    if "max_completion_tokens" in row.get("message", ""):
        endpoint = replace(endpoint, refused=[*endpoint.refused, "max_tokens"])
        accepted, row = _negotiate(endpoint, clients, prompts)
    _explain(endpoint, row, listed, key_variable)
    # llama-server offers keep-alive and then closes, which loses the next request. Elsewhere a
    # new connection for each request would add a busy server's accept queue to TTFT.
    time.sleep(_CLOSE_S)
    accepted = replace(accepted, keep_alive=clients.models(accepted)["reused"])

    findings = []
    if listed and endpoint.model not in listed:
        text = (
            f"{endpoint.name} answers to the name {endpoint.model!r}, but lists only "
            f"{listing(listed)}. Make sure that this is the model you mean."
        )
        findings.append(Finding("warning", "model-not-listed", text, [endpoint.name]))
    if refused := [name for name in accepted.refused if name not in endpoint.refused]:
        text = f"{endpoint.name} refuses {listing(refused)}, so the sweep went on without."
        if "ignore_eos" in refused:
            text += " Answers may end early: the table has the lengths achieved."
        findings.append(Finding("info", "fields-refused", text, [endpoint.name]))
    return Checked(accepted, row.get("latency_ms", 0) / 1e3, findings)


def _negotiate(endpoint: Endpoint, clients: Clients, prompts: Prompts) -> tuple[Endpoint, Row]:
    """Leave out as few optional fields as it takes. An error's words are no guide to which."""
    optional = [name for name in _OPTIONAL if name not in (*endpoint.refused, *endpoint.body)]
    numbers = count()
    rows: list[Row] = []
    for size in range(len(optional) + 1):
        for dropped in combinations(optional, size):
            trial = replace(endpoint, refused=[*endpoint.refused, *dropped])
            for _ in range(_TRIES):
                number = next(numbers)
                clients.run(trial, prompts, Load(1), range(number, number + 1), rows.extend)
                if not _may_pass(rows[-1]):
                    break
            named = any(name in rows[-1].get("message", "") for name in optional)
            if rows[-1].get("error") not in _REJECTED and not named:
                return trial, rows[-1]
    return endpoint, rows[-1]


def _may_pass(row: Row) -> bool:
    kind = row.get("error", "")
    passing = ("http-408", "http-429", "disconnected", "truncated", "error-event", "bad-stream")
    return bool(kind.startswith("http-5") or kind in (*passing, "empty"))


def _explain(endpoint: Endpoint, row: Row, listed: list[str], key_variable: str) -> None:
    if "error" not in row or (_may_pass(row) and endpoint.model):
        return
    kind, said = row["error"], row["message"].rstrip(".")
    answer = f"{kind.replace('http-', 'HTTP ')}: {said}".strip(": ")
    rejected = kind in (*_REJECTED, "http-404")
    if kind == "connect":
        text = f"cannot be reached ({said}). Check the URL, and that the server is up."
    elif kind == "timeout":
        text = "does not answer in time. Check the URL, wait until it has loaded, or raise timeout."
    elif kind in ("http-401", "http-403"):
        sent = "refused the key" if "Authorization" in endpoint.headers else "wants an API key"
        text = f"{sent} ({answer}). Export a valid one as {key_variable}."
    elif kind == "redirect":
        text = f"redirects to {said}. Keys do not follow redirects: give that URL if you trust it."
    elif kind == "not-streamed":
        text = (
            f"does not stream its answer ({said[:80]}). Check the URL, and any gateway before it."
        )
    elif rejected and listed and endpoint.model not in listed:
        text = f"has no model {endpoint.model!r} ({answer}). {suggest(str(endpoint.model), listed)}"
    elif kind in ("http-404", "http-405"):
        text = f"has no such route or model ({answer}). Check url, api and model."
    elif rejected or kind == "http-413":
        text = f"rejects the request ({answer}). Check model, input_tokens, output_tokens and body."
    else:
        text = f"fails ({answer}). See the server's log."
    raise Error(f"the server at {endpoint.base} {text}")
