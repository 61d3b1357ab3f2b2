"""What to measure."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rackbook.inputs.spec import FieldError, convert_fields
from rackbook.inputs.units import parse_gbit_s
from rackbook.inputs.values import Files, Share, Size, between

MAX_BYTES = 8 << 30


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Pairs of nodes to measure. The notebook's parameters cell explains each field."""

    mode: Literal["auto", "all", "screen"] = "auto"
    message_bytes: Size | None = None
    iterations: Annotated[int, between(3, 10_000)] = 5
    tolerance: Share = 0.1
    link_gbit_s: Annotated[float, parse_gbit_s] | None = None
    logs: Files | None = None

    def __post_init__(self) -> None:
        convert_fields(self)
        if not 1024 <= (self.message_bytes or 1024) <= MAX_BYTES:
            raise FieldError("message_bytes", "it takes 1K to 8G.")
