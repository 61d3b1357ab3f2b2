"""All findings of a measurement, and the one-sentence answer."""

import pandas as pd

from rackbook.prose import listing, sentence
from rackbook.qebc.analysis import Measurement, as_measurement, like_first_row, recommend
from rackbook.qebc.findings import performance, sanity_checks
from rackbook.qebc.spec import Lookups
from rackbook.qebc.workload import VARIANTS
from rackbook.record.findings import Finding, at_most


def explain(measured: Measurement | pd.DataFrame, spec: Lookups | None = None) -> list[Finding]:
    """Return the findings: which variant to use, what limits it, and what may be wrong.

    measured: the result of `measure`, or its `summary`, `launches` or `per_launch` table. A table
        gives only the findings about timings. In a `summary`, comparisons between dtypes, threads
        or replicas are inconclusive, because they need the individual launches.
    spec: supplies `max_error` and `p99_limit_ms`. Default: the measurement's, or `Lookups()`.
    """
    measured = as_measurement(measured, spec)
    found = [*measured.findings, *performance.findings(measured), *sanity_checks.findings(measured)]
    return at_most(found, most=12)


def answer(measured: Measurement | pd.DataFrame, spec: Lookups | None = None) -> str:
    """Return one sentence: a problem if there is one, and the best variant at the largest batch.

    The arguments are those of `explain`.
    """
    measured = as_measurement(measured, spec)
    best = next(like_first_row(recommend(measured), "pooling").nlargest(1, "batch").itertuples())
    stock, time = "stock TorchRec", performance.microseconds(best.p50_us)
    result = f"at {performance.shape(best)}, a call with {best.dtype} tables takes {time} using "
    if best.variant == "eager":
        result += f"{stock}, and no variant was clearly faster"
    elif best.verdict == "better":
        result += f"`{best.variant}`, which is {best.speedup:.2f}× as fast as {stock}"
    else:
        result += f"`{best.variant}`, but its speedup of {best.speedup:.2f}× over {stock} is "
        result += "inconclusive"
    if problem := _problem(measured):
        return f"{problem}; {result}."
    return sentence(result)


def _problem(measured: Measurement) -> str:
    subjects: dict[str, dict[str, None]] = {}
    for finding in [*measured.findings, *sanity_checks.findings(measured)]:
        if finding.level == "problem":
            subjects.setdefault(finding.code, {}).update(dict.fromkeys(finding.subjects))
    if wrong := subjects.get("wrong-output"):
        hosts = listing((name for name in wrong if name not in VARIANTS), 3)
        names = listing((f"`{name}`" for name in wrong if name in VARIANTS), 3)
        return f"The output check failed for {names}" + (f" on {hosts}" if hosts else "")
    if slow := subjects.get("slow-node"):
        return f"Lookups are slower on {listing(slow, 3)} than on the other nodes"
    if missing := subjects.get("no-torchrec"):
        return f"TorchRec cannot be imported on {listing(missing, 3)}"
    if measured.node.get("ended_early") or not measured.summary["complete"].all():
        return "A launch ended early, so the results are incomplete"
    return ""
