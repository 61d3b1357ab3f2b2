"""What to explain."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rackbook.inputs.spec import convert_fields
from rackbook.inputs.values import Files, between


@dataclass(frozen=True, kw_only=True)
class Study:
    """Captures, or the built-in job. The notebook's parameters cell explains each field."""

    captures: Files | None = None
    before: Files | None = None
    baseline: Files | None = None
    step: str | None = None
    group_size: Annotated[int, between(2, 1 << 20)] | None = None

    parallelism: Literal["ddp", "fsdp"] = "ddp"
    width: Annotated[int, between(8, 32_768)] = 512
    steps: Annotated[int, between(2, 1_000)] = 20
    late_rank: Annotated[int, between(0, 1 << 20)] | None = None

    def __post_init__(self) -> None:
        convert_fields(self)
