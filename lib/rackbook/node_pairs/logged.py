"""Pairs from the runs in two-node nccl-tests logs."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from statistics import fmean, median, median_low
from typing import Any

import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import natural
from rackbook.inputs.units import format_size
from rackbook.node_pairs.evidence import norm_of
from rackbook.node_pairs.spec import Survey
from rackbook.node_pairs.verdicts import Verdicts
from rackbook.prose import count, listing
from rackbook.record.findings import Finding
from rackbook.run import Run

_OTHER_COLLECTIVE_TOLERANCE = 0.2


def from_logs(runs: pd.DataFrame, survey: Survey, run: Run) -> Verdicts:
    """Judge the pairs in a table of `rackbook.collectives.read_runs`."""
    runs = runs.assign(hosts=_hosts(runs))
    is_pair = runs["hosts"].map(len) == 2
    if not is_pair.any():
        raise UsageError(
            "none of these logs is of a run on two nodes, with its `Rank` lines. Give one log a "
            "pair, or read them with the collectives notebook."
        )
    findings = list(_left_out(runs[~is_pair]))
    runs = runs[is_pair]
    finished = _sweeps(runs[runs["complete"] & runs["busbw_gb_s"].map(bool)])
    # Only like can be held against like, and sendrecv is the plainest test of a link.
    kinds = Counter(zip(finished["collective"], finished["ranks"].fillna(0), strict=True))
    common = [kind for kind, n in kinds.items() if n >= 0.5 * max(kinds.values())]
    kind = max(common, key=lambda k: (k[0] == "sendrecv", kinds[k], k[1]), default=("unknown", 0))
    is_kind = (finished["collective"] == kind[0]) & (finished["ranks"].fillna(0) == kind[1])
    rates, sizes = _comparable(finished[is_kind])

    rows: list[dict[str, Any]] = []
    for (_, (a, b)), own in runs.groupby(["source", "hosts"], sort=False):
        if errors := [error for error in map(_error, own.itertuples()) if error]:
            rows.append(
                {"node_a": a, "node_b": b, "error": errors[0], "corrupt": any(own["wrong"])}
            )
        else:
            found = rates[rates.index.intersection(own.index)]
            rows += [{"node_a": a, "node_b": b, "busbw_gb_s": rate} for rate in found]
    judged = {(row["node_a"], row["node_b"]) for row in rows}
    if not rows:
        raise UsageError("the runs in these logs have no size in common. Give those of one sweep.")
    if unlike := list(runs.loc[[pair not in judged for pair in runs["hosts"]], "source"].unique()):
        text = f"{listing(Path(name).name for name in unlike)}: no {kind[0]} with the sizes and "
        text += "ranks of the other logs, so not judged. Run these pairs again like the rest."
        findings.append(Finding("warning", "pair-left-out", text, unlike))

    same_test = finished[~is_kind & (finished["collective"] == kind[0])]
    if len(others := same_test[~same_test["source"].isin(unlike)]):
        text = f"The verdicts follow the runs of {kind[1]} ranks, and not those of "
        text += (
            f"{listing(others['ranks'].dropna().unique())}. Give those alone to have them judged."
        )
        findings.append(Finding("warning", "pair-left-out", text, others["source"].unique()))

    gpus = listing(sorted(set(filter(None, runs["gpu"]))), 3)
    span = " to ".join(dict.fromkeys(map(format_size, sizes[:1] + sizes[-1:])))
    source = f"nccl-tests' {kind[0]}" + f", {span}," * bool(span) + f" on {gpus or 'unknown GPUs'}"
    run.environment["imported"] = f"Figures from {count(runs['source'].nunique(), 'log')}: {source}"
    run.environment["conditions"] = {"collective": kind[0], "ranks": int(kind[1]), "GPU": gpus}
    peaks = [max(own.values()) for own in finished["busbw_gb_s"][rates.index]]
    verdicts = Verdicts(
        pd.DataFrame(rows).assign(trial=range(len(rows))),
        survey.tolerance,
        source,
        logged=True,
        link_gbit_s=survey.link_gbit_s,
        peak_gb_s=norm_of(peaks, survey.tolerance)[0],
        findings=findings,
    )
    verdicts.findings += _slow_elsewhere(finished[~is_kind], verdicts)
    return verdicts


def _hosts(runs: pd.DataFrame) -> list[tuple[str, ...]]:
    """Each run's nodes. One that died before naming them has its file's, or else its path's."""
    named = [tuple(sorted(hosts, key=natural)) for hosts in runs["hosts"]]
    in_file: dict[str, set[tuple[str, ...]]] = {source: set() for source in runs["source"]}
    for source, hosts, complete in zip(runs["source"], named, runs["complete"], strict=True):
        if hosts[1:] or (hosts and complete):
            in_file[source].add(hosts)
    only = {source: next(iter(found)) for source, found in in_file.items() if len(found) == 1}
    patterns = Counter(filter(None, (_pattern(source, hosts) for source, hosts in only.items())))

    def from_path(source: str) -> tuple[str, ...]:
        matches = (re.search(pattern, source) for pattern, _ in patterns.most_common(8))
        match = next(filter(None, matches), None)
        return tuple(sorted(set(match.groups()), key=natural)) if match else ()

    found = [
        hosts if hosts in in_file[source] else only.get(source) or from_path(source)
        for source, hosts in zip(runs["source"], named, strict=True)
    ]
    # Beside a pair's log, a file that is named like it and holds nothing is some other output.
    bare = runs["section"].isna() & (runs["error"] == "")
    logged = set(compress(found, ~bare))
    return [
        () if is_bare and own in logged else own for own, is_bare in zip(found, bare, strict=True)
    ]


def _pattern(path: str, hosts: tuple[str, ...]) -> str | None:
    """The end of a path that spells its two hosts, with any number in the place of each of its."""
    spans = [[*re.finditer(rf"{re.escape(host)}(?!\d)", path)][-1:] for host in hosts]
    if len(hosts) != 2 or not all(spans):
        return None
    first, second = sorted((span[0] for span in spans), key=lambda match: match.start())
    parts = [first[0], path[first.end() : second.start()], second[0], path[second.end() :]]
    return "({}){}({}){}$".format(*(re.sub(r"\d+", r"\\d+", re.escape(part)) for part in parts))


def _sweeps(runs: pd.DataFrame) -> pd.DataFrame:
    """A pair's runs of different sizes, such as one size a run, as one sweep."""
    runs = runs.copy()
    for _, own in runs.groupby(["hosts", "collective", "ranks"], dropna=False):
        if len(set(map(frozenset, sweeps := own["busbw_gb_s"]))) > 1:
            merged = {
                size: median_low(sweep[size] for sweep in sweeps if size in sweep)
                for size in set().union(*sweeps)
            }
            runs.loc[own.index, "busbw_gb_s"] = pd.Series([merged] * len(own), own.index)
            runs.loc[own.index, "average_gb_s"] = fmean(merged.values())
    return runs


def _comparable(runs: pd.DataFrame) -> tuple[pd.Series, list[int]]:
    """Each run's mean over the usual sizes, which is mostly its footer; and those sizes."""
    usual = Counter(map(frozenset, runs["busbw_gb_s"])).most_common(1)
    sizes = sorted(usual[0][0]) if usual else []
    # A run may begin later than the rest. One that ends sooner lacks the sizes that matter.
    reaching = [own for own in runs["busbw_gb_s"] if sizes[-1] in own]
    shared = [size for size in sizes if all(size in own for own in reaching)]
    sizes = shared if len(shared) > len(sizes) / 2 else sizes
    whole = runs["busbw_gb_s"][[set(sizes) <= set(own) for own in runs["busbw_gb_s"]]]
    means = whole.map(lambda own: fmean(own[size] for size in sizes)).astype(float)
    # The footer has six digits, where a slow link's rows print as 0.00.
    same = [len(own) == len(sizes) for own in whole]
    return runs["average_gb_s"][means.index].astype(float).where(same, means), sizes


def _error(run: Any) -> str | None:
    if pd.isna(run.section):
        return f"{Path(run.source).name} holds no run"
    if run.wrong:
        return f"{run.collective} gave wrong values"
    if not run.complete:
        return f"{run.collective} stopped early" + (f": {run.error}" if run.error else "")
    return None if run.average_gb_s > 0 else f"{run.collective} measured no bandwidth"


def _left_out(runs: pd.DataFrame) -> Iterator[Finding]:
    began = runs["section"].notna() | (runs["error"] != "")
    died = began & ~runs["complete"] & (runs["hosts"].map(len) < 2)
    if sources := list(runs.loc[died, "source"].unique()):
        text = (
            f"{listing(Path(name).name for name in sources)}: a run stopped before it named its "
            "nodes, so a pair has failed that may not be among these. See the job's output."
        )
        yield Finding("problem", "failed-pair", text, sources)
    if sources := list(runs.loc[~died, "source"].unique()):
        text = f"{listing(Path(name).name for name in sources)}: no run on two nodes. Left out."
        yield Finding("warning", "not-a-pair", text, sources)


def _slow_elsewhere(others: pd.DataFrame, verdicts: Verdicts) -> Iterator[Finding]:
    bad = verdicts.rails[0].bad
    for (collective, ranks), runs in others.groupby(["collective", "ranks"]):
        if len(rates := _comparable(runs)[0]) < 3:
            continue
        floor = median(rates) * (1 - max(_OTHER_COLLECTIVE_TOLERANCE, verdicts.tolerance))
        pairs = [pair for pair in runs["hosts"][rates.index[rates < floor]] if pair not in bad]
        if pairs:
            text = (
                f"{listing(map('–'.join, pairs))}: slow in {collective} on {ranks} ranks, "
                "though not in the runs that the verdicts follow. Run these pairs again."
            )
            yield Finding("warning", "slow-elsewhere", text, [n for pair in pairs for n in pair])
