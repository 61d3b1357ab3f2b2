"""Findings about what the figures do not show, or should not be trusted for."""

from collections.abc import Iterator

import pandas as pd

from rackbook.inputs.units import format_number, format_size
from rackbook.prose import count, listing
from rackbook.qebc.measuring import Measurement, hosts_of, like_the_first
from rackbook.qebc.tables import read_tables
from rackbook.record.findings import Finding
from rackbook.stats.variation import stragglers

_UNSTABLE = 0.2  # the usual case's range over launches
_PREEMPTED = 0.05
_FEW_HUGE_PAGES = 0.5
_HUGE_PAGES_MATTER = 64 << 20


def about(measured: Measurement) -> Iterator[Finding]:
    yield from _wrong(measured)
    yield from _variants(measured)
    yield from _inputs(measured)
    yield from _machine(measured)


def _where(measured: Measurement, variants: pd.DataFrame) -> tuple[str, list[str]]:
    """The nodes that these rows are true of, in words and as subjects, unless that is all."""
    hosts = hosts_of(variants)
    return (
        ("", []) if {*hosts} >= {*measured.launches["host"]} else (f" on {listing(hosts)}", hosts)
    )


def _wrong(measured: Measurement) -> Iterator[Finding]:
    wrong = measured.variants[measured.variants["status"] == "wrong"]
    for row in wrong.itertuples():
        where, hosts = _where(measured, wrong.loc[[row.Index]])
        off = (
            f"{row.error:.3g} of the float model's"
            if row.variant == "eager"
            else f"{row.difference:.3g} of eager's"
        )
        text = (
            f"{row.variant} with {row.dtype} is off by {off} output{where}, so it has no figures."
        )
        if hosts:
            text += " The other nodes get it right, so check the memory and the software there."
            yield Finding("problem", "wrong-output", text, [row.variant, *hosts])
        elif row.variant == "row_wise" and any(it.mean for it in measured.spec.listed_tables()):
            text += " TorchRec adds up each shard's mean, so shard mean-pooled tables another way."
            yield Finding("warning", "wrong-output", text, [row.variant])
        else:
            text += " Do not serve with it; check the versions of TorchRec and FBGEMM."
            yield Finding("problem", "wrong-output", text, [row.variant])


def _variants(measured: Measurement) -> Iterator[Finding]:
    variants = measured.variants
    for reason, rows in variants[variants["status"] == "refused"].groupby("reason", sort=False):
        names, dtypes = (list(rows[column].unique()) for column in ("variant", "dtype"))
        where, hosts = _where(measured, rows)
        text = f"Refused{where}: {listing(names)} with {listing(dtypes)}. {reason.rstrip('.')}."
        yield Finding(
            "warning" if hosts or "eager" in names else "info", "refused", text, names + hosts
        )
    built = variants[variants["status"] == "ok"]
    for name, rows in built[built["variant"].isin(["compile", "aot"])].groupby("variant"):
        text = f"{name} took up to {format_number(rows['build_s'].max())} s to build."
        yield Finding("info", "build-time", text, [name])
    ours = built[(built["variant"] == "accelerated") & (measured.node["device"] == "cpu")]
    for reason, rows in ours.groupby("reason"):
        where, hosts = _where(measured, rows)
        text = (
            f"accelerated ran without its own kernel{where}, so large batches gain less: {reason}."
        )
        yield Finding("warning", "no-kernel", text, hosts)
    large = ours[ours["model_bytes"] > _HUGE_PAGES_MATTER]
    if (share := large["huge_pages"].min()) < _FEW_HUGE_PAGES:
        yield Finding(
            "warning",
            "no-huge-pages",
            f"Only {share:.0%} of accelerated's tables got huge pages. That takes Linux 6.1, free "
            "memory, and `madvise` or `always` in /sys/kernel/mm/transparent_hugepage/enabled.",
        )


def _inputs(measured: Measurement) -> Iterator[Finding]:
    spec, node = measured.spec, measured.node
    pairs = zip(spec.listed_tables(), spec.capped_tables(), strict=True)
    if capped := [table for listed, table in pairs if table != listed]:
        text = f"{count(len(capped), 'table')} had more than {capped[0].rows:,} rows, and "
        text += "ran with that many. Larger ones miss the cache more often: raise max_rows."
        names = [table.name for table in capped]
        yield Finding("warning" if spec.table_file else "info", "rows-capped", text, names)
    if spec.table_file and (ignored := read_tables(spec.table_file).ignored):
        text = f"In {spec.table_file.name}, these columns were not used: {listing(ignored)}."
        yield Finding("warning", "columns-ignored", text, ignored)
    if node["folded"]:
        text = f"Recorded ids beyond their table were taken modulo its rows: {node['folded']:,.0f}."
        yield Finding("info", "ids-folded", text)
    if node["passes"] > 1:
        yield Finding(
            "warning",
            "ids-reused",
            f"The recording is too short: a launch went through it up to "
            f"{format_number(node['passes'])} times, so its rows stayed in the cache and the times "
            "are flattering. Record more, or lower calls.",
        )


def _machine(measured: Measurement) -> Iterator[Finding]:
    spec, node, summary = measured.spec, measured.node, measured.summary
    first, *others = spec.loads(node["ranks"])
    if left_out := [
        f"{count(load.replicas, 'replica')} of {count(load.threads, 'thread')}"
        for load in others
        if load.threads * load.replicas > node["cores"]
        and (load.threads == first.threads or load.replicas == first.replicas)
    ]:
        text = (
            f"Left out, since there are only {count(node['cores'], 'core')}: {listing(left_out)}."
        )
        yield Finding("info", "too-few-cores", text)
    if (crowded := summary[summary["preempted"] > _PREEMPTED]).size:
        yield Finding(
            "warning",
            "busy-host",
            f"In {len(crowded):,} of {count(len(summary), 'case')}, other processes held the "
            f"core for up to {crowded['preempted'].max():.0%} of the time. That inflates p99 and "
            "lowers throughput, so measure on an idle machine.",
        )
    if (spread := summary["spread"].median()) > _UNSTABLE:
        text = f"Launches are typically {spread:.0%} apart. Use an idle machine, pin with "
        yield Finding("warning", "unstable", f"{text}cores=all, or raise launches.")
    if not summary["complete"].all():
        text = "A launch broke off. Its figures are kept, and marked as incomplete."
        yield Finding("warning", "incomplete", text)
    rows = like_the_first(measured.launches, "variant", "dtype", "pooling", "threads", "replicas")
    times = rows[rows["batch"] == rows["batch"].max()].groupby("host")["p50_us"].agg(list)
    for host, ratio in stragglers(times.to_dict(), "lower").items():
        text = f"{host} takes {ratio:.2f} × the median node's time at the largest batch, in every "
        yield Finding("problem", "slow-node", f"{text}launch. Check its memory and its load.", host)
    if node["device"] == "cpu":
        small = summary[summary["model_bytes"] < node["cache_bytes"]]["dtype"].unique()
        text = "These are CPU figures, and say nothing about GPUs."
        if len(small):
            text += f" In {listing(small)} the model fits the {format_size(node['cache_bytes'])} "
            text += "cache, so a larger one will be slower."
        yield Finding("info", "cpu", text)
    else:
        yield Finding("info", "gpu", "These are GPU figures. For the CPU's, set device=cpu.")
