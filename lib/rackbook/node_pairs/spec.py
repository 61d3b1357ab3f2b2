"""What to measure."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.units import parse_gbit_s
from rackbook.inputs.values import Files, Share, Size, between

MAX_BYTES = 8 << 30


@documented
@dataclass(frozen=True, kw_only=True)
class Survey:
    """Which pairs of nodes to measure, and what counts as slow."""

    mode: Literal["auto", "all", "screen"] = parameter(
        "auto", "all (every pair) or screen (three rounds). auto uses all up to 16 nodes."
    )
    message_bytes: Size | None = parameter(
        None, "Message size. Default: 256M on GPUs and 4M on CPUs."
    )
    iterations: Annotated[int, between(3, 10_000)] = parameter(
        5, "Timed messages per direction. More are sent if they take under 0.2 s in total."
    )
    tolerance: Share = parameter(
        "10%", "Loss of bandwidth that counts as slow. Noisy results raise this threshold."
    )
    link_gbit_s: Annotated[float, parse_gbit_s] | None = parameter(
        None, "Link rate per rail, to tell if all pairs are slow. Default: detected."
    )
    logs: Files | None = parameter(
        None, "Two-node nccl-tests logs to read instead of measuring: files, folders or globs."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
        if not 1024 <= (self.message_bytes or 1024) <= MAX_BYTES:
            raise FieldError("message_bytes", "the size must be from 1K to 8G.")
