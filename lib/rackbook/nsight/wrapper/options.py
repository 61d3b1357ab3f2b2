"""The options of `rackbook profile`, and the nsys options that they become."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from rackbook.errors import UsageError
from rackbook.inputs.spec import FieldError, convert_fields
from rackbook.inputs.values import Seconds, split
from rackbook.nsight.wrapper.marks import CAPTURE_RANGE


def _span(value: Any) -> range:
    first, dash, last = str(value).replace(":", "-").partition("-")
    with suppress(ValueError):
        if span := range(int(first), int(last if dash else first) + 1):
            return span
    raise UsageError(f"{value!r} is not a number or a range. Write it like 10-14.")


def _ranks(value: Any) -> str | tuple[range, ...]:
    if (word := str(value).strip().lower()) in ("all", "one-per-node"):
        return word
    with suppress(UsageError):
        if spans := tuple(map(_span, split(value))):
            return spans
    raise UsageError(
        f"{value!r} is not a valid choice of ranks. Write all, one-per-node, or a list like 0,8-15."
    )


@dataclass(frozen=True, kw_only=True)
class Capture:
    """What to capture. `rackbook profile --help` explains each field."""

    out: str = "captures"
    ranks: Annotated[str | tuple[range, ...], _ranks] = "all"
    delay: Seconds | None = None
    duration: Seconds | None = None
    steps: Annotated[range, _span] | None = None
    metrics: bool = False
    scratch: str | None = None
    nsys: str = "nsys"
    nsys_args: Annotated[tuple[str, ...], tuple] = ()

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.steps and (self.delay or self.duration):
            raise FieldError("steps", "it cannot be combined with --delay or --duration.")

    def chooses(self, rank: int, local_rank: int) -> bool:
        if isinstance(self.ranks, str):
            return self.ranks == "all" or local_rank == 0
        return any(rank in span for span in self.ranks)

    def options(self, optional: Sequence[str] = ()) -> list[str]:
        """The options for nsys. The user's own replace ours, including the `optional` ones."""
        options = ["--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--wait=primary"]
        options += [f"--delay={max(1, round(self.delay))}"] if self.delay else []
        options += [f"--duration={max(1, round(self.duration))}"] if self.duration else []
        if self.steps:
            options += ["--capture-range=nvtx", f"--nvtx-capture={CAPTURE_RANGE}"]
            options += ["--capture-range-end=stop"]
        options += optional
        own = {argument.partition("=")[0] for argument in self.nsys_args}
        kept = [option for option in options if option.partition("=")[0] not in own]
        return [*kept, *self.nsys_args, "--kill=none"]
