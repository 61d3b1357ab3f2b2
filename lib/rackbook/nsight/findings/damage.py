"""Findings about events that the profiler recorded wrongly, or did not record."""

from collections import Counter
from collections.abc import Iterator

from rackbook.nsight.analysis.digest import Digest
from rackbook.nsight.analysis.profile import Profile
from rackbook.prose import count, listing
from rackbook.record.findings import Finding

_NOUNS = {
    "kernels": "kernel",
    "graphs": "CUDA graph launch",
    "copies": "memory transfer",
    "api": "API call",
    "ranges": "range",
    "operators": "operator",
}
_MAX_DIAGNOSTICS, _MAX_LENGTH = 3, 300


def headline(profile: Profile) -> str:
    """A clause for the answer, if the damage affects the values per step."""
    if any(not own.about["total_ns"] and _lost_gpu_events(own) for own in profile.digests.values()):
        return "the GPU's events are missing from the captures of at least one rank"
    return "GPU events are missing, so the results are not reliable" if profile.has_gaps else ""


def _lost_gpu_events(own: Digest) -> bool:
    return bool(own.damage.missing or own.damage.impossible.keys() & {"kernels", "graphs"})


def find(profile: Profile) -> Iterator[Finding]:
    digests = profile.digests.values()
    if damaged := [own for own in digests if own.damage.impossible]:
        kinds = sum((Counter(own.damage.impossible) for own in damaged), Counter[str]())
        events = listing(count(number, _NOUNS[kind]) for kind, number in kinds.items())
        text = (
            f"In {listing(_sources(damaged), 3)}, {events} had impossible times, such as outside "
            f"the capture. Those events were left out.{_effect(profile)} This is a fault of the "
            "profiler, not of the job. If many events are affected, capture again with fewer steps "
            "or a newer profiler."
        )
        yield Finding("warning", "impossible-times", text, _sources(damaged))
    if damaged := [own for own in digests if own.damage.missing]:
        launches = count(sum(own.damage.missing for own in damaged), "kernel launch")
        text = (
            f"The GPU's events are missing for {launches} in {listing(_sources(damaged), 3)}."
            f"{_effect(profile)} Check that the profiler can load CUPTI, that it supports the "
            "installed driver, and that no other profiler is running. Then capture again."
        )
        yield Finding("warning", "gpu-events-missing", text, _sources(damaged))
    warned = [own for own in digests if own.diagnostics]
    said = dict.fromkeys(text[:_MAX_LENGTH] for own in warned for text in own.diagnostics)
    if quoted := listing((f"“{text}”" for text in said), _MAX_DIAGNOSTICS):
        text = f"nsys recorded these warnings in {listing(_sources(warned), 3)}: {quoted}."
        yield Finding("info", "nsys-warnings", text, _sources(warned))


def _sources(digests: list[Digest]) -> list[str]:
    return list(dict.fromkeys(own.about["source"] for own in digests))


def _effect(profile: Profile) -> str:
    if profile.has_gaps:
        return f" The times {profile.per} are not reliable, because lost work counts as idle time."
    steps = sum(len(own.steps) for own in profile.digests.values())
    if skipped := steps - len(profile.steps):
        return (
            f" The times {profile.per} use only the intact {profile.period}s ({steps - skipped:,} "
            f"of {steps:,} over all ranks). Plots of the whole capture show the gaps as idle time."
        )
    return ""
