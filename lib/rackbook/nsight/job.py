"""The analysis of one job: its tables, its findings and its answer."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property

import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import Paths
from rackbook.nsight.analysis import plot_data, tables
from rackbook.nsight.analysis.bandwidth import commands, compare_with_baseline
from rackbook.nsight.analysis.change import compare_steps
from rackbook.nsight.analysis.profile import Profile
from rackbook.nsight.findings import causes, caveats, change, damage, overview
from rackbook.prose import suggest
from rackbook.record.findings import Finding

_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "s": 1e3}
_DURATION = re.compile(r"(?!.*start_ns$|.*_gb_s$)(.+)_(ns|us|s)")
_SAVED_IF_EMPTY = ("kernels", "metrics", "baseline", "change")


class Analysis:
    """A job's profile, compared with a bandwidth baseline and with an earlier capture.

    profile: from `read` or `capture`.
    repeats: the profiles of further launches. They only add rows to the `metrics` table.
    baseline: from `read_baseline`.
    before: the paths of earlier captures of the same job.

    `table(name)` returns one table, and `tables()` yields all that a run saves.
    """

    def __init__(
        self,
        profile: Profile,
        *repeats: Profile,
        baseline: pd.DataFrame | None = None,
        before: Paths | None = None,
    ) -> None:
        if not isinstance(profile, Profile):
            raise UsageError(
                f"expected the captures of a job, but got a {type(profile).__name__}. A single "
                "table is not enough. Pass the result of `nsight.read(paths)`."
            )
        self.profile, self._repeats, self.baseline = profile, repeats, baseline
        options = profile.step, profile.group_size, profile.communication
        self.before = Profile(before, *options) if before else None

    @cached_property
    def rates(self) -> pd.DataFrame:
        """The saved `baseline` table: bus bandwidth per collective, layout and size."""
        return compare_with_baseline(self.profile, self.baseline)

    @cached_property
    def change(self) -> pd.DataFrame:
        """The saved `change` table: the difference from `before`."""
        return compare_steps(self.before, self.profile)

    def tables(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield the name and the DataFrame of each table to save, one at a time."""
        for name, build in self._saved().items():
            if len(table := build()) or name in _SAVED_IF_EMPTY:
                yield name, table

    def table(self, name: str) -> pd.DataFrame:
        """Return one table, with all durations in milliseconds (`total_ns` becomes `total_ms`).

        `name` is a saved table, such as `kernels`, `ranges`, `cuda_api`, `steps`, `nccl`,
        `lateness`, `baseline` or `change`, or one of these tables for plots:

        time_per_rank: `rank`, `host`, `label`, `is_late`, the time per category, and the time in
            collectives as `transfer_ms`, `waiting_ms` and `unmatched_ms`.
        durations: one row per collective kernel, with `rank`, `case`, `arrival` and `kernel_ms`.
        bandwidth: the job and the baseline as `case`, `series`, `bytes` and `busbw_gb_s`.
        cost: per `label` and step, `baseline_transfer_ms`, `exposed_excess_ms`,
            `overlapped_excess_ms` and `waiting_ms`.
        gpu_samples: `metric`, `time_ms` and `percent`.
        commands: the `command` that measures a baseline for each `layout` of the job.
        """
        profile = self.profile
        builders = self._saved() | {
            # In milliseconds, `transfer_s` (per step) and `transfer_us` (per call) would collide.
            "baseline": lambda: self.rates.rename(columns={"transfer_s": "step_transfer_s"}),
            "time_per_rank": lambda: plot_data.time_per_rank(profile),
            "durations": lambda: plot_data.durations(profile),
            "bandwidth": lambda: plot_data.bandwidth(profile, self.rates, self.baseline),
            "cost": lambda: plot_data.cost(self.rates),
            "gpu_samples": lambda: plot_data.gpu_samples(profile),
            "commands": lambda: pd.DataFrame(
                commands(self.rates, on_cpu=profile.on_cpu), columns=["layout", "command"]
            ),
        }
        if name not in builders:
            raise UsageError(f"there is no table {name!r}. {suggest(name, builders)}")
        return _in_ms(builders[name]())

    def findings(self) -> list[Finding]:
        """The same as `explain(self)`."""
        profile = self.profile
        return [
            *damage.find(profile),
            *(change.find(self.before, profile, self.change) if self.before else ()),
            *overview.time_split(profile),
            *(cause.finding() for cause in self._causes()),
            *caveats.find(profile, self.rates),
        ]

    def _causes(self) -> list[causes.Cause]:
        ranked = causes.ranked(self.profile, self.rates)
        if self.before is None or self.change.empty:
            return ranked
        return change.with_history(ranked, self.before, self.profile, self.change)

    def _saved(self) -> dict[str, Callable[[], pd.DataFrame]]:
        return tables.saved(self.profile) | {
            "metrics": lambda: tables.metrics([self.profile, *self._repeats]),
            "baseline": lambda: self.rates,
            "change": lambda: self.change,
        }


def _in_ms(table: pd.DataFrame) -> pd.DataFrame:
    durations = [match for name in table if (match := _DURATION.fullmatch(name))]
    table = table.assign(**{it[0]: table[it[0]] * _MS_PER_UNIT[it[2]] for it in durations})
    return table.rename(columns={it[0]: f"{it[1]}_ms" for it in durations})


def as_analysis(job: Analysis | Profile) -> Analysis:
    return job if isinstance(job, Analysis) else Analysis(job)


def explain(job: Analysis | Profile) -> list[Finding]:
    """Return the findings for an `Analysis`, or for the result of `read`.

    They give the step time, the causes of lost time in order of cost, and the limits of the data.
    """
    return as_analysis(job).findings()


def answer(job: Analysis | Profile) -> str:
    """Say in one sentence where the time goes and which rank is late. `job` is as for `explain`."""
    job = as_analysis(job)
    changed = (
        job.before and len(job.change) and change.headline(job.before, job.profile, job.change)
    )
    return overview.answer(job.profile, job._causes(), changed or "")
