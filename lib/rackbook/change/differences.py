"""What differed between two runs, besides their results."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rackbook.inputs.units import label
from rackbook.prose import listing
from rackbook.record.result import Result
from rackbook.report import environment


class Difference(NamedTuple):
    kind: str
    name: str
    before: str
    after: str


def between(kind: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Difference]:
    for name in dict.fromkeys([*before, *after]):
        if before.get(name) != after.get(name):
            shown = (side.get(name) for side in (before, after))
            texts = ("none" if it in (None, "", {}, []) else label(name, it) for it in shown)
            yield Difference(kind, name, *texts)


def differences(before: Result, after: Result) -> list[Difference]:
    ours, theirs = _traits(before), _traits(after)
    found = [
        difference
        for kind in ours
        # Imported results have no record of their hardware, which is not a difference.
        if kind != "hardware" or (ours[kind] and theirs[kind])
        for difference in between(kind, ours[kind], theirs[kind])
    ]
    setup = {difference.name for difference in found if difference.kind == "setup"}
    return [it for it in found if it.kind == "setup" or it.name not in setup]


def _traits(result: Result) -> dict[str, Mapping[str, Any]]:
    recorded = result.environment
    nodes = recorded.get("nodes", [])
    rows = environment.node_rows(recorded)
    # If these differ, a ratio compares two different setups, not one setup at two times.
    setup = {
        "notebook": result.notebook,
        "source": "files" if "imported" in recorded else "a measurement",
        "engine": None if "imported" in recorded else result.parameters.get("engine"),
        "device": recorded.get("device"),
        "GPU": environment.hardware(recorded) if recorded.get("device") == "cuda" else None,
        "ranks": len(recorded.get("ranks", [])),
        "nodes": len(nodes),
        **recorded.get("conditions", {}),
    }
    hardware = {
        "hosts": listing((node["host"] for node in nodes), 16),
        **{
            name: listing(sorted({row[column] for row in rows}))
            for column, name in enumerate(["CPU", "GPUs", "links"], 1)
        },
        "nccl.conf": nodes and nodes[0].get("nccl_conf"),
    }
    return {
        "setup": {name: str(value) for name, value in setup.items() if value},
        "parameter": result.parameters,
        "variable": recorded.get("variables", {}),
        "version": recorded.get("versions", {}),
        "hardware": hardware if nodes else {},
    }
