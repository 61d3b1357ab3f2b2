"""Findings about the runs in a log: failures, missing parts and wrong setups."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rackbook.collectives.analysis.tables import UNKNOWN
from rackbook.collectives.findings.transport import Hardware, transport_findings
from rackbook.collectives.readers.identification import LoggedRun, group_size
from rackbook.collectives.readers.logs import has_wrong_values
from rackbook.inputs.units import format_size
from rackbook.prose import listing
from rackbook.record.findings import Finding, at_most


def run_findings(runs: Sequence[LoggedRun], rdma: bool = False) -> list[Finding]:
    """`rdma` says that the nodes are known to have RDMA ports."""
    by_file = defaultdict(list)
    for run in runs:
        by_file[run.label].append(run)
    findings = at_most(
        finding
        for label, own in by_file.items()
        for finding in (
            *_unfinished(label, own),
            *_malformed(label, own),
            *_setup(label, own, rdma),
        )
    )
    if inferred := [run for run in runs if run.basis == "inferred" and run.section.rows]:
        names = listing(dict.fromkeys(f"{run.collective} in {run.label}" for run in inferred), 4)
        text = f"Some logs do not name their collective, so it was inferred: {names}."
        labels = list(dict.fromkeys(run.label for run in inferred))
        findings.append(Finding("info", "collective-inferred", text, labels))
    return findings


def separate_copies(label: str) -> Finding:
    text = (
        f"{label}: several independent copies of the test ran at the same time. Their lines are "
        "mixed, so the results are not plotted. Under mpirun or srun, this means that nccl-tests "
        "was built without MPI. Rebuild it with MPI=1."
    )
    return Finding("problem", "separate-copies", text, [label])


def _name(run: LoggedRun) -> str:
    rows = run.section.readable_rows
    details = [run.collective] if run.collective != UNKNOWN else []
    details += [f"last size {format_size(rows[-1].bytes)}"] if rows else []
    return f"run {run.index + 1}" + (f" ({', '.join(details)})" if details else "")


def _malformed(label: str, runs: list[LoggedRun]) -> Iterator[Finding]:
    for run in runs:
        section = run.section
        if section.mixed:
            yield separate_copies(label)
        elif section.devices and section.rows and not group_size(section):
            text = f"{label}: the list of ranks has gaps or does not match the bus bandwidth, so "
            text += "the run is not compared with other results. Provide the complete log."
            yield Finding("warning", "partial-log", text, [label])
        if section.saw_end and not section.has_results and not section.mixed:
            text = f"{label}: no row of {_name(run)} could be read. Provide the unedited log."
            yield Finding("problem", "unreadable-run", text, [label])
        if section.average is not None and section.error and not section.out_of_bounds:
            text = f"{label}: {_name(run)} finished, but the log has an error: {section.error}."
            yield Finding("warning", "log-error", f"{text} A later run may be missing.", [label])


def _unfinished(label: str, runs: list[LoggedRun]) -> Iterator[Finding]:
    unfinished = [run for run in runs if run.section.average is None]
    if any(run.section.mixed for run in runs):  # the first line of each copy started a section
        unfinished = [run for run in unfinished if run.section.error]
    by_cause = defaultdict(list)
    for run in unfinished:
        section = run.section
        is_cut = section.saw_end or not (section.has_start or section.binary)
        if is_cut and not section.error:
            if section.rows:
                text = f"{label}: the footer of {_name(run)} is missing or unreadable, so its "
                text += "results are marked as incomplete. Provide the complete, unedited log."
                yield Finding("warning", "partial-log", text, [label])
            elif not section.saw_end:
                text = f"{label}: {_name(run)} has no results. Provide the complete log."
                yield Finding("problem", "unreadable-run", text, [label])
        elif section.error or not (run.log.damage and section is run.log.sections[-1]):
            by_cause[" · ".join(filter(None, [section.error, section.warning]))].append(run)
    for cause, failed in by_cause.items():
        reason = f"The log says: {cause}." if cause else "The log does not say why."
        text = f"{label}: {listing(map(_name, failed))} stopped early. {reason}"
        hosts = dict.fromkeys(host for run in failed for host in run.hosts)
        text += " Run the test again with NCCL_DEBUG=WARN."
        yield Finding("problem", "run-died", text, [label, *hosts])


def _setup(label: str, runs: list[LoggedRun], rdma: bool) -> Iterator[Finding]:
    if unknown := [run for run in runs if run.section.rows and run.collective == UNKNOWN]:
        text = f"{label}: the log does not name its collective, and its results fit "
        text += f"{unknown[0].basis or 'no known collective'}. Set `-p collectives=NAME`."
        yield Finding("warning", "collective-unknown", text, [label])
    for run in runs:
        section = run.section
        nodes = len(run.hosts)
        hardware = Hardware(nodes or None, len(section.devices) // (nodes or 1), run.gpu, rdma)
        yield from transport_findings(section.transport, hardware, f"{label}: ")
        if section.too_slow:
            text = (
                f"{label}: nccl-tests reported FAILED for {run.collective}. Its average bus "
                f"bandwidth of {section.average:g} GB/s is over 10% below NCCL_TESTS_MIN_BW. Look "
                "for a slow node or link, or correct that limit."
            )
            yield Finding("problem", "test-failed", text, [label])
        users = Counter((device.host, device.address) for device in section.devices.values())
        if shared := [f"GPU {address} of {host}" for (host, address), n in users.items() if n > 1]:
            text = f"{label}: several ranks share {listing(shared)}, so the results do not measure "
            text += "a link between GPUs. Give each rank its own GPU."
            yield Finding("warning", "shared-gpu", text, [label])
        if section.size_limit:
            text = f"{label}: sizes over {format_size(section.size_limit)} did not fit in memory."
            yield Finding("info", "size-skipped", text, [label])
        if section.out_of_bounds and (section.mixed or not has_wrong_values(run)):
            text = f"{label}: {run.collective} failed the correctness check of nccl-tests."
            yield Finding("problem", "wrong-values", f"{text} Do not trust its results.", [label])
