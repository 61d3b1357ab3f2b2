"""The list of nodes that jobs should avoid."""

import re
from collections.abc import Iterable
from pathlib import Path

from rackbook.record.folder import write_text


def is_safe_name(node: str) -> bool:
    """Whether a node's name, which may come from an imported file, can be put into a command."""
    return bool(re.fullmatch(r"\w[\w.-]*", node, re.ASCII))


def write_exclude(folder: Path, nodes: Iterable[str]) -> str:
    """Write `exclude.txt`, and return its text.

    It contains `--exclude=node3,node9`, or is empty, so `sbatch $(cat exclude.txt)` always works.
    """
    names = ",".join(filter(is_safe_name, nodes))
    option = f"--exclude={names}\n" if names else ""
    write_text(folder / "exclude.txt", option)
    return option
