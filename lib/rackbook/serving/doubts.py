"""Findings about failed requests, and about measurements that are not what they seem."""

from collections.abc import Iterator

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level
from rackbook.serving.points import CUT_OFF, FILLED, is_overloaded

_OFF = 0.1  # how far a length may be from the one asked for
_DRAINING = 0.15
TEMPLATE_TOKENS = 64  # a chat template adds up to about this many, the same for every prompt


def at(rows: pd.DataFrame) -> str:
    """`concurrency 8 and 16`, or `2/s and 4/s`."""
    loads = listing(rows["load"].unique())
    return loads if rows["rate"].notna().all() else f"concurrency {loads}"


def doubts(name: str, rows: pd.DataFrame, requests: pd.DataFrame) -> Iterator[Finding]:
    """About one deployment, from each of its launches."""
    found = (*_failures(rows, requests), *_timing(rows), *_load(rows), *_lengths(rows))
    for level, code, text in found:
        yield Finding(level, code, f"{name}: {text}", [name])


Doubts = Iterator[tuple[Level, str, str]]


def _failures(rows: pd.DataFrame, requests: pd.DataFrame) -> Doubts:
    broken = rows["fault"].isin(["failed"])
    for most, part in rows[rows["errors"].fillna(0) > 0].groupby(broken):
        text = f"{part['errors'].sum():,} of {count(part['requests'].sum(), 'request')} failed at "
        text += at(part)
        failed = requests.merge(part[["load", "launch"]]).dropna(subset="error")
        if len(failed):
            kinds = failed["error"].value_counts()
            said = failed.loc[failed["error"] == kinds.index[0], "message"].iloc[0]
            text += f" ({listing(f'{number:,} {kind}' for kind, number in kinds.items())}"
            text += f"; the first said: {said.rstrip('.')})" if said else ")"
        if most:
            stopped = ", so the sweep stopped there" if len(failed) else ""
            yield "problem", "most-failed", f"{text}{stopped}. See the server's log."
        else:
            yield "warning", "errors", f"{text}. They count for nothing in throughput or latency."
    if len(cut := rows[~rows["complete"]]):
        text = f"the measurement at {at(cut)} broke off, and is left out of the verdicts."
        yield "warning", "incomplete", text
    if len(cut := rows[rows["cut_off_share"] > CUT_OFF]):
        text = (
            f"the tool's time limit cut off up to {cut['cut_off_share'].max():.0%} of the requests "
            f"at {at(cut)}. The figures are those of the rest, so throughput and times read low. "
            "Measure for longer."
        )
        yield "warning", "cut-off", text


def _timing(rows: pd.DataFrame) -> Doubts:
    if len(busy := rows[rows["fault"].isin(["client"])]):
        text = (
            f"the client was saturated at {at(busy)}: a process used up to "
            f"{busy['client_cpu'].max():.0%} of a core, and tokens waited up to "
            f"{format_number(busy['client_lag_ms'].max())} ms to be read. Those launches are left "
            "out of the verdicts. Raise `clients`, or run on a machine with idle cores."
        )
        yield "warning", "client-saturated", text
    bursty = rows[(rows["buffered_share"] > 0.5) & (rows["fault"].fillna("buffered") == "buffered")]
    for is_fine, held in bursty.groupby(bursty["fault"].isna()):
        text = f"tokens came in bursts at {at(held)}, as when a proxy buffers the stream, "
        if is_fine:
            text += "or in speculative decoding. They are small, so ITL holds; TTFT may read high."
        else:
            text += (
                "so TTFT reads high and ITL is not the server's. Turn buffering off (in nginx, "
                "proxy_buffering off), or measure the server directly. If it decodes "
                "speculatively, ask for longer answers."
            )
        yield "warning", "buffered-stream", text


def _load(rows: pd.DataFrame) -> Doubts:
    sound = rows[rows["fault"].isna() | rows["fault"].isin(["unfilled"])]
    filled = sound["in_flight"] / sound["concurrency"].astype("float64")
    filled = filled.where(sound["errors"].fillna(0) == 0)  # other tools time no failed request
    filled = filled.fillna((sound["requests"] / sound["concurrency"]).astype("float64"))
    if len(thin := sound[(filled < FILLED) & sound["rate"].isna()]):
        users = thin.loc[worst := filled[thin.index].idxmin(), "concurrency"]
        text = (
            f"at {at(thin)} the users were not all kept busy: {filled[worst] * users:.1f} of "
            f"{users} on average. Make `requests` several times the concurrency."
        )
        yield "warning", "concurrency-not-reached", text
    if len(behind := sound[is_overloaded(sound)]):
        text = (
            f"it falls behind at {at(behind)}: the last requests took up to "
            f"{behind['slowdown'].max():.1f} times as long as the first, and a longer run would "
            "read worse still."
        )
        yield "warning", "overloaded", text
    # The last answers are waited for while nothing arrives. That takes about one latency.
    draining = (sound["in_flight"] / sound["requests"].astype("float64")).where(sound["rate"] > 0)
    is_named = is_overloaded(sound) | (sound["cut_off_share"] > 0)
    if len(brief := sound[(draining > _DRAINING) & ~is_named]):
        text = (
            f"at {at(brief)}, about {draining[brief.index].max():.0%} of the time went on waiting "
            "for the last answers, so throughput reads low by as much. Measure more requests."
        )
        yield "warning", "short-point", text


def _lengths(rows: pd.DataFrame) -> Doubts:
    counted_by = rows["counted_by"].fillna("")
    if len(unknown := rows[counted_by.str.contains("nothing")]):
        text = (
            f"the server sent no usage at {at(unknown)}, and chunks are not tokens, so throughput "
            "and ITL are unknown. Give the model's `tokenizer`."
        )
        yield "warning", "tokens-unknown", text
    elif counted_by.str.contains("tokenizer").any():
        yield "info", "no-usage", "the server sent no usage, so your tokenizer counted the tokens."
    elif counted_by.str.contains("max_tokens").any():
        text = "the server sent no usage, so answers that it cut at max_tokens count as that many."
        yield "info", "no-usage", text

    ratio = rows["output_tokens"] / rows["asked_output_tokens"]
    if len(short := rows[ratio < 1 - _OFF]):
        text = (
            f"answers were short at {at(short)}: {_against(short, 'output_tokens')}. That is a "
            "lighter workload than the one you meant. Have the server honour ignore_eos."
        )
        yield "warning", "short-outputs", text
    if len(long := rows[ratio > 1 + _OFF]):
        text = (
            f"answers count {_against(long, 'output_tokens')}. If another model's tokenizer "
            "counted them, tokens/s reads high by as much, and ITL low."
        )
        yield "warning", "long-outputs", text

    asked = rows["asked_input_tokens"]
    extra = rows["input_tokens"] - asked
    if len(off := rows[(extra < -_OFF * asked) | (extra > _OFF * asked + TEMPLATE_TOKENS)]):
        text = (
            f"prompts count {_against(off, 'input_tokens')}. Check that the server does not cut "
            "them, and otherwise ask for a length that makes up the difference."
        )
        yield "warning", "input-length", text

    template = extra.clip(0, TEMPLATE_TOKENS).fillna(TEMPLATE_TOKENS)
    meant = template + (rows["shared_prefix"] * asked).fillna(0)
    if len(hit := rows[rows["cached_tokens"] - meant > _OFF * rows["input_tokens"]]):
        share = (hit["cached_tokens"] / hit["input_tokens"]).max()
        text = (
            f"up to {share:.0%} of the prompt tokens came from the prefix cache at {at(hit)}, "
            "which flatters TTFT and throughput. Unless your users share as much, turn it off."
        )
        yield "warning", "prefix-cache", text


def _against(rows: pd.DataFrame, column: str) -> str:
    achieved, asked = rows[column].mean(), rows[f"asked_{column}"].mean()
    return f"{format_number(achieved)} tokens on average, where {asked:,.0f} were asked for"
