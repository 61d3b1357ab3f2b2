"""The list of nodes that jobs should avoid, in the terms of each scheduler."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from rackbook.record.folder import write_text

_OPTION = "--exclude="
_ADVICE = re.compile(rf"`(?:sbatch |--sbatch=)?{_OPTION}([^`]+)`")


def is_safe_name(node: str) -> bool:
    """Whether a node's name, which may come from an imported file, can be put into a command."""
    return bool(re.fullmatch(r"\w[\w.-]*", node, re.ASCII))


def write_exclude(folder: Path, nodes: Iterable[str], launcher: str | None = None) -> str:
    """Write `exclude.txt`, and return its text. For Kubernetes, write `exclude.yaml` too.

    It contains `--exclude=node3,node9`, or is empty, so `sbatch $(cat exclude.txt)` always works.
    `exclude.yaml` is a pod template with the same effect.
    """
    names = list(filter(is_safe_name, nodes))
    if launcher == "kubernetes":
        write_text(folder / "exclude.yaml", _pod_template(names))
    option = f"{_OPTION}{','.join(names)}\n" if names else ""
    write_text(folder / "exclude.txt", option)
    return option


def _pod_template(nodes: list[str]) -> str:
    # A requirement on a field takes one value.
    fields = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    template = (
        "spec:\n  affinity:\n    nodeAffinity:\n"
        "      requiredDuringSchedulingIgnoredDuringExecution:\n"
        "        nodeSelectorTerms:\n        - matchFields:\n"
    )
    template += "".join(f"          - {json.dumps(field)}\n" for field in fields)
    return template if nodes else "spec: {}\n"


def read_exclude(folder: Path) -> set[str]:
    """The nodes in a notebook's `exclude.txt`, if it wrote one."""
    path = folder / "exclude.txt"
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return set(filter(None, text.strip().removeprefix(_OPTION).split(",")))


def in_terms_of(launcher: str | None, text: str) -> str:
    """Rewrite advice to exclude nodes, which is written for Slurm, for the run's launcher."""
    affinity = r"the node affinity `kubernetes.io/hostname NotIn [\1]`"
    return _ADVICE.sub(affinity, text) if launcher == "kubernetes" else text
