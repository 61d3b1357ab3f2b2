"""Verdicts from two-node nccl-tests logs, and from the tables of an earlier run."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from statistics import fmean, median_low
from typing import Any

import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import natural
from rackbook.inputs.units import format_size
from rackbook.node_pairs.analysis import COLLAPSE, SETTINGS, Verdicts
from rackbook.node_pairs.diagnosis import healthy_rate, shared_domain
from rackbook.node_pairs.nvlink import infer_domains, outside_domains
from rackbook.node_pairs.spec import Survey
from rackbook.prose import count, listing
from rackbook.record.findings import Finding
from rackbook.run import Run

_OTHER_COLLECTIVE_TOLERANCE = 0.2
_LARGE_BYTES = 8 << 20  # the results of smaller messages are too noisy to be judged alone


def as_verdicts(data: Verdicts | pd.DataFrame) -> Verdicts:
    """Judge a `links` table or a table of `read_runs`. Verdicts are returned unchanged."""
    if isinstance(data, Verdicts):
        return data
    columns = set(getattr(data, "columns", ()))
    if {"hosts", "average_gb_s"} <= columns:
        return from_logs(data)
    if not {"node_a", "node_b", "alone"} <= columns or data.empty:
        raise UsageError(
            "this needs the individual measurements of node pairs. Pass the result of `measure`, "
            "`from_logs` or `read_runs`, or a saved `links` table with at least one row."
        )
    settings = data.reindex(columns=SETTINGS).iloc[0].dropna()
    return Verdicts(data, **settings)


def from_logs(runs: pd.DataFrame, survey: Survey | None = None, run: Run | None = None) -> Verdicts:
    """Judge the node pairs in two-node nccl-tests logs. Returns the same object as `measure`.

    runs: the table that `rackbook.collectives.read_runs` returns.
    survey: gives `tolerance` and `link_gbit_s`. Default: `Survey()`.
    run: if given, its report says which logs the results come from.
    """
    if "hosts" not in runs:
        raise UsageError("expected the table that `rackbook.collectives.read_runs` returns.")
    survey = survey or Survey()
    runs = runs.assign(hosts=_hosts(runs))
    is_pair = runs["hosts"].map(len) == 2
    if not is_pair.any():
        raise UsageError(
            "none of these logs has a run on exactly two nodes, with the `Rank` lines that name "
            "them. Give one log per pair of nodes, or use the collectives notebook."
        )
    findings = list(_left_out(runs[~is_pair]))
    runs = runs[is_pair]
    finished = _sweeps(runs[runs["complete"] & runs["busbw_gb_s"].map(bool)])
    # Compare only runs of the same collective and rank count. sendrecv tests a link most directly.
    kinds = Counter(zip(finished["collective"], finished["ranks"].fillna(0), strict=True))
    common = [kind for kind, n in kinds.items() if n >= 0.5 * max(kinds.values())]
    kind = max(common, key=lambda k: (k[0] == "sendrecv", kinds[k], k[1]), default=("unknown", 0))
    is_kind = (finished["collective"] == kind[0]) & (finished["ranks"].fillna(0) == kind[1])
    rates, sizes = _comparable(finished[is_kind])
    used = finished.loc[rates.index]

    rows = list(_samples(runs, rates))
    judged = {(row["node_a"], row["node_b"]) for row in rows}
    if not rows:
        raise UsageError(
            "these logs have no message size in common. Give logs with the same sizes."
        )
    if unlike := list(runs.loc[[pair not in judged for pair in runs["hosts"]], "source"].unique()):
        text = (
            f"Some pairs were not checked: {_file_names(unlike)}. They have no {kind[0]} run with "
            "the same sizes and rank count as the other logs. Run them again with those settings."
        )
        findings.append(Finding("warning", "pair-left-out", text, unlike))

    same_test = finished[~is_kind & (finished["collective"] == kind[0])]
    if len(others := same_test[~same_test["source"].isin(unlike)]):
        text = (
            f"The verdicts use only the runs with {kind[1]} ranks. To check the runs with "
            f"{listing(others['ranks'].dropna().unique())} ranks, read their logs separately."
        )
        findings.append(Finding("warning", "pair-left-out", text, others["source"].unique()))

    gpus = listing(sorted(set(filter(None, runs["gpu"]))), 3)
    span = " to ".join(dict.fromkeys(map(format_size, sizes[:1] + sizes[-1:])))
    source = f"nccl-tests {kind[0]}" + f", {span}," * bool(span) + f" on {gpus or 'unknown GPUs'}"
    if run:
        run.environment["imported"] = f"From {count(runs['source'].nunique(), 'log')}: {source}"
        run.environment["conditions"] = {"collective": kind[0], "ranks": int(kind[1]), "GPU": gpus}
    peaks = used["busbw_gb_s"].map(lambda sweep: max(sweep.values()))
    domains = infer_domains(dict(zip(used["hosts"], peaks, strict=True)), gpus, *kind)
    nvlink = runs["hosts"].map(lambda pair: shared_domain(pair, domains)).notna()
    network_peaks = peaks[~nvlink[peaks.index]]
    verdicts = Verdicts(
        pd.DataFrame(rows).assign(
            trial=range(len(rows)),
            nvlink_domain=[shared_domain((row["node_a"], row["node_b"]), domains) for row in rows],
        ),
        survey.tolerance,
        source,
        link_gbit_s=survey.link_gbit_s,
        peak_gb_s=healthy_rate(network_peaks if len(network_peaks) else peaks, survey.tolerance)[0],
        findings=findings,
        largest_bytes=max(sizes, default=None),
        sizes=pd.DataFrame(
            [
                (*run.hosts, size, run.busbw_gb_s[size])
                for run in used.itertuples()
                for size in sizes
            ],
            columns=["node_a", "node_b", "bytes", "busbw_gb_s"],
        ),
    )
    verdicts.findings += _slow_elsewhere(
        finished.assign(nvlink=nvlink[finished.index])[~is_kind], verdicts
    )
    verdicts.findings += outside_domains(verdicts.nodes, domains)
    return verdicts


def _samples(runs: pd.DataFrame, rates: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """One sample per run that has `rates`. If any run of a file failed, only that run counts."""
    results = rates.to_dict("index")
    for (_, (a, b)), own in runs.groupby(["source", "hosts"], sort=False):
        own_runs = list(own.itertuples())
        failed = [run for run in own_runs if _error(run)][:1]
        for run in failed or [run for run in own_runs if run.Index in results]:
            gpus = sorted(getattr(run, "bus_ids", ()))
            row = {"node_a": a, "node_b": b}
            for column, node in (("bus_ids_a", a), ("bus_ids_b", b)):
                row[column] = " ".join(bus_id for host, bus_id in gpus if host == node) or None
            if failed:
                yield row | {"error": _error(run), "corrupt": any(own["wrong"])}
            else:
                yield row | results[run.Index]


def _hosts(runs: pd.DataFrame) -> list[tuple[str, ...]]:
    """Each run's nodes. If it died before naming them, use its file's other runs, or its path."""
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
    # If a pair has a real log, a file with a similar name and no run is not a failure of the pair.
    bare = runs["section"].isna() & (runs["error"] == "")
    logged = set(compress(found, ~bare))
    return [
        () if is_bare and own in logged else own for own, is_bare in zip(found, bare, strict=True)
    ]


def _pattern(path: str, hosts: tuple[str, ...]) -> str | None:
    """A regular expression that finds the two hosts in paths like this one, with other numbers."""
    spans = [[*re.finditer(rf"{re.escape(host)}(?!\d)", path)][-1:] for host in hosts]
    if len(hosts) != 2 or not all(spans):
        return None
    first, second = sorted((span[0] for span in spans), key=lambda match: match.start())
    parts = [first[0], path[first.end() : second.start()], second[0], path[second.end() :]]
    return "({}){}({}){}$".format(*(re.sub(r"\d+", r"\\d+", re.escape(part)) for part in parts))


def _sweeps(runs: pd.DataFrame) -> pd.DataFrame:
    """Merge a pair's runs of different sizes, such as one size per run, into one sweep."""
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


def _comparable(runs: pd.DataFrame) -> tuple[pd.DataFrame, list[int]]:
    """Return each run's `busbw_gb_s` and `largest_gb_s` over the usual sizes, and those sizes."""
    usual = Counter(map(frozenset, runs["busbw_gb_s"])).most_common(1)
    sizes = sorted(usual[0][0]) if usual else []
    # A run may start at a larger size than the others, but it must include the largest size.
    reaching = [own for own in runs["busbw_gb_s"] if sizes[-1] in own]
    shared = [size for size in sizes if all(size in own for own in reaching)]
    sizes = shared if len(shared) > len(sizes) / 2 else sizes
    whole = runs["busbw_gb_s"][[set(sizes) <= set(own) for own in runs["busbw_gb_s"]]]
    means = whole.map(lambda own: fmean(own[size] for size in sizes)).astype(float)
    # Prefer the log's own average. It has six digits, while a slow link's rows can print as 0.00.
    same = [len(own) == len(sizes) for own in whole]
    average = runs["average_gb_s"][means.index].astype(float).where(same, means)
    has_large = len(sizes) > 1 and sizes[-1] >= _LARGE_BYTES
    largest = whole.map(lambda own: own[sizes[-1]] if has_large else None).astype(float)
    return pd.DataFrame({"busbw_gb_s": average, "largest_gb_s": largest}), sizes


def _error(run: Any) -> str | None:
    if pd.isna(run.section):
        return f"{Path(run.source).name} contains no run"
    if run.wrong:
        return f"{run.collective} gave wrong values"
    if not run.complete:
        return f"{run.collective} stopped early" + (f": {run.error}" if run.error else "")
    return None if run.average_gb_s > 0 else f"{run.collective} measured no bandwidth"


def _file_names(paths: list[str]) -> str:
    return listing(Path(path).name for path in paths)


def _left_out(runs: pd.DataFrame) -> Iterator[Finding]:
    began = runs["section"].notna() | (runs["error"] != "")
    died = began & ~runs["complete"] & (runs["hosts"].map(len) < 2)
    if sources := list(runs.loc[died, "source"].unique()):
        text = (
            f"A run stopped before it printed its node names: {_file_names(sources)}. That pair "
            "failed, but may be missing from this report. Find its nodes in the job's output."
        )
        yield Finding("problem", "failed-pair", text, sources)
    if sources := list(runs.loc[~died, "source"].unique()):
        text = f"Files that contain no two-node run were ignored: {_file_names(sources)}."
        yield Finding("warning", "not-a-pair", text, sources)


def _slow_elsewhere(others: pd.DataFrame, verdicts: Verdicts) -> Iterator[Finding]:
    bad = {pair for rail in verdicts.rails.values() for pair in rail.bad}
    losses = {"busbw_gb_s": _OTHER_COLLECTIVE_TOLERANCE, "largest_gb_s": COLLAPSE}
    for (collective, ranks, _), runs in others.groupby(["collective", "ranks", "nvlink"]):
        if len(rates := _comparable(runs)[0]) < 3:
            continue
        floors = rates.median() * (1 - pd.Series(losses).clip(lower=verdicts.tolerance))
        slow = rates.index[(rates < floors).any(axis="columns")]
        pairs = [pair for pair in runs["hosts"][slow] if pair not in bad]
        if pairs:
            text = (
                f"Some pairs are slow in {collective} with {ranks} ranks, but not in the runs used "
                f"for the verdicts: {listing(map('–'.join, pairs))}. Run these pairs again."
            )
            yield Finding("warning", "slow-elsewhere", text, [n for pair in pairs for n in pair])
