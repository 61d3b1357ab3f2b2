"""Which nodes made launches fail."""

from collections import Counter
from collections.abc import Sequence

from rackbook.record.result import Result


def hosts_of(result: Result) -> list[str]:
    """The nodes that a notebook ran on, or tried to."""
    probed = [node["host"] for node in result.environment.get("nodes", [])]
    return list(result.environment.get("hosts", probed))


def lost(result: Result) -> set[str]:
    """The nodes that died or froze while a notebook ran."""
    return set(result.environment.get("lost", []))


def blamed(result: Result) -> set[str]:
    """The nodes where a launch failed first. The cause may still be software, or another node."""
    failures = (finding for finding in result.findings if finding.code == "launch-failed")
    named = {subject for finding in failures for subject in finding.subjects}
    return lost(result) | named.intersection(hosts_of(result))


def without_gpus(result: Result) -> set[str]:
    """The nodes that lack a GPU, unless all of them do."""
    findings = (finding for finding in result.findings if finding.code == "gpu-missing")
    hosts = set(hosts_of(result))
    named = hosts.intersection(subject for finding in findings for subject in finding.subjects)
    return named if named != hosts else set()


def blamed_twice(results: Sequence[Result]) -> set[str]:
    times = Counter(node for result in results for node in blamed(result))
    return {node for node, number in times.items() if number > 1}


def broken(results: Sequence[Result]) -> set[str]:
    """The nodes that were lost, lack a GPU, or failed twice in a stage that passed without them."""
    nodes = {node for result in results for node in lost(result) | without_gpus(result)}
    for passed in (result for result in results if result.status == "passed"):
        run = passed.folder.path.parent
        alike = [
            it for it in results if (it.notebook, it.folder.path.parent) == (passed.notebook, run)
        ]
        if len(hosts := hosts_of(passed)) > 1:  # one node alone does not use the network
            nodes |= blamed_twice(alike).difference(hosts)
    return nodes
