"""The file that passes plans to the ranks. Plans can be too large for a command line."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from rackbook.context_parallel.planning.masks import Mask
from rackbook.context_parallel.planning.plans import Plan


def write(path: Path, plans: Mapping[str, Plan]) -> None:
    """Save plans that all have the same mask."""
    mask = next(iter(plans.values())).mask
    owners = [plan.owner for plan in plans.values()]
    arrays = {field.name: getattr(mask, field.name) for field in fields(Mask)}
    np.savez(path, names=list(plans), owners=owners, **arrays)


def read(path: Path) -> dict[str, Plan]:
    with np.load(path) as saved:
        values: dict[str, Any] = {key: it if it.ndim else it.item() for key, it in saved.items()}
    names, owners = values.pop("names").tolist(), values.pop("owners")
    mask, ranks = Mask(**values), int(owners.max()) + 1
    return {name: Plan(mask, ranks, owner) for name, owner in zip(names, owners, strict=True)}
