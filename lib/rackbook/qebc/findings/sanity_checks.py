"""Checks for wrong output, slow nodes, and conditions that make the results misleading."""

from collections.abc import Iterator

import pandas as pd

from rackbook.inputs.units import format_number, format_size
from rackbook.prose import count, listing
from rackbook.qebc.analysis import Measurement, hosts_of, like_first_row
from rackbook.qebc.readers.tables import read_tables
from rackbook.qebc.workload import loads
from rackbook.record import shared_findings
from rackbook.record.findings import Finding
from rackbook.stats.variation import stragglers

_MAX_PREEMPTED = 0.05
_MIN_HUGE_PAGES = 0.5
_HUGE_PAGES_MATTER_BYTES = 64 << 20


def findings(measured: Measurement) -> Iterator[Finding]:
    if not measured.variants.empty:  # a table of timings alone does not have these facts
        yield from _wrong_output(measured)
        yield from _builds(measured)
        yield from _inputs(measured)
        yield from _hardware(measured)
    yield from _timings(measured)


def _where(measured: Measurement, variants: pd.DataFrame) -> tuple[str, list[str]]:
    """The hosts of these rows, as text and as subjects. Both are empty if that is every host."""
    hosts = hosts_of(variants)
    if {*hosts} >= {*measured.launches["host"]}:
        return "", []
    return f" on {listing(hosts)}", hosts


def _wrong_output(measured: Measurement) -> Iterator[Finding]:
    wrong = measured.variants[measured.variants["status"] == "wrong"]
    for row in wrong.itertuples():
        where, hosts = _where(measured, wrong.loc[[row.Index]])
        is_eager = row.variant == "eager"
        text = (
            f"`{row.variant}` with {row.dtype} gives wrong output{where}, so its times are left "
            f"out. Compared with {'the float model' if is_eager else '`eager`'}, its relative "
            f"error is {row.error if is_eager else row.difference:.3g}."
        )
        if hosts:
            text += " The other nodes are correct. Check the memory and software of the named ones."
            yield Finding("problem", "wrong-output", text, [row.variant, *hosts])
        elif row.variant == "row_wise" and any(it.mean for it in measured.spec.listed_tables()):
            text += " TorchRec sums the means of the shards. Do not shard tables with mean pooling"
            yield Finding("warning", "wrong-output", f"{text} by row.", [row.variant])
        else:
            text += " Do not use it for serving. Check the versions of TorchRec and FBGEMM."
            yield Finding("problem", "wrong-output", text, [row.variant])


def _builds(measured: Measurement) -> Iterator[Finding]:
    variants = measured.variants
    for reason, rows in variants[variants["status"] == "refused"].groupby("reason", sort=False):
        names, dtypes = (list(rows[column].unique()) for column in ("variant", "dtype"))
        where, hosts = _where(measured, rows)
        text = f"{listing(f'`{name}`' for name in names)} with {listing(dtypes)} could not be "
        text += f"built{where}: {reason.rstrip('.')}."
        matters = hosts or "eager" in names
        yield Finding("warning" if matters else "info", "refused", text, names + hosts)
    built = variants[variants["status"] == "ok"]
    for name, rows in built[built["variant"].isin(["compile", "aot"])].groupby("variant"):
        text = f"`{name}` took up to {format_number(rows['build_s'].max())} s to build."
        yield Finding("info", "build-time", text, [name])
    accelerated = built[(built["variant"] == "accelerated") & (measured.node["device"] == "cpu")]
    for reason, rows in accelerated.groupby("reason"):
        where, hosts = _where(measured, rows)
        text = f"`accelerated` could not use its C kernel{where}: {reason}. Without the kernel, "
        yield Finding("warning", "no-kernel", f"{text}large batches gain less.", hosts)
    large = accelerated[accelerated["model_bytes"] > _HUGE_PAGES_MATTER_BYTES]
    if (share := large["huge_pages"].min()) < _MIN_HUGE_PAGES:
        text = (
            f"Only {share:.0%} of the tables of `accelerated` are on huge pages, so large batches "
            "gain less. Huge pages need Linux 6.1, free memory, and `madvise` or `always` in "
            "/sys/kernel/mm/transparent_hugepage/enabled."
        )
        yield Finding("warning", "no-huge-pages", text)


def _inputs(measured: Measurement) -> Iterator[Finding]:
    spec, node = measured.spec, measured.node
    pairs = zip(spec.listed_tables(), spec.capped_tables(), strict=True)
    if capped := [table for listed, table in pairs if table != listed]:
        text = (
            f"`max_rows` reduced {count(len(capped), 'table')} to {capped[0].rows:,} rows. Larger "
            "tables miss the cache more often. Increase `max_rows` to measure the full size."
        )
        names = [table.name for table in capped]
        yield Finding("warning" if spec.table_file else "info", "rows-capped", text, names)
    if spec.table_file and (ignored := read_tables(spec.table_file).ignored):
        text = f"These columns of {spec.table_file.name} were not used: {listing(ignored)}."
        yield Finding("warning", "columns-ignored", text, ignored)
    if node["folded"]:
        text = "Recorded ids that were out of range were taken modulo the number of rows. This "
        yield Finding("info", "ids-folded", f"{text}affects {count(int(node['folded']), 'id')}.")
    if node["passes"] > 1:
        text = (
            f"The recorded ids were replayed up to {format_number(node['passes'])} times per "
            "launch. Their rows stayed in the cache, so the measured latency is too low. Record "
            "more ids, or lower `calls`."
        )
        yield Finding("warning", "ids-reused", text)


def _hardware(measured: Measurement) -> Iterator[Finding]:
    spec, node, summary = measured.spec, measured.node, measured.summary
    base, *others = loads(spec.threads, spec.replicas, node["ranks"])
    if skipped := [
        f"{count(load.replicas, 'replica')} × {count(load.threads, 'thread')}"
        for load in others
        if load.threads * load.replicas > node["cores"]
        and (load.threads == base.threads or load.replicas == base.replicas)
    ]:
        text = f"Not measured, because a node has only {count(node['cores'], 'core')}: "
        yield Finding("info", "too-few-cores", f"{text}{listing(skipped)}.")
    if node["device"] != "cpu":
        text = "These results were measured on GPUs. To measure the CPUs, set `-p device=cpu`."
        yield Finding("info", "gpu", text)
    elif cached := listing(summary[summary["model_bytes"] < node["cache_bytes"]]["dtype"].unique()):
        yield shared_findings.measured_on_cpu(
            f"With {cached}, the model fits in the {format_size(node['cache_bytes'])} CPU cache. "
            "A larger model will be slower."
        )
    else:
        yield shared_findings.measured_on_cpu()


def _timings(measured: Measurement) -> Iterator[Finding]:
    summary = measured.summary
    if len(preempted := summary[summary["preempted"] > _MAX_PREEMPTED]):
        text = (
            f"In {len(preempted):,} of {count(len(summary), 'case')}, other processes used the "
            f"benchmark's core for up to {preempted['preempted'].max():.0%} of the time. This "
            "increases p99 latency and lowers throughput. Measure on an idle machine."
        )
        yield Finding("warning", "busy-host", text)
    yield from shared_findings.unstable(
        {f"median of {count(len(summary), 'case')}": summary["spread"].median()},
        "In a typical case, p50 latency",
        "Use an idle machine, pin the replicas with `-p cores=all`, or increase `launches`.",
        subjects=[],
    )
    if not summary["complete"].all():
        yield shared_findings.incomplete("warning")
    rows = like_first_row(measured.launches, "variant", "dtype", "pooling", "threads", "replicas")
    times = rows[rows["batch"] == rows["batch"].max()].groupby("host")["p50_us"].agg(list)
    for host, ratio in stragglers(times.to_dict(), "lower").items():
        text = (
            f"{host} takes {ratio:.2f}× as long as the median node at the largest batch size, and "
            "is slower in every launch. Check its memory and its other processes."
        )
        yield Finding("problem", "slow-node", text, host)
