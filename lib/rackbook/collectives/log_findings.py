"""What went wrong with the runs in a log, apart from their figures."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rackbook.collectives.identify import UNKNOWN, LoggedRun, group_size
from rackbook.inputs.units import format_size
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, at_most


def run_findings(runs: Sequence[LoggedRun], rdma: bool = False) -> list[Finding]:
    by_file = defaultdict(list)
    for run in runs:
        by_file[run.label].append(run)
    findings = at_most(
        finding
        for label, own in by_file.items()
        for finding in (*_deaths(label, own), *_oddities(label, own), *_doubts(label, own, rdma))
    )
    if inferred := [run for run in runs if run.basis == "inferred" and run.section.rows]:
        guesses = listing(dict.fromkeys(f"{run.collective} in {run.label}" for run in inferred), 4)
        text = f"Where a log does not name its collective, it is inferred: {guesses}."
        labels = list(dict.fromkeys(run.label for run in inferred))
        findings.append(Finding("info", "collective-inferred", text, labels))
    return findings


def _name(run: LoggedRun) -> str:
    rows = [row for row in run.section.rows if run.section.halves(row)]
    about = [run.collective] if run.collective != UNKNOWN else []
    about += [f"after {format_size(rows[-1].bytes)}"] if rows else []
    return f"run {run.index + 1}" + (f" ({', '.join(about)})" if about else "")


def _counts_wrong(run: LoggedRun) -> bool:
    section = run.section
    cells = (half[3] for row in section.rows for half in section.halves(row).values())
    counted = "#wrong" in (section.columns or []) and not section.mixed
    return counted and any(cell not in ("0", "N/A") for cell in cells)


def _oddities(label: str, runs: list[LoggedRun]) -> Iterator[Finding]:
    for run in runs:
        section = run.section
        if section.mixed:
            yield Finding(
                "problem",
                "separate-copies",
                f"{label}: several copies ran at once, each alone with "
                f"{count(len(section.devices), 'rank')}, and their lines are mixed, so no curve is "
                "drawn. Under mpirun or srun that means a build without MPI: rebuild with MPI=1.",
                [label],
            )
        elif section.devices and section.rows and not group_size(section):
            text = f"{label}: its list of ranks has gaps, or does not fit its bus bandwidth."
            text += " It is held against no other figure. Give the whole log."
            yield Finding("warning", "partial-log", text, [label])
        if section.average is not None and not any(map(section.halves, section.rows)):
            text = f"{label}: no row of {_name(run)} could be read. Give the log unedited."
            yield Finding("problem", "unreadable-run", text, [label])
        if section.average is not None and section.error and not section.out_of_bounds:
            text = f"{label}: {_name(run)} finished, but the log also says: {section.error}."
            yield Finding("warning", "log-error", f"{text} A later run may be missing.", [label])


def _deaths(label: str, runs: list[LoggedRun]) -> Iterator[Finding]:
    cut = [run for run in runs if run.section.average is None]
    if any(run.section.mixed for run in runs):  # each copy's first line began a section
        cut = [run for run in cut if run.section.error]
    pasted = [
        run
        for run in cut
        if run.section.rows
        and not (run.section.has_start or run.section.error or run.section.binary)
    ]
    if pasted:
        yield Finding(
            "warning",
            "partial-log",
            f"{label}: this is a table without its run's first and last lines, so it is not known "
            "whether the run finished. Give the whole log to have it judged.",
            [label],
        )
    by_cause = defaultdict(list)
    for run in cut:
        if not any(run is table for table in pasted):
            said = list(filter(None, [run.section.error, run.section.warning]))
            by_cause[" · ".join(said)].append(run)
    for cause, died in by_cause.items():
        what = listing(map(_name, died))
        why = f": {cause}." if cause else ", and the log does not say why."
        yield Finding(
            "problem",
            "run-died",
            f"{label}: {what} stopped early{why} Run it again with NCCL_DEBUG=WARN.",
            [label, *dict.fromkeys(host for run in died for host in run.hosts)],
        )


def _doubts(label: str, runs: list[LoggedRun], rdma: bool) -> Iterator[Finding]:
    measured = [run for run in runs if run.section.rows]
    if unknown := [run for run in measured if run.collective == UNKNOWN]:
        yield Finding(
            "warning",
            "collective-unknown",
            f"{label}: the collective is unknown, as the log does not name it and its table fits "
            f"{unknown[0].basis or 'none that we know'}. Say which with -p collectives=NAME.",
            [label],
        )
    for run in runs:
        section = run.section
        yield from section.transport.findings(f"{label}: ", len(run.hosts) or None, rdma=rdma)
        places = Counter((device.host, device.place) for device in section.devices.values())
        if shared := [f"GPU {place} of {host}" for (host, place), n in places.items() if n > 1]:
            text = f"{label}: ranks share {listing(shared)}, so this measures no link between GPUs."
            yield Finding("warning", "shared-gpu", f"{text} Give each rank its own.", [label])
        if section.size_limit:
            text = f"{label}: sizes over {format_size(section.size_limit)} did not fit in memory."
            yield Finding("info", "size-skipped", text, [label])
        if section.out_of_bounds and not _counts_wrong(run):
            text = f"{label}: {run.collective} failed its own check of the values. Trust no figure."
            yield Finding("problem", "wrong-values", text, [label])
