"""Which captures to analyse, or how to run the built-in job."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rackbook.inputs.spec import convert_fields, documented, parameter
from rackbook.inputs.values import Files, between


@documented
@dataclass(frozen=True, kw_only=True)
class Study:
    """The captures to analyse. Without `captures`, a small built-in training job is profiled."""

    captures: Files | None = parameter(
        None, "One job's .nsys-rep, .sqlite or PyTorch .json files, folders or globs."
    )
    before: Files | None = parameter(None, "Earlier captures of the same job, to see what changed.")
    baseline: Files | None = parameter(
        None, "Bandwidth to compare with: a collectives run folder, or nccl-tests logs."
    )
    step: str | None = parameter(
        None, "Part of the name of a range or kernel that occurs once per step. Default: detect it."
    )
    group_size: Annotated[int, between(2, 1 << 20)] | None = parameter(
        None, "Ranks per communicator, if the captures do not record it."
    )
    communication: tuple[str, ...] | None = parameter(
        None, "More kernels to count as communication: parts of names, or regexes."
    )

    parallelism: Literal["ddp", "fsdp"] = parameter("ddp", "Built-in job: ddp or fsdp.")
    width: Annotated[int, between(8, 32_768)] = parameter(
        512, "Built-in job: the width of its four layers, and its batch size."
    )
    steps: Annotated[int, between(2, 1_000)] = parameter(
        20, "Built-in job: number of steps to profile, after a warm-up."
    )
    late_rank: Annotated[int, between(0, 1 << 20)] | None = parameter(
        None, "Built-in job: a rank to delay on purpose, as a demonstration."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
