"""The parameters that every measuring notebook shares."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from rackbook.errors import UsageError
from rackbook.inputs.spec import FieldError, convert_fields
from rackbook.inputs.values import Seconds, between, pairs
from rackbook.record.secrets import is_secret


def _variables(value: Any) -> dict[str, str]:
    variables = pairs(value)
    for name, item in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError(
                f"{name!r} is not a valid variable name. Write it like NCCL_ALGO=Ring."
            )
        if is_secret(name):
            raise UsageError(
                f"{name} looks like a secret, and settings are saved with the results. "
                "Export it in your shell instead: the ranks inherit it."
            )
        if item is None or isinstance(item, list | dict) or "\0" in str(item):
            raise UsageError(f"{name} needs one value. Put quotes around it.")
    return {name: str(int(v) if isinstance(v, bool) else v) for name, v in variables.items()}


Variables = Annotated[dict[str, str], _variables]
Nodes = Annotated[int, between(1, 16_384)]


@dataclass(frozen=True, kw_only=True)
class Job:
    """Where and how often workers run. A notebook sets a field by having it as a parameter."""

    launcher: Literal["auto", "local", "slurm", "kubernetes"] = "auto"
    """`auto` is Slurm steps inside an allocation, else local processes."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA (NCCL) where there is a GPU, else CPU (Gloo)."""
    nodes: Nodes | None = None
    """Default: every node of the allocation."""
    exclude_nodes: tuple[str, ...] = ()
    """Which of those nodes to leave out. `rackbook check` sets it."""
    ranks_per_node: Annotated[int, between(1, 256)] | None = None
    """Default: one rank per GPU. On CPUs: one, or two if there is a single node."""
    launches: Annotated[int, between(1, 1_000)] = 3
    """How many times fresh processes repeat the measurement."""
    seed: Annotated[int, between(0, 2**32 - 1)] = 0
    timeout: Seconds = 120
    """Seconds without progress after which the ranks count as hung."""
    env: Variables | None = field(default_factory=dict)
    """Variables for the ranks."""
    python: str | None = None
    """The ranks' interpreter. Default: the site's setting, or else the notebook's."""

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.launcher == "local" and (self.nodes or 1) > 1:
            raise FieldError(
                "nodes", f"{self.nodes} nodes need a scheduler, but the launcher is local."
            )
