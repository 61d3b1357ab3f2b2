"""Findings about failed requests, and about measurements that may mislead."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level
from rackbook.record.shared_findings import incomplete
from rackbook.serving.analysis.points import (
    MAX_CUT_OFF_SHARE,
    MIN_ACTIVE_SHARE,
    TEMPLATE_TOKENS,
    admission_limit,
    is_overloaded,
)
from rackbook.serving.findings.phrases import loads

_TOLERANCE = 0.1  # of a length, compared with the requested one
_MAX_DRAIN_SHARE = 0.15
_MIN_TEXT_SHARE = 0.75  # special tokens have no text, so the two counts always differ a little

Checks = Iterator[tuple[Level, str, str]]  # level, code and text


def sanity_checks(name: str, rows: pd.DataFrame, requests: pd.DataFrame) -> Iterator[Finding]:
    """Check every launch of one deployment."""
    if len(cut := rows[~rows["complete"]]):
        detail = f"It measured {name} at {loads(cut)}, and is excluded from the conclusions."
        yield replace(incomplete("warning", detail), subjects=[name])
    found = chain(
        _failures(rows, requests), _refusals(rows), _timing(rows), _load(rows), _lengths(rows)
    )
    for level, code, text in found:
        yield Finding(level, code, f"{name}: {text}", [name])


def _failures(rows: pd.DataFrame, requests: pd.DataFrame) -> Checks:
    broken = rows["fault"].isin(["failed"])
    for most, part in rows[rows["errors"].fillna(0) > 0].groupby(broken):
        text = f"{part['errors'].sum():,} of {count(part['requests'].sum(), 'request')} failed at "
        text += loads(part)
        failed = requests.merge(part.filter(["load", "launch"])).dropna(subset="error")
        if len(failed):
            kinds = failed["error"].value_counts()
            said = failed.loc[failed["error"] == kinds.index[0], "message"].iloc[0]
            text += f" ({listing(f'{number:,} {kind}' for kind, number in kinds.items())}"
            text += f"; first message: {said.rstrip('.')})" if said else ")"
        if most:
            stopped = ", so the sweep stopped at this load" if len(failed) else ""
            yield "problem", "most-failed", f"{text}{stopped}. See the server's log."
        else:
            yield "warning", "errors", f"{text}. Throughput and latency exclude them."
    if len(cut := rows[rows["cut_off_share"] > MAX_CUT_OFF_SHARE]):
        text = (
            f"the tool's time limit cut off up to {cut['cut_off_share'].max():.0%} of the requests "
            f"at {loads(cut)}. The results cover only the finished requests, so throughput and "
            "latency are both too low. Measure for longer."
        )
        yield "warning", "cut-off", text


def _refusals(rows: pd.DataFrame) -> Checks:
    if (refused := rows[rows["refusals"].fillna(0) > 0]).empty:
        return
    text = f"It refused {count(refused['refusals'].sum(), 'attempt')} at {loads(refused)}."
    if refused["rate"].isna().all():
        text += (
            " Refused users waited before they tried again, so the load was lower than requested."
        )
    if limit := admission_limit(refused):
        text = (
            f"the server admits at most {count(limit, 'request')} at once. {text} To measure "
            "higher loads, raise the limit of the server or its gateway."
        )
        if (refused["rate"].isna() & (refused["in_flight"] < MIN_ACTIVE_SHARE * limit)).any():
            text += " The waits left the server partly idle, so throughput is too low."
        yield "warning", "admission-limit", text
    else:
        text = (
            f"the server turned requests away. {text} Check for a rate limit, and for other "
            "clients of the server."
        )
        yield "warning", "refused", text


def _timing(rows: pd.DataFrame) -> Checks:
    if len(busy := rows[rows["fault"].isin(["client"])]):
        text = (
            f"the client was saturated at {loads(busy)}: a process used up to "
            f"{busy['client_cpu'].max():.0%} of a core, and tokens waited up to "
            f"{format_number(busy['client_lag_ms'].max())} ms to be read. These launches are "
            "excluded from the conclusions. Raise `clients`, or run on a machine with idle cores."
        )
        yield "warning", "client-saturated", text
    bursty = rows[(rows["buffered_share"] > 0.5) & (rows["fault"].fillna("buffered") == "buffered")]
    for is_fine, held in bursty.groupby(bursty["fault"].isna()):
        text = f"tokens arrived in bursts at {loads(held)}. A proxy may be buffering the stream"
        if is_fine:
            text += (
                ", or the server may use speculative decoding. The bursts are small, so "
                "inter-token latency is accurate, but time to first token may be too high."
            )
        else:
            text += (
                ". Time to first token is then too high, and inter-token latency is wrong. Turn "
                "buffering off (in nginx, `proxy_buffering off`), or measure the server directly. "
                "If the server uses speculative decoding, raise `output_tokens`."
            )
            if held["tool"].fillna("rackbook").ne("rackbook").any():
                text += " Also check that the tool ran with streaming on."
        yield "warning", "buffered-stream", text


def _load(rows: pd.DataFrame) -> Checks:
    usable = rows[rows["fault"].isna() | rows["fault"].isin(["unfilled"])]
    filled = usable["in_flight"] / usable["concurrency"].astype("float64")
    filled = filled.where(usable["errors"].fillna(0) == 0)  # other tools time no failed request
    filled = filled.fillna((usable["requests"] / usable["concurrency"]).astype("float64"))
    filled = filled.where(usable["refusals"].fillna(0) == 0)  # these have their own warning
    if len(thin := usable[(filled < MIN_ACTIVE_SHARE) & usable["rate"].isna()]):
        users = thin.loc[worst := filled[thin.index].idxmin(), "concurrency"]
        text = (
            f"the load was lower than requested at {loads(thin)}. On average, only "
            f"{filled[worst] * users:.1f} of {users} users had a request in flight. Set `requests` "
            "to several times the concurrency."
        )
        yield "warning", "concurrency-not-reached", text
    if len(behind := usable[is_overloaded(usable)]):
        if pd.notna(slowdown := behind["slowdown"].max()):
            sign = f"The last requests took up to {slowdown:.1f} times as long as the first ones"
        else:
            sign = (
                f"It completed at most {format_number(behind['requests_per_s'].max())} requests/s"
            )
        text = (
            f"the server cannot keep up at {loads(behind)}. {sign}. A longer run would show even "
            "higher latency."
        )
        yield "warning", "overloaded", text
    if len(ramps := usable.dropna(subset="peak_rate")):
        text = (
            f"the load changed during the run ({loads(ramps)}). The results are averages over all "
            "rates, so they do not show whether the server sustains the highest one. Measure each "
            "rate separately."
        )
        yield "warning", "varying-load", text
    # After the last arrival, the client waits about one latency for the remaining responses.
    draining = (usable["in_flight"] / usable["requests"].astype("float64")).where(
        usable["rate"] > 0
    )
    has_other_warning = is_overloaded(usable) | (usable["cut_off_share"] > 0)
    if len(brief := usable[(draining > _MAX_DRAIN_SHARE) & ~has_other_warning]):
        text = (
            f"at {loads(brief)}, about {draining[brief.index].max():.0%} of the time was spent "
            "waiting for the last responses, so throughput is too low by that much. Measure more "
            "requests."
        )
        yield "warning", "short-point", text


def _lengths(rows: pd.DataFrame) -> Checks:
    counted_by = rows["counted_by"].fillna("")
    if len(unknown := rows[counted_by.str.contains("nothing")]):
        text = (
            f"the server reported no token counts at {loads(unknown)}, so throughput and "
            "inter-token latency are unknown. Set `tokenizer` to the model's tokenizer."
        )
        yield "warning", "tokens-unknown", text
    elif counted_by.str.contains("tokenizer").any():
        yield "info", "no-usage", "the server reported no token counts, so `tokenizer` was used."
    elif counted_by.str.contains("max_tokens").any():
        text = (
            "the server reported no token counts. Responses that it stopped at `max_tokens` are "
            "assumed to have that many tokens."
        )
        yield "info", "no-usage", text

    ratio = rows["output_tokens"] / rows["asked_output_tokens"]
    if len(short := rows[ratio < 1 - _TOLERANCE]):
        text = (
            f"responses at {loads(short)} had {_lengths_of(short, 'output_tokens')}. The workload "
            "was lighter than intended. Check that the server supports `ignore_eos`."
        )
        yield "warning", "short-outputs", text
    if len(long := rows[ratio > 1 + _TOLERANCE]):
        text = (
            f"responses had {_lengths_of(long, 'output_tokens')}. If another model's tokenizer "
            "counted them, throughput is too high and inter-token latency too low by that ratio."
        )
        yield "warning", "long-outputs", text

    if len(empty := rows[rows["text_tokens"] < _MIN_TEXT_SHARE * rows["output_tokens"]]):
        counted, seen = map(format_number, empty[["output_tokens", "text_tokens"]].mean())
        text = (
            f"at {loads(empty)}, the tool counted {counted} tokens per response, but the text had "
            f"only {seen}. If the responses ended early, throughput is too high by that ratio. "
            "Check that the server supports `ignore_eos`."
        )
        yield "warning", "short-outputs", text

    asked = rows["asked_input_tokens"]
    extra = rows["input_tokens"] - asked
    if len(
        off := rows[(extra < -_TOLERANCE * asked) | (extra > _TOLERANCE * asked + TEMPLATE_TOKENS)]
    ):
        text = (
            f"prompts had {_lengths_of(off, 'input_tokens')}. Check that the server does not "
            "truncate them. If it does not, adjust `input_tokens` to make up the difference."
        )
        yield "warning", "input-length", text

    template = extra.clip(0, TEMPLATE_TOKENS).fillna(TEMPLATE_TOKENS)
    meant = template + (rows["shared_prefix"] * asked).fillna(0)
    if len(hit := rows[rows["cached_tokens"] - meant > _TOLERANCE * rows["input_tokens"]]):
        share = (hit["cached_tokens"] / hit["input_tokens"]).max()
        text = (
            f"up to {share:.0%} of the prompt tokens came from the prefix cache at {loads(hit)}. "
            "This improves time to first token and throughput. Turn the cache off, unless your "
            "real prompts share this much text."
        )
        yield "warning", "prefix-cache", text


def _lengths_of(rows: pd.DataFrame, column: str) -> str:
    achieved, asked = rows[column].mean(), rows[f"asked_{column}"].mean()
    return f"{format_number(achieved)} tokens on average, but {asked:,.0f} were requested"
