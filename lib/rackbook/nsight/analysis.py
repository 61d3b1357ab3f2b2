"""A job's profile, held against its fabric and against its past."""

from collections.abc import Iterator
from functools import cached_property

import pandas as pd

from rackbook.inputs.paths import Paths
from rackbook.nsight import tables
from rackbook.nsight.baseline import against_baseline
from rackbook.nsight.change import since
from rackbook.nsight.findings import explain, explain_change
from rackbook.nsight.profile import Profile
from rackbook.record.findings import Finding


class Analysis:
    """It explains `profile`. Those of further launches add only their metrics.

    `baseline` is from `read_baseline`, and `before` names earlier captures of the same job.
    """

    def __init__(
        self,
        profile: Profile,
        *repeats: Profile,
        baseline: pd.DataFrame | None = None,
        before: Paths | None = None,
    ) -> None:
        self.profile, self._repeats, self.baseline = profile, repeats, baseline
        self._before = Profile(before, profile.step, profile.group_size) if before else None

    @cached_property
    def rates(self) -> pd.DataFrame:
        return against_baseline(self.profile, self.baseline)

    @cached_property
    def change(self) -> pd.DataFrame:
        return since(self._before, self.profile)

    def tables(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Each with its name, and one at a time, since some are large."""
        for name, table in tables.of(self.profile):
            if len(table) or name == "kernels":
                yield name, table
        yield "metrics", tables.metrics([self.profile, *self._repeats])
        yield "baseline", self.rates
        yield "change", self.change

    def findings(self) -> list[Finding]:
        found = explain(self.profile, self.rates)
        if self._before:  # right after the time of a step, which it is about
            found[1:1] = explain_change(self._before, self.profile, self.change)
        return found
