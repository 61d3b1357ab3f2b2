"""Which runs to judge."""

from dataclasses import dataclass
from typing import Annotated, Any

from rackbook.errors import UsageError
from rackbook.inputs.spec import convert_fields, documented, parameter
from rackbook.inputs.values import split
from rackbook.prose import listing
from rackbook.record.result import results_in

STAGES = ("node_health", "node_pairs", "collectives", "training")


def _runs(value: Any) -> tuple[str, ...]:
    folders = tuple(map(str, split(value)))
    for folder in folders:
        if not any(result.notebook in STAGES for result in results_in(folder).values()):
            raise UsageError(f"{folder} has no result of {listing(STAGES)}. Name a run that has.")
    return folders


@documented
@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """The runs from which a cluster is judged."""

    runs: Annotated[tuple[str, ...], _runs] | None = parameter(
        None, "Run folders of the four notebooks. Default: the run that this notebook is a part of."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
